"""The `attention` signal: true attention rows of a few query tokens, and six statistics of each."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from probekit.models.attention import AttentionCall, scores, visible
from probekit.models.devices import PerDeviceTensor


class AttentionReader:
    """Reads the same query positions at every layer of a batch that has one row per trace."""

    def __init__(self, queries: Sequence[np.ndarray], prompt_lengths: Sequence[int]) -> None:
        """`queries` holds each trace's sorted positions."""
        self.width = max(1, *map(len, queries))
        padded = np.stack([np.pad(positions, (0, self.width - len(positions))) for positions in queries])
        self._key_counts = padded.max(0) + 1  # how many keys each column of queries can see
        self._positions = PerDeviceTensor(padded)
        self._prompt_lengths = PerDeviceTensor(np.array(prompt_lengths))

    def read(self, call: AttentionCall, keep_rows: bool) -> tuple[Tensor, Tensor | None]:
        """[trace * query, head * 6] statistics and, on request, the [trace, head, query, key] rows."""
        traces, heads, length, dim = call.query.shape
        device = call.query.device
        columns, prompt_lengths = self._positions.on(device), self._prompt_lengths.on(device)
        positions = torch.arange(length, device=device).expand(traces, -1)
        query, key = call.query.gather(2, columns[:, None, :, None].expand(-1, heads, -1, dim)), call.key.float()

        step = max(1, (2**22 if query.is_cpu else 2**26) // (traces * heads * length))
        statistics, rows = [], []
        for start in range(0, self.width, step):
            part = slice(start, start + step)
            keys = int(self._key_counts[part].max())
            block = replace(call, query=query[:, :, part], key=key[:, :, :keys])
            values, weights = _statistics(block, columns[:, part], positions[:, :keys], prompt_lengths)
            statistics.append(values)
            if keep_rows:
                rows.append(F.pad(weights, (0, length - keys)))
        return torch.cat(statistics, dim=1).flatten(0, 1), torch.cat(rows, dim=2) if keep_rows else None


def read_latest(call: AttentionCall, positions: Tensor, prompt_lengths: Tensor) -> Tensor:
    """[row * query, head * 6] statistics, where the queries are the last of the keys' tokens, as in generation."""
    (rows, keys), device = positions.shape, call.query.device
    columns = torch.arange(keys - call.query.shape[2], keys, device=device).expand(rows, -1)
    return _statistics(call, columns, positions.to(device), prompt_lengths.to(device))[0].flatten(0, 1)


def _statistics(call: AttentionCall, own: Tensor, positions: Tensor, prompt_lengths: Tensor) -> tuple[Tensor, Tensor]:
    """[row, query, head * 6] in the order of `ATTENTION_STATISTICS`, and the [row, head, query, key] weights.

    `own` is the [row, query] column of each query's key. `positions` is [row, key], and negative for padding.
    """
    allowed = visible(positions.gather(1, own), positions[:, None], call.window) & (positions >= 0)[:, None]
    row_scores = scores(call, call.query, call.key, allowed[:, None])
    weights = row_scores.softmax(-1)
    maximum, shape = weights.amax(-1, keepdim=True), (*weights.shape[:3], 1)
    below_peak = row_scores.sub_(row_scores.amax(-1, keepdim=True))
    entropy = -below_peak.mul_(weights).sum(-1, keepdim=True) - maximum.log()
    held, start = (positions == 0).float()[:, None, None].max(-1, keepdim=True)  # a windowed cache may have dropped it
    first = weights.gather(3, start.expand(shape)) * held
    own = own[:, None, :, None].expand(shape)
    itself, in_prompt = weights.gather(3, own), positions < prompt_lengths[:, None]
    sides = torch.stack([in_prompt, ~in_prompt], dim=2).float()  # [row, key, prompt or response]
    others = (weights.scatter_(3, own, 0).flatten(1, 2) @ sides).view(*weights.shape[:3], 2)
    values = torch.cat([entropy, maximum, first, others, itself], dim=3)
    return values.transpose(1, 2).flatten(2), weights.scatter_(3, own, itself)
