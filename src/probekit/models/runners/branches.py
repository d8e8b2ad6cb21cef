"""The packed runner's branches: other tokens after many places of some traces, many to a pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from probekit.models.devices import PerDeviceTensor
from probekit.models.runners.attention import AttentionCall, masked_attention, visible
from probekit.models.runners.base import Branches, Extend, Fork
from probekit.models.runners.cache import KVCache

_TRACE, _PADDING = -1, -2  # in the place of a branch's number
_MOST_BRANCHES = 1024  # that grow together. A trace that repeats a short line has a fork every few tokens


class PackedBranches(Branches):
    """Each trace has one row of keys: its own from the replay, and then those of all its branches.

    A token sees its trace up to its fork, and its own branch. So no branch has a copy of the trace's keys.
    """

    needs_replay = True

    def __init__(
        self,
        lengths: Sequence[int],
        forks: Sequence[Fork],
        prefix: KVCache | None,
        run: Callable[["PackedBranches", Tensor, Tensor], Tensor],
    ) -> None:
        """`run` is the runner's pass over [1, token] ids and positions, which calls `update` and `attend`."""
        self._forks, self._prefix, self._run = forks, prefix, run
        self._next = [fork.length for fork in forks]  # positions
        self._layers: dict[int, list[Tensor]] = {}  # keys and values after the prefix: [trace, key_head, column, dim]
        positions = np.tile(np.arange(max(lengths)), (len(lengths), 1))  # a row's padding lies past its every fork
        self._columns = np.stack([np.full_like(positions, _TRACE), positions])  # [branch or position, trace, column]

    def keep(self, call: AttentionCall) -> None:
        skipped = self._prefix.length if self._prefix else 0
        self._layers[call.layer] = [states[:, :, skipped:].clone() for states in (call.key, call.value)]

    def groups(self) -> Iterator[tuple[Sequence[int], Extend]]:
        of_traces, count = self._columns, len(self._forks)
        kept = of_traces.shape[2] - (self._prefix.length if self._prefix else 0)
        try:
            for start in range(0, count, _MOST_BRANCHES):
                self._columns = of_traces
                self._layers = {layer: [each[:, :, :kept] for each in own] for layer, own in self._layers.items()}
                yield range(start, min(start + _MOST_BRANCHES, count)), self._extend
        finally:
            self._layers.clear()

    def _extend(self, tokens: Mapping[int, Sequence[int]]) -> Tensor:
        counts, traces = list(map(len, tokens.values())), self._columns.shape[1]
        branches = np.repeat(list(tokens), counts)
        rows, fork_lengths = np.array(self._forks)[branches].T
        positions = np.concatenate([self._next[branch] + np.arange(len(ids)) for branch, ids in tokens.items()])
        for branch, ids in tokens.items():
            self._next[branch] += len(ids)

        places = np.empty_like(rows)  # of each token, among the new ones of its trace
        for row in range(traces):
            places[rows == row] = np.arange((rows == row).sum())
        spread = np.zeros((4, traces, places.max() + 1), np.int64)
        spread[0], spread[2] = _PADDING, 1
        spread[:, rows, places] = branches, positions, fork_lengths, np.arange(len(rows))
        self._columns = np.concatenate([self._columns, spread[:2]], axis=2)
        self._keys, self._queries = PerDeviceTensor(self._columns), PerDeviceTensor(spread)
        self._collect = PerDeviceTensor(np.stack([rows, places]))

        packed = torch.tensor([[token for ids in tokens.values() for token in ids]])
        return self._run(self, packed, torch.from_numpy(positions)[None])[0, np.cumsum(counts) - 1]

    def update(self, call: AttentionCall) -> AttentionCall:
        """Store the call's keys and values, and return it with one row for each trace and the earlier ones too."""
        spread = self._queries.on(call.device)[3]
        query, *new = (states[0][:, spread].transpose(0, 1) for states in (call.query, call.key, call.value))
        key, value = self._layers[call.layer] = [
            torch.cat(pair, dim=2) for pair in zip(self._layers[call.layer], new, strict=True)
        ]
        call = replace(call, query=query, key=key, value=value)
        return self._prefix.before(call) if self._prefix else call

    def attend(self, call: AttentionCall) -> Tensor:
        """For a call that `update` returned, as one packed row again."""
        key_branches, key_positions = self._keys.on(call.device)[:, :, None]
        size, outputs = call.query_block, []
        blocks = zip(call.query.split(size, 2), self._queries.on(call.device).split(size, 2), strict=True)
        for query, (branches, positions, fork_lengths, _) in blocks:
            before_fork = (key_branches == _TRACE) & (key_positions < fork_lengths[..., None])
            is_own = key_branches == branches[..., None]
            allowed = visible(positions, key_positions, call.window) & (before_fork | is_own)
            outputs.append(masked_attention(call, query, call.key, call.value, allowed[:, None]))
        rows, places = self._collect.on(call.device)
        return torch.cat(outputs, dim=2)[rows, :, places].transpose(0, 1)[None]
