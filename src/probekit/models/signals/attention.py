"""The `attention` signal: true attention rows of a few query tokens, and six statistics of each."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from probekit.models.attention import AttentionRows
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

    def read(self, call: AttentionRows, keep_rows: bool) -> tuple[Tensor, Tensor | None]:
        """[trace * query, head * 6] statistics and, on request, the [trace, head, query, key] rows."""
        (traces, heads, queries, length), device = call.shape, call.device
        columns, prompt_lengths = self._positions.on(device), self._prompt_lengths.on(device)
        positions = torch.arange(length, device=device).expand(traces, -1)
        step = max(call.least_queries, (2**22 if device.type == "cpu" else 2**26) // (traces * heads * length))
        statistics, rows = [], []
        for start in range(0, self.width, step):
            part = slice(start, start + step)
            keys = int(self._key_counts[part].max())
            weights = call.weights((columns[:, part] + queries - length).clamp(min=0), keys)  # a prefix has no queries
            statistics.append(_statistics(weights, columns[:, part], positions[:, :keys], prompt_lengths))
            if keep_rows:
                rows.append(F.pad(weights, (0, length - keys)))
        return torch.cat(statistics, dim=1).flatten(0, 1), torch.cat(rows, dim=2) if keep_rows else None


def read_latest(call: AttentionRows, count: int, positions: Tensor, prompt_lengths: Tensor) -> Tensor:
    """[row * query, head * 6] statistics of the last queries. A windowed cache holds the last `positions` only."""
    (rows, _, queries, keys), device = call.shape, call.device
    columns = torch.arange(queries - count, queries, device=device).expand(rows, -1)
    weights, positions = call.weights(columns, keys), positions[:, -keys:].to(device)
    return _statistics(weights, columns + keys - queries, positions, prompt_lengths.to(device)).flatten(0, 1)


def _statistics(weights: Tensor, own: Tensor, positions: Tensor, prompt_lengths: Tensor) -> Tensor:
    """[row, query, head * 6] in the order of `ATTENTION_STATISTICS`, from [row, head, query, key] weights.

    `own` is the [row, query] column of each query's key. `positions` is [row, key], and negative for padding.
    """
    maximum, shape = weights.amax(-1, keepdim=True), (*weights.shape[:3], 1)
    entropy = -weights.clamp(min=torch.finfo(weights.dtype).tiny).log_().mul_(weights).sum(-1, keepdim=True)
    held, start = (positions == 0).float()[:, None, None].max(-1, keepdim=True)  # a windowed cache may have dropped it
    first = weights.gather(3, start.expand(shape)) * held
    own = own[:, None, :, None].expand(shape)
    itself, in_prompt = weights.gather(3, own), positions < prompt_lengths[:, None]
    sides = torch.stack([in_prompt, ~in_prompt], dim=2).float()  # [row, key, prompt or response]
    others = (weights.scatter(3, own, 0).flatten(1, 2) @ sides).view(*weights.shape[:3], 2)
    return torch.cat([entropy, maximum, first, others, itself], dim=3).transpose(1, 2).flatten(2)
