"""The packed runner's attention function, and causal attention with no [token, token] tensor.

transformers hands its attention function the queries and keys after norms and rotary embedding. Ours passes
them to an `attend` that came with the forward call, which alone knows the layout of the tokens: packed traces
in extraction, cached rows in generation. No mask function is registered, on purpose: transformers then builds
no mask, and `attend` applies causality and windows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from probekit.models.devices import PerDeviceTensor

IMPLEMENTATION = "probekit"
_MASKED = -1e30  # finite, so that a row of padding gives no NaN
_QUERY_BLOCK = 512
_UNFUSED_BLOCK = 128  # whose scores are held for every head


class AttentionRows(Protocol):
    """One layer's attention, with a row for each trace. Its queries are the last of its keys' tokens."""

    @property
    def layer(self) -> int: ...

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Rows, heads, queries and keys."""

    @property
    def device(self) -> torch.device: ...

    @property
    def least_queries(self) -> int:
        """That are worth a call of `weights`."""

    def weights(self, columns: Tensor, keys: int) -> Tensor:
        """[row, head, query, key] float32 weights of these [row, query] queries on the first keys."""


Observe = Callable[[AttentionRows], object]


@dataclass(frozen=True)
class AttentionCall:
    layer: int
    query: Tensor  # [batch, head, query, dim]
    key: Tensor  # [batch, key_head, key, dim]
    value: Tensor  # [batch, key_head, key, value_dim]
    scaling: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None  # [head] scores that take a share of each softmax, and add no value
    padding: Tensor | None = None  # [batch] keys at the start of each row
    least_queries = 1

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return (*self.query.shape[:3], self.key.shape[2])  # type: ignore[return-value]

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def is_fused(self) -> bool:
        """No fused kernel in torch applies a soft cap or sinks."""
        return self.softcap is None and self.sinks is None

    def weights(self, columns: Tensor, keys: int) -> Tensor:
        places = torch.arange(keys, device=self.device)
        allowed = visible(columns + self.key.shape[2] - self.query.shape[2], places, self.window)
        if self.padding is not None:
            allowed = allowed & (places >= self.padding.to(self.device)[:, None, None])
        query = self.query.take_along_dim(columns[:, None, :, None], dim=2)
        return _weights(self, query, self._float_key[:, :, :keys], allowed[:, None])

    @cached_property
    def _float_key(self) -> Tensor:
        return self.key.float()


def visible(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    """[..., query, key]: whether each query may attend to each key."""
    queries = query_positions[..., None]
    allowed = key_positions <= queries
    return allowed if window is None else allowed & (key_positions > queries - window)


def _weights(call: AttentionCall, query: Tensor, key: Tensor, allowed: Tensor) -> Tensor:
    """[batch, head, query, key], in float32."""
    batch, heads, queries, dim = query.shape
    grouped = (query.float() * call.scaling).reshape(batch, key.shape[1], -1, dim)
    result = (grouped @ key.float().transpose(2, 3)).view(batch, heads, queries, -1)
    if call.softcap is not None:
        result = torch.tanh(result / call.softcap) * call.softcap
    result = result.masked_fill_(~allowed, _MASKED)
    if call.sinks is None:
        return result.softmax(-1)
    sinks = call.sinks.float().view(1, -1, 1, 1).expand(batch, -1, queries, 1)
    return torch.cat([result, sinks], dim=-1).softmax(-1)[..., :-1]


def masked_attention(call: AttentionCall, query: Tensor, key: Tensor, value: Tensor, allowed: Tensor) -> Tensor:
    """Attention under a mask that broadcasts to [batch, 1, query, key]."""
    batch, heads, queries, dim = query.shape
    groups = heads // key.shape[1]
    if not call.is_fused:
        weights = _weights(call, query, key, allowed).to(value.dtype)
        output = weights.reshape(batch, key.shape[1], groups * queries, -1) @ value
    else:
        # Folding each group of heads into the query axis keeps the fused kernel without copying the keys.
        mask = allowed if queries == 1 else allowed.tile(groups, 1)
        grouped = query.reshape(batch, key.shape[1], groups * queries, dim)
        output = F.scaled_dot_product_attention(grouped, key, value, attn_mask=mask, scale=call.scaling)
    return output.reshape(batch, heads, queries, -1)


def causal_attention(call: AttentionCall) -> Tensor:
    """Causal attention, where the queries are the last of the keys' tokens."""
    query, key, value = call.query, call.key, call.value
    length, past = key.shape[2], key.shape[2] - query.shape[2]
    if call.is_fused and (narrower := key.shape[3] - value.shape[3]) > 0:  # latent attention; it has no fused kernel
        return causal_attention(replace(call, value=F.pad(value, (0, narrower))))[..., :-narrower]
    if past == 0 and call.is_fused and (call.window is None or length <= call.window):
        groups = query.shape[1] // key.shape[1]
        if query.is_cuda and query.dtype == torch.float32:  # its only fused kernel has no grouped heads
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        return F.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=call.scaling, enable_gqa=key.shape[1] != query.shape[1]
        )
    positions = torch.arange(length, device=query.device)
    blocks, size = [], _QUERY_BLOCK if call.is_fused else _UNFUSED_BLOCK
    for start in range(past, length, size):
        end = min(start + size, length)
        keys = slice(0 if call.window is None else max(0, start - call.window + 1), end)
        allowed = visible(positions[start:end], positions[keys], call.window)
        block = query[:, :, start - past : end - past]
        blocks.append(masked_attention(call, block, key[:, :, keys], value[:, :, keys], allowed))
    return torch.cat(blocks, dim=2)


