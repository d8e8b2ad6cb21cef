"""One forward pass over a batch, with hooks that pool each layer's values before the next layer runs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import VECTOR_POOLS
from probekit.models.attention import AttentionRows
from probekit.models.backends import Hook, sites
from probekit.models.devices import PerDeviceTensor
from probekit.models.model import Model
from probekit.models.runner import Cache
from probekit.models.signals.attention import AttentionReader
from probekit.models.signals.spans import Spans
from probekit.models.signals.topk import topk_signal
from probekit.store.layout import Plan

Values = dict[str, dict[str, np.ndarray]]  # one trace's, by signal and pool: [layer, row, column]


class Pooler:
    """Each output row is the mean of a bag of input rows. A sequence pool has one bag for each token."""

    def __init__(self, rows: Sequence[Mapping[str, np.ndarray]]) -> None:
        """`rows` gives, for each trace and pool, the input rows that the pool covers."""
        self._outputs: list[dict[str, slice]] = []
        sizes: list[int] = []
        for trace in rows:
            self._outputs.append({})
            for pool, covered in trace.items():
                bags = [len(covered)] if pool in VECTOR_POOLS else [1] * len(covered)
                self._outputs[-1][pool] = slice(len(sizes), len(sizes) + len(bags))
                sizes += bags
        self._empty = np.array(sizes) == 0
        self._rows = PerDeviceTensor(np.concatenate([covered for trace in rows for covered in trace.values()]))
        self._offsets = PerDeviceTensor(np.cumsum([0, *sizes])[:-1])

    def __call__(self, values: Tensor) -> Tensor:
        """[bag, column] float32 means of [row, column] values."""
        if self._empty.all():
            return values.new_zeros(len(self._empty), values.shape[1]).float()
        device = values.device
        return F.embedding_bag(self._rows.on(device), values.float(), self._offsets.on(device), mode="mean")

    def split(self, pooled: np.ndarray) -> list[dict[str, np.ndarray]]:
        """From [layer, bag, column] to each trace's pools, as [layer, row, column]. An empty span is NaN."""
        pooled[:, self._empty] = np.nan
        return [{pool: pooled[:, bags] for pool, bags in trace.items()} for trace in self._outputs]


