"""The `attention` signal: true attention rows of a few query tokens, and six statistics of each."""

from collections.abc import Sequence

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
        self._reach = padded.max(0) + 1  # how many keys each column of queries can see
        self._positions = PerDeviceTensor(padded)
        self._prompt_lengths = PerDeviceTensor(np.array(prompt_lengths))

    def read(self, call: AttentionCall, keep_rows: bool) -> tuple[Tensor, Tensor | None]:
        """[trace * query, head * 6] statistics and, on request, the [trace, head, query, key] rows."""
        traces, heads, length, dim = call.query.shape
        device = call.query.device
        positions, keys = self._positions.on(device), torch.arange(length, device=device)
        query = call.query.gather(2, positions[:, None, :, None].expand(-1, heads, -1, dim))
        key = call.key.float()
        in_prompt = keys < self._prompt_lengths.on(device)[:, None]
        sides = torch.stack([in_prompt, ~in_prompt], dim=2).float()  # [trace, key, prompt or response]

        step = max(1, (2**22 if query.is_cpu else 2**26) // (traces * heads * length))
        statistics, rows = [], []
        for start in range(0, self.width, step):
            part = slice(start, start + step)
            reach = int(self._reach[part].max())
            allowed = visible(positions[:, part], keys[:reach], call.window)[:, None]
            row_scores = scores(call, query[:, :, part], key[:, :, :reach], allowed)
            weights = row_scores.softmax(-1)
            if keep_rows:
                rows.append(F.pad(weights, (0, length - reach)))
            first = weights[..., :1].clone()
            statistics.append(_statistics(row_scores, weights, first, positions[:, part], sides[:, :reach]))
        by_query = torch.cat(statistics, dim=2).transpose(1, 2).reshape(traces * self.width, -1)
        return by_query, torch.cat(rows, dim=2) if keep_rows else None


def read_latest(call: AttentionCall, positions: Tensor, prompt_lengths: Tensor) -> Tensor:
    """[row * query, head * 6] statistics, where the queries are the last of the keys' tokens, as in generation.

    `positions` is [row, key], and negative for padding.
    """
    (rows, keys), count, device = positions.shape, call.query.shape[2], call.query.device
    positions = positions.to(device)
    allowed = visible(positions[:, -count:], positions[:, None], call.window) & (positions >= 0)[:, None]
    row_scores = scores(call, call.query, call.key, allowed[:, None])
    weights = row_scores.softmax(-1)
    first = (weights * (positions == 0)[:, None, None]).sum(-1, keepdim=True)
    in_prompt = positions < prompt_lengths.to(device)[:, None]
    sides = torch.stack([in_prompt, ~in_prompt], dim=2).float()
    own = torch.arange(keys - count, keys, device=device).expand(rows, -1)
    return _statistics(row_scores, weights, first, own, sides).transpose(1, 2).reshape(rows * count, -1)


def _statistics(row_scores: Tensor, weights: Tensor, first: Tensor, columns: Tensor, sides: Tensor) -> Tensor:
    """[trace, head, query, 6], in the order of `ATTENTION_STATISTICS`. Overwrites the scores and weights."""
    maximum = weights.amax(-1, keepdim=True)
    below_peak = row_scores.sub_(row_scores.amax(-1, keepdim=True))
    entropy = -below_peak.mul_(weights).sum(-1, keepdim=True) - maximum.log()
    own = columns[:, None, :, None].expand(*weights.shape[:3], 1)
    itself = weights.gather(3, own)
    others = (weights.scatter_(3, own, 0).flatten(1, 2) @ sides).view(*weights.shape[:3], 2)
    return torch.cat([entropy, maximum, first, others, itself], dim=3)