class Packing:
    """Several traces as one row of tokens, with no padding and each shared prompt once.

    All of a model but attention treats tokens one by one, so it runs on the packed row. For attention, queries and
    keys are spread into one right-padded row per trace, where causality hides the padding.
    """

    def __init__(self, traces: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        """`traces` holds the prompt ids and response ids of each."""
        self.slots: list[np.ndarray] = []  # for each trace, where each of its positions is in the packed row
        prompts: dict[bytes, np.ndarray] = {}
        size = 0
        for prompt, response in traces:
            if (key := prompt.tobytes()) not in prompts:
                prompts[key] = size + np.arange(len(prompt))
                size += len(prompt)
            self.slots.append(np.concatenate([prompts[key], size + np.arange(len(response))]))
            size += len(response)

        self.size, longest = size, max(map(len, self.slots))
        ids, positions, owners = np.empty((3, size), dtype=np.int64)
        spread = np.zeros((len(traces), longest), dtype=np.int64)
        for row, (slots, trace) in enumerate(zip(self.slots, traces, strict=True)):
            ids[slots], positions[slots], owners[slots] = np.concatenate(trace), np.arange(len(slots)), row
            spread[row] = np.pad(slots, (0, longest - len(slots)), "edge")
        self.inputs = PerDeviceTensor(np.stack([ids, positions])[:, None])  # [id or position, 1, token]
        self._spread = PerDeviceTensor(spread.ravel())
        self._collect = PerDeviceTensor(owners * longest + positions)

    def unpack(self, call: AttentionCall) -> AttentionCall:
        """The call with one row per trace."""
        if len(self.slots) == 1:
            return call
        query, key, value = map(self._by_trace, (call.query, call.key, call.value))
        return replace(call, query=query, key=key, value=value)

    def attend(self, call: AttentionCall) -> Tensor:
        """Attention within each trace of an unpacked call, as one packed row again."""
        output = causal_attention(call)
        if len(self.slots) == 1:
            return output
        tokens = output.transpose(1, 2).flatten(0, 1)
        return tokens.index_select(0, self._collect.on(output.device)).transpose(0, 1)[None]

    def _by_trace(self, states: Tensor) -> Tensor:
        """[1, head, token, dim] to [trace, head, position, dim]."""
        tokens = states[0].transpose(0, 1).index_select(0, self._spread.on(states.device))
        return tokens.unflatten(0, (len(self.slots), -1)).transpose(1, 2)


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    return options["attend"](module, query, key, value, options).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
