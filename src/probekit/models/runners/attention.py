"""The packed runner's attention function, and causal attention with no [token, token] tensor.

transformers hands its attention function the queries and keys after norms and rotary embedding. Ours passes
them to an `attend` that came with the forward call, which alone knows the layout of the tokens: packed traces
in extraction, cached rows in generation. No mask function is registered, on purpose: transformers then builds
no mask, and `attend` applies causality and windows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from probekit.models.devices import has_flash, without_cudnn_attention

IMPLEMENTATION = "probekit"
_MASKED = -1e30  # finite, so that a row of padding gives no NaN
_QUERY_BLOCK = 512
_UNFUSED_BLOCK = 128  # whose scores are held for every head


@dataclass(frozen=True)
class AttentionRows:
    """One layer's attention, with a row for each trace. Its queries are the last of its keys' tokens."""

    layer: int
    query: Tensor  # [row, head, query, dim]
    key: Tensor  # [row, key_head, key, dim]
    least_queries = 1  # that are worth a call of `weights`

    @property
    def shape(self) -> tuple[int, ...]:
        """Rows, heads, queries and keys."""
        return (*self.query.shape[:3], self.key.shape[2])

    @property
    def device(self) -> torch.device:
        return self.query.device

    def weights(self, columns: Tensor, keys: int) -> Tensor:
        """[row, head, query, key] float32 weights of these [row, query] queries on the first keys."""
        raise NotImplementedError


Observe = Callable[[AttentionRows], object]


@dataclass(frozen=True)
class AttentionCall(AttentionRows):
    value: Tensor  # [batch, key_head, key, value_dim]
    scaling: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None  # [head] scores that take a share of each softmax, and add no value
    padding: Tensor | None = None  # [batch] keys at the start of each row

    @property
    def is_fused(self) -> bool:
        """No fused kernel in torch applies a soft cap or sinks."""
        return self.softcap is None and self.sinks is None

    @property
    def query_block(self) -> int:
        """How many queries to take at once under a mask."""
        return _QUERY_BLOCK if self.is_fused else _UNFUSED_BLOCK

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
    narrower = key.shape[3] - value.shape[3]
    if call.is_fused and narrower > 0:  # latent attention; it has no fused kernel
        return causal_attention(replace(call, value=F.pad(value, (0, narrower))))[..., :-narrower]
    if past <= query.shape[2] and call.is_fused and (call.window is None or length <= call.window):
        groups = query.shape[1] // key.shape[1]
        if query.is_cuda and not has_flash(query):
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        query = F.pad(query, (0, 0, past, 0)) if past else query  # blank queries cost less than a mask
        return F.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=call.scaling, enable_gqa=key.shape[1] != query.shape[1]
        )[:, :, past:]
    size = call.query_block
    rules = replace(call, query=query.new_empty(0), key=key.new_empty(0), value=value.new_empty(0))

    @without_cudnn_attention()
    def attend(start: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        positions, end = torch.arange(length, device=query.device), min(start + size, length)
        keys = slice(0 if rules.window is None else max(0, start - rules.window + 1), end)
        allowed = visible(positions[start:end], positions[keys], rules.window)
        block = query[:, :, start - past : end - past]
        return masked_attention(rules, block, key[:, :, keys], value[:, :, keys], allowed)

    # A backward pass would otherwise keep the mask of every block, and those add up to the square of the length.
    run = partial(checkpoint, attend, use_reentrant=False) if query.requires_grad and length - past > size else attend
    return torch.cat([run(start, query, key, value) for start in range(past, length, size)], dim=2)


@without_cudnn_attention()
def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    return options["attend"](module, query, key, value, options).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
