"""Several traces as one row of tokens, with no padding and each shared prompt once.

All of a model but attention treats tokens one by one, so it runs on the packed row. For attention, queries and
keys are spread into one right-padded row per trace, where causality hides the padding.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from probekit.models.attention import AttentionCall, causal_attention
from probekit.models.devices import PerDeviceTensor


class Packing:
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

        longest = max(map(len, self.slots))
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
