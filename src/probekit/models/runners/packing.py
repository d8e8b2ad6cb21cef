"""Several traces as one row of tokens, with no padding and each shared prompt once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from probekit.models.devices import PerDeviceTensor
from probekit.models.runners.attention import AttentionCall, causal_attention
from probekit.models.runners.cache import KVCache


class Packing:
    """All of a model but attention treats tokens one by one, so it runs on the packed row. For attention, queries and
    keys are spread into one right-padded row per trace, where causality hides the padding.
    """

    def __init__(self, traces: Sequence[tuple[np.ndarray, np.ndarray]], prefix: KVCache | None = None) -> None:
        """`traces` holds the prompt ids and response ids of each. `prefix` has already read the start of them all."""
        self._prefix, skipped = prefix, prefix.length if prefix else 0
        traces = [(prompt[skipped:], response) for prompt, response in traces]
        places: list[np.ndarray] = []
        prompts: dict[bytes, np.ndarray] = {}
        size = 0
        for prompt, response in traces:
            key = prompt.tobytes()
            if key not in prompts:
                prompts[key] = size + np.arange(len(prompt))
                size += len(prompt)
            places.append(np.concatenate([prompts[key], size + np.arange(len(response))]))
            size += len(response)

        self.size, longest = size, max(map(len, places))
        self.slots = [np.pad(own, (skipped, 0), constant_values=size) for own in places]  # the prefix is out of range
        ids, positions, owners = np.empty((3, size), dtype=np.int64)
        spread = np.zeros((len(traces), longest), dtype=np.int64)
        for row, (own, trace) in enumerate(zip(places, traces, strict=True)):
            ids[own], positions[own], owners[own] = np.concatenate(trace), np.arange(len(own)), row
            spread[row] = np.pad(own, (0, longest - len(own)), "edge")
        self.inputs = PerDeviceTensor(np.stack([ids, positions + skipped])[:, None])  # [id or position, 1, token]
        self._spread = PerDeviceTensor(spread.ravel())
        self._collect = PerDeviceTensor(owners * longest + positions)

    def unpack(self, call: AttentionCall) -> AttentionCall:
        """The call with one row per trace."""
        if len(self.slots) > 1:
            query, key, value = map(self._by_trace, (call.query, call.key, call.value))
            call = replace(call, query=query, key=key, value=value)
        return self._prefix.before(call) if self._prefix else call

    def attend(self, call: AttentionCall) -> Tensor:
        """Attention within each trace of an unpacked call, as one packed row again."""
        output = causal_attention(call)
        if len(self.slots) == 1:
            return output
        tokens = output.transpose(1, 2).flatten(0, 1)
        return torch.index_select(tokens, 0, self._collect.on(output.device)).transpose(0, 1)[None]

    def _by_trace(self, states: Tensor) -> Tensor:
        """[1, head, token, dim] to [trace, head, position, dim]."""
        tokens = states[0].transpose(0, 1).index_select(0, self._spread.on(states.device))
        return tokens.unflatten(0, (len(self.slots), -1)).transpose(1, 2)
