"""The `attention` signal: true attention rows of a few query tokens, and six statistics of each."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from probekit.core.vocabulary import ATTENTION_STATISTICS, ATTENTION_STRIDE
from probekit.models.devices import PerDeviceTensor
from probekit.models.model import Model
from probekit.models.runners.attention import AttentionRows
from probekit.models.signals.base import Collect, Cost, Lengths, Signal
from probekit.models.signals.forward import ForwardPass, Pooled, Pooler
from probekit.models.signals.options import SignalOptions
from probekit.models.signals.plain import PlainPass
from probekit.models.signals.spans import Spans
from probekit.store.layout import Grid


class Attention(Signal):
    """Its pool `rows` holds the rows themselves, as [layer, query * key, head]."""

    name = "attention"
    why_absent = "a recurrent layer has no rows over tokens, and a store holds one number of heads"
    is_live = reads_attention = True
    checked_pools = ("rows",)

    def layers(self, model: Model) -> list[int]:
        return model.structure.layers_with("attention")

    def width(self, model: Model) -> int:
        return model.sizes.heads * len(ATTENTION_STATISTICS)

    def pools(self, options: SignalOptions) -> tuple[str, ...]:
        return (*options.pool, "rows") if options.attention_rows else options.pool

    def positions(self, trace: Spans, pool: str | None) -> np.ndarray:
        assert pool
        return trace.queries(pool)

    def capture(self, forward: ForwardPass, grid: Grid) -> Collect:
        traces, keeps_rows = forward.traces, "rows" in grid.pools
        by_pool = [{pool: self.positions(trace, pool) for pool in grid.pools} for trace in traces]
        queries = [np.unique(np.concatenate(list(pools.values()))) for pools in by_pool]
        places = [  # of each pool's queries, among those of its trace
            {pool: np.searchsorted(union, positions) for pool, positions in pools.items()}
            for union, pools in zip(queries, by_pool, strict=True)
        ]
        reader = _QueryReader(queries, [len(trace.prompt) for trace in traces])
        pooled_rows = [
            {pool: index * reader.width + at for pool, at in pools.items() if pool != "rows"}
            for index, pools in enumerate(places)
        ]
        pooler, raw = Pooler(forward, self.name, pooled_rows, self.positions), list[Tensor]()

        def read(call: AttentionRows) -> None:
            read_before = forward.prefix.length if forward.prefix else 0
            forward.require(call.shape[2] + read_before == call.shape[3] == max(map(len, traces)), self.name)
            statistics, rows = reader.read(call, keeps_rows)
            pooler.add(statistics)
            if rows is not None:
                raw.append(forward.to_host(rows))

        def collect() -> list[Pooled]:
            pooled = pooler.collect(len(grid.layers))
            for index, trace in enumerate(traces if keeps_rows else ()):
                rows = np.stack([layer[index].numpy()[:, places[index]["rows"], : len(trace)] for layer in raw])
                pooled[index]["rows"] = rows.reshape(*rows.shape[:2], -1).transpose(0, 2, 1)
            return pooled

        forward.on_attention += [(layer, read) for layer in grid.numbered_layers]
        return collect

    def token_rows(self, lengths: Lengths) -> np.ndarray:
        """Every 32nd token, and the last."""
        response = lengths.response
        return -(-response // ATTENTION_STRIDE) + ((response > 1) & ((response - 1) % ATTENTION_STRIDE > 0))

    def cost(self, model: Model, grid: Grid, lengths: Lengths, batch_tokens: int) -> Cost:
        statistics = Grid(tuple(pool for pool in grid.pools if pool != "rows"), grid.layers)
        cost = super().cost(model, statistics, lengths, batch_tokens)
        if "rows" not in grid.pools:
            return cost
        weights = int(((self.token_rows(lengths) + 1) * lengths.total).sum())
        return Cost(cost.values + len(grid.layers) * model.sizes.heads * weights, cost.arrays + 1)

    def read_latest(self, call: AttentionRows, count: int, positions: Tensor, prompt_lengths: Tensor) -> Tensor:
        """A windowed cache holds the last `positions` only."""
        (rows, _, queries, keys), device = call.shape, call.device
        columns = torch.arange(queries - count, queries, device=device).expand(rows, -1)
        weights, positions = call.weights(columns, keys), positions[:, -keys:].to(device)
        return _statistics(weights, columns + keys - queries, positions, prompt_lengths.to(device)).flatten(0, 1)

    def beside_plain(self, values: Pooled, plain: PlainPass) -> tuple[np.ndarray, np.ndarray]:
        layers, heads, queries, keys = plain.attention.shape
        found = values["rows"].reshape(layers, queries, keys, heads).swapaxes(2, 3)
        return found.reshape(layers, queries, -1), plain.attention.swapaxes(1, 2).reshape(layers, queries, -1)


class _QueryReader:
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


def _statistics(weights: Tensor, own: Tensor, positions: Tensor, prompt_lengths: Tensor) -> Tensor:
    """[row, query, head * 6] in the order of `ATTENTION_STATISTICS`, from [row, head, query, key] weights.

    `own` is the [row, query] column of each query's key. `positions` is [row, key], and negative for padding.
    """
    maximum, shape = weights.amax(-1, keepdim=True), (*weights.shape[:3], 1)
    if weights.is_cpu:  # where `entr` is not vectorised
        entropy = -weights.clamp(min=torch.finfo(weights.dtype).tiny).log_().mul_(weights).sum(-1, keepdim=True)
    else:
        entropy = torch.special.entr(weights).sum(-1, keepdim=True)
    held, start = (positions == 0).float()[:, None, None].max(-1, keepdim=True)  # a windowed cache may have dropped it
    first = weights.gather(3, start.expand(shape)) * held
    own = own[:, None, :, None].expand(shape)
    itself, in_prompt = weights.gather(3, own), positions < prompt_lengths[:, None]
    sides = torch.stack([in_prompt, ~in_prompt], dim=2).float()  # [row, key, prompt or response]
    others = (weights.scatter_(3, own, 0).flatten(1, 2) @ sides).view(*weights.shape[:3], 2)
    weights.scatter_(3, own, itself)  # a copy would cost two more passes
    return torch.cat([entropy, maximum, first, others, itself], dim=3).transpose(1, 2).flatten(2)
