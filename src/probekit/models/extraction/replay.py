"""From batches of traces to records for the store."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from probekit.core.errors import ProbekitError
from probekit.data.traces import Trace
from probekit.models.devices import split_on_out_of_memory
from probekit.models.extraction.batching import BatchItem, file_changed
from probekit.models.extraction.capture import Capture
from probekit.models.extraction.encoding import Encoded, Encoder
from probekit.models.model import Model
from probekit.models.runners.base import Cache
from probekit.models.signals.base import Signal
from probekit.models.signals.forward import Pooled
from probekit.models.signals.registry import signal_named
from probekit.store.layout import OFFSETS, Grids, TraceValues
from probekit.store.precision import rounded
from probekit.store.settings import Settings

_Launched = tuple[Sequence[Encoded], Capture]


def replay_batches(
    encoder_for: Callable[[Model], Encoder],
    grids: Grids,
    settings: Settings,
    model: Model,
    batches: Iterable[Sequence[tuple[Trace, BatchItem]]],
) -> Iterator[list[TraceValues]]:
    """The records of each batch. `settings` holds the options of any signal that has some."""
    encoder, signals = encoder_for(model), [signal_named(name, settings) for name in grids]

    @lru_cache(1)
    def read_prefix(ids: tuple[int, ...]) -> Cache | None:
        return model.runner.read_prefix(np.array(ids))

    def launch(shared: int, traces: Sequence[Encoded]) -> _Launched:
        prefix = partial(read_prefix, tuple(traces[0].spans.prompt[:shared].tolist()))
        return traces, Capture(model, grids, [trace.spans for trace in traces], settings, prefix).launch()

    def finish(launched: list[_Launched]) -> list[TraceValues]:
        pairs = (pair for traces, capture in launched for pair in zip(traces, capture.collect(), strict=True))
        return [_record(model, signals, grids, trace, values) for trace, values in pairs]

    waiting: list[_Launched] = []
    for batch in batches:
        traces, items = [encoder(trace) for trace, _ in batch], [item for _, item in batch]
        if [trace.entry for trace in traces] != [item.entry for item in items]:
            raise file_changed()
        ready, waiting = waiting, []
        for indices in model.runner.passes([len(trace.spans) for trace in traces]):
            waiting += split_on_out_of_memory(partial(launch, items[0].prefix.length), [traces[i] for i in indices])
        if not model.asynchronous:
            ready, waiting = waiting, []
        if ready:
            yield finish(ready)  # a GPU meanwhile works on the next batch
    if waiting:
        yield finish(waiting)


def _record(
    model: Model, signals: Sequence[Signal], grids: Grids, trace: Encoded, captured: dict[str, Pooled]
) -> TraceValues:
    spans, vectors = trace.spans, {}
    sequences = {"token_ids": np.concatenate([spans.prompt, spans.response]).astype(np.int32)}
    if any(signal.name != "topk" and "tokens" in grids[signal.name].pools for signal in signals):
        sequences[OFFSETS] = spans.offsets(trace.text[1]).astype(np.int32)
    to_round = frozenset(signal.name for signal in signals if signal.is_rounded(model))
    for signal in signals:
        grid, values = grids[signal.name], captured[signal.name]
        if signal.name in to_round:
            values = {pool: rounded(pooled) for pool, pooled in values.items()}
        for pool, pooled in values.items():
            if not np.isfinite(pooled).all() and len(signal.positions(spans, pool)):
                raise ProbekitError(
                    f"{model.name} gave {signal.name} values that are not finite in {model.dtype_name}, on trace "
                    f"{trace.entry.id}. Extract into a new store with --dtype bfloat16 or float32, or check the "
                    "checkpoint."
                )
        if grid.vector_pools:
            vectors[signal.name] = np.stack([values[pool][:, 0] for pool in grid.vector_pools])
        if "steps" in grid.pools:
            sequences["steps"] = np.searchsorted(spans.positions("tokens"), spans.positions("steps")).astype(np.int32)
        sequences |= signal.sequences(values, grid)
    return TraceValues(trace.entry, trace.text, vectors, sequences, to_round)