class Capture:
    def __init__(self, model: Model, plan: Plan, traces: Sequence[Spans], prefix: Cache | None = None) -> None:
        self._model, self._plan, self._traces = model, plan, traces
        self._layout = model.runner.lay_out([(trace.prompt, trace.response) for trace in traces], prefix)
        self._read_before = prefix.length if prefix else 0
        self._poolers: dict[str, Pooler] = {}
        self._pooled: dict[str, list[Tensor]] = defaultdict(list)  # by signal: [bag, column] for each layer
        self._rows: list[Tensor] = []
        self._top_ids: list[Tensor] = []
        self._gpus: set[torch.device] = set()
        for signal in plan.keys() & sites():
            pools, packed = self._pools(signal), zip(traces, self._layout.slots, strict=True)
            rows = [{pool: slots[trace.positions(pool)] for pool in pools} for trace, slots in packed]
            self._poolers[signal] = Pooler(rows)
        if "attention" in plan:
            self._prepare_attention()

    @torch.inference_mode()
    def launch(self) -> Self:
        """Queue the pass and the copies of its results. The host never waits for a GPU in here."""
        hooks = [
            Hook(layer, signal, partial(self._keep_tokens, signal))
            for layer, signal in product(range(self._model.layers), sites())
            if signal in self._plan and layer in self._plan[signal].layers
        ]
        self._model.backend.run(self._forward, hooks)
        self._copied = [torch.cuda.current_stream(device).record_event() for device in self._gpus]
        return self

    def collect(self) -> list[Values]:
        for event in self._copied:
            event.synchronize()
        for signal in self._plan.keys() - {"topk"}:
            shapes = [layer.shape for layer in self._pooled.get(signal) or self._rows * (signal == "attention")]
            self._require(len(shapes) == len(self._plan[signal].layers) and len(set(shapes)) == 1, signal)
        values: list[Values] = [defaultdict(dict) for _ in self._traces]
        for signal, pooler in self._poolers.items():
            pooled = np.stack([layer.numpy() for layer in self._pooled.pop(signal)])
            for trace_values, pools in zip(values, pooler.split(pooled), strict=True):
                trace_values[signal] = pools
        for trace_values, ids in zip(values, self._top_ids, strict=False):
            trace_values["topk"]["ids"] = ids.numpy()[None]
        if self._rows:
            for index, trace in enumerate(self._traces):
                queries = np.searchsorted(self._queries[index], trace.queries("rows"))
                rows = np.stack([layer[index].numpy()[:, queries, : len(trace)] for layer in self._rows])
                values[index]["attention"]["rows"] = rows.reshape(*rows.shape[:2], -1).transpose(0, 2, 1)
        return values

    def _pools(self, signal: str) -> list[str]:
        return [pool for pool in self._plan[signal].pools if pool and pool != "rows"]

    def _keep_tokens(self, signal: str, values: Tensor) -> None:
        self._require(len(values) == self._layout.size, signal)
        self._keep(signal, values)

    def _keep(self, signal: str, values: Tensor) -> None:
        self._pooled[signal].append(self._to_host(self._poolers[signal](values)))

    def _require(self, as_expected: bool, signal: str) -> None:
        if not as_expected:
            raise ProbekitError(
                f"{self._model.name} does not give one row of {signal} values for each token and layer, so that "
                "signal cannot be read. Leave it out of --signals."
            )

    def _to_host(self, values: Tensor) -> Tensor:
        """From a GPU, torch copies into pinned memory without making the host wait."""
        if values.is_cuda:
            self._gpus.add(values.device)
        return values.to("cpu", non_blocking=values.is_cuda)

    def _forward(self) -> None:
        model = self._model
        last = max(layer or 0 for grid in self._plan.values() for layer in grid.layers)
        with model.stopping_after(None if "topk" in self._plan else last):
            self._read_topk(model.runner.replay(self._layout, self._observe if "attention" in self._plan else None))

    def _prepare_attention(self) -> None:
        pools = [pool for pool in self._plan["attention"].pools if pool]
        by_pool = [{pool: trace.queries(pool) for pool in pools} for trace in self._traces]
        self._queries = [np.unique(np.concatenate(list(queries.values()))) for queries in by_pool]
        self._reader = AttentionReader(self._queries, [len(trace.prompt) for trace in self._traces])
        if pooled := self._pools("attention"):
            rows = [
                {pool: index * self._reader.width + np.searchsorted(union, wanted[pool]) for pool in pooled}
                for index, (union, wanted) in enumerate(zip(self._queries, by_pool, strict=True))
            ]
            self._poolers["attention"] = Pooler(rows)

    def _observe(self, call: AttentionRows) -> None:
        grid = self._plan["attention"]
        if call.layer in grid.layers:
            self._require(
                call.shape[2] + self._read_before == call.shape[3] == max(map(len, self._traces)), "attention"
            )
            statistics, rows = self._reader.read(call, keep_rows="rows" in grid.pools)
            if "attention" in self._poolers:
                self._keep("attention", statistics)
            if rows is not None:
                self._rows.append(self._to_host(rows))

    def _read_topk(self, hidden: Tensor) -> None:
        """Pool the distributions that the tokens were drawn from."""
        drawn_at, chosen, rows, responses = [], [], [], []
        count = 0
        for trace, slots in zip(self._traces, self._layout.slots, strict=True):
            start = max(len(trace.prompt) - 1, 1)  # the very first token was drawn from nothing
            drawn_at.append(slots[start - 1 : -1])
            chosen.append(np.concatenate([trace.prompt, trace.response])[start:])
            spans = {pool: trace.positions(pool) for pool in self._pools("topk")}
            rows.append({pool: span[span >= start] - start + count for pool, span in spans.items()})
            count += len(trace) - start
            responses.append(slice(count - len(trace.response), count))
        self._poolers["topk"] = Pooler(rows)
        places, targets = (PerDeviceTensor(np.concatenate(each)).on(hidden.device) for each in (drawn_at, chosen))
        values, ids = topk_signal(self._model, hidden[places], targets)
        self._keep("topk", values)
        top_ids = self._to_host(ids.int())
        self._top_ids = [top_ids[response] for response in responses]
