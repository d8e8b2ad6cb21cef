"""What extracting some traces will cost, from their lengths and the model's config."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from probekit.core.resources import ResourceEstimate
from probekit.models.extraction.batching import BatchItem
from probekit.models.model import Model
from probekit.models.runtime.workers import Workers, capacity
from probekit.models.signals.base import Lengths
from probekit.models.signals.registry import signal_named
from probekit.store.layout import Grids
from probekit.store.precision import SHARE
from probekit.store.settings import Settings
from probekit.store.writer import part_bytes, part_traces

_TRACE_BYTES = 170  # in the tables of traces and labels
_ARRAY_BYTES = 1300  # an array's own description
_STEP_TOKENS = 32  # in a response that is yet to be written; real steps are longer on average
_CHUNK_BYTES = 20  # its checksum and index entry


class Needs(NamedTuple):
    """In bytes."""

    disk: int
    working: int  # on the device, beside the weights
    pinned: int  # on the host, for a GPU to copy into
    part: int  # one part of the store, before it is written


@dataclass
class Workload:
    """The traces that some signals are to be captured on."""

    grids: Grids
    settings: Settings
    prefix: int = 0  # the longest that prompts share
    lengths: list[tuple[int, int, int]] = field(default_factory=list)
    text_bytes: int = 0

    @classmethod
    def of(cls, grids: Grids, settings: Settings, items: Iterable[BatchItem]) -> Self:
        workload = cls(grids, settings)
        for item in items:
            workload.add(item.entry.prompt_tokens, item.entry.response_tokens, item.text_bytes, item.steps)
            workload.prefix = max(workload.prefix, item.prefix.length)
        return workload

    def add(self, prompt: int, response: int, text_bytes: int | None = None, steps: int | None = None) -> None:
        self.lengths.append((prompt, response, 1 + response // _STEP_TOKENS if steps is None else steps))
        self.text_bytes += 4 * (prompt + response) if text_bytes is None else text_bytes

    def needs(self, model: Model, batch_tokens: int) -> Needs:
        lengths, traces = Lengths(*np.array(self.lengths).T), len(self.lengths)
        all_tokens, batch = int(lengths.total.sum()), max(int(lengths.total.max()), batch_tokens)
        signals = [signal_named(name, self.settings) for name in self.grids]
        costs = [signal.cost(model, self.grids[signal.name], lengths, batch_tokens) for signal in signals]

        arrays = 2 + sum(cost.arrays for cost in costs)  # with the text and the token ids
        chunks = sum(len(grid.pools) * len(grid.layers) for grid in self.grids.values())
        parts = -(-traces // part_traces(traces))
        overhead = parts * (arrays * _ARRAY_BYTES + chunks * _CHUNK_BYTES) + traces * _TRACE_BYTES
        raw = 4 * (all_tokens + sum(cost.values for cost in costs)) + self.text_bytes + overhead
        rounded = 4 * sum(cost.values for signal, cost in zip(signals, costs, strict=True) if signal.is_rounded(model))

        tokens = min(all_tokens, batch)
        forward = tokens * model.sizes.block_bytes + self.prefix * model.sizes.cache_bytes
        head = min(tokens, model.head_tokens) * model.config.vocab_size * 4 * (3 if model.asynchronous else 1)
        # Two batches' values are in pinned memory at once, and torch rounds each allocation up.
        pinned = 2 * (int(min(1, 2 * batch / all_tokens) * raw) + sum(cost.pinned for cost in costs))
        return Needs(
            disk=raw - int((1 - SHARE) * rounded),
            working=head + max(forward, *(cost.working for cost in costs)),
            pinned=pinned if model.asynchronous else 0,
            part=int(min(raw * min(1, part_traces(traces) / traces), part_bytes() + raw / traces)),
        )


def estimate_extraction(
    workers: Workers, workloads: list[Workload], batch_tokens: int | None, is_stored: bool = True
) -> ResourceEstimate:
    workloads = [workload for workload in workloads if workload.lengths]
    return replace(workers.ask(partial(_estimate, workloads, batch_tokens, is_stored)), workers=workers.count)


def _estimate(workloads: list[Workload], batch_tokens: int | None, is_stored: bool, model: Model) -> ResourceEstimate:
    needs = [workload.needs(model, batch_tokens or model.batch_tokens) for workload in workloads]
    part = max((each.part for each in needs if is_stored), default=0)
    return ResourceEstimate(
        capacity(model),
        disk=sum(each.disk for each in needs),
        weights=model.weight_bytes,
        working=max((each.working for each in needs), default=0),
        least_working=max((workload.needs(model, 1).working for workload in workloads), default=0),
        # One part is filling, while another is gathered, stacked and encoded.
        host=max((each.pinned for each in needs), default=0) + 4 * part,
    )
