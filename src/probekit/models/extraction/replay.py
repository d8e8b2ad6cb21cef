"""From a batch of encoded traces to records for the store."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby

import numpy as np

from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import IG_BINS, TOP_K, VECTOR_POOLS
from probekit.data.traces import Trace
from probekit.models.devices import split_on_out_of_memory
from probekit.models.extensions import definitions
from probekit.models.extraction.batching import BatchItem, file_changed
from probekit.models.extraction.capture import Capture, Values
from probekit.models.extraction.encoding import Encoded, Encoder
from probekit.models.extraction.scan import with_tags_in_digest
from probekit.models.model import Model
from probekit.models.runner import Cache
from probekit.models.signals.ig import integrated_gradients
from probekit.store.layout import Plan, TraceValues, has_layers
from probekit.store.precision import is_rounded, rounded

_Batch = Sequence[tuple[Trace, BatchItem]]
_Launched = tuple[Sequence[Encoded], Capture | None]


@dataclass(frozen=True)
class IgSettings:
    target: str  # the pool whose tokens are explained
    steps: int


def replay(
    model: Model, plan: Plan, ig: IgSettings, batches: Iterable[Sequence[Encoded]]
) -> Iterator[list[TraceValues]]:
    """The records of each batch."""
    hooked = {signal: grid for signal, grid in plan.items() if signal != "ig"}

    @lru_cache(1)
    def prefix(ids: tuple[int, ...]) -> Cache | None:
        return model.runner.read_prefix(np.array(ids))

    def launch(traces: Sequence[Encoded]) -> _Launched:
        if not hooked:
            return traces, None
        shared = prefix(tuple(traces[0].spans.prompt[: traces[0].shared].tolist()))
        return traces, Capture(model, hooked, [trace.spans for trace in traces], shared).launch()

    def finish(launched: list[_Launched]) -> list[TraceValues]:
        pairs = []
        for traces, capture in launched:
            values = capture.collect() if capture else [{}] * len(traces)
            pairs += [(trace, _record(model, hooked, trace, each)) for trace, each in zip(traces, values, strict=True)]
        if "ig" in plan:
            for _, samples in groupby(pairs, key=lambda pair: (pair[0].spans.prompt.tobytes(), pair[0].text[0])):
                _add_ig(model, ig, list(samples))
        return [record for _, record in pairs]

    waiting: list[_Launched] = []
    for batch in batches:
        passes = ([batch[i] for i in own] for own in model.runner.passes([len(trace.spans) for trace in batch]))
        ready, waiting = waiting, [each for traces in passes for each in split_on_out_of_memory(launch, traces)]
        if not model.asynchronous:
            ready, waiting = waiting, []
        if ready:
            yield finish(ready)  # a GPU meanwhile works on the next batch
    if waiting:
        yield finish(waiting)


def replay_batches(
    encoder_for: Callable[[Model], Encoder], plan: Plan, ig: IgSettings, model: Model, given: Iterable[_Batch]
) -> Iterator[list[TraceValues]]:
    encoder = encoder_for(model)
    definitions(plan)  # a worker knows only those of the plugin

    def encode(batch: _Batch) -> list[Encoded]:
        encoded = [replace(with_tags_in_digest(encoder(trace)), shared=item.prefix.length) for trace, item in batch]
        if [each.entry for each in encoded] != [item.entry for _, item in batch]:
            raise file_changed()
        return encoded

    return replay(model, plan, ig, map(encode, given))


def _record(model: Model, plan: Plan, trace: Encoded, values: Values) -> TraceValues:
    spans = trace.spans
    vectors = {}
    sequences = {"token_ids": np.concatenate([spans.prompt, spans.response]).astype(np.int32)}
    for signal, grid in plan.items():
        if is_rounded(signal, model.dtype_name):
            values[signal] = {pool: rounded(pooled) for pool, pooled in values[signal].items()}
        if grid.vector_pools:
            vectors[signal] = np.stack([values[signal][str(pool)][:, 0] for pool in grid.vector_pools])
        for pool, pooled in values[signal].items():
            if pool not in VECTOR_POOLS:
                sequences[f"{signal}.{pool}"] = (pooled if has_layers(signal) else pooled[0]).copy()
            if not np.isfinite(pooled).all() and not _undefined(signal, pool, trace):
                raise _not_finite(model, signal, trace)
        if "steps" in grid.pools:
            sequences["steps"] = (spans.positions("steps") - len(spans.prompt)).astype(np.int32)
    if "topk.tokens" in sequences:
        sequences["confidence"] = -sequences["topk.tokens"][:, :TOP_K].mean(1)
    else:
        sequences.pop("topk.ids", None)
    return TraceValues(trace.entry, trace.text, vectors, sequences)


def _undefined(signal: str, pool: str, trace: Encoded) -> bool:
    """Whether the pool is empty. The very first token has no `topk`."""
    return pool in VECTOR_POOLS and not (trace.spans.positions(pool) >= (1 if signal == "topk" else 0)).any()


def _add_ig(model: Model, settings: IgSettings, samples: list[tuple[Encoded, TraceValues]]) -> None:
    """Add attributions to the records of one prompt's samples."""
    targets = [trace.spans.positions(settings.target) for trace, _ in samples]
    explained = [(trace.spans.response, span) for (trace, _), span in zip(samples, targets, strict=True) if len(span)]
    first, question = samples[0][0].spans, samples[0][0].text[0]
    start = first.question_start(question)
    attributions = integrated_gradients(model, first.prompt, start, explained, settings.steps) if explained else []
    for (trace, record), span in zip(samples, targets, strict=True):
        features, tokens, completeness = np.full(2 * IG_BINS, np.nan), np.empty(0), [np.nan] * 3
        if len(span):
            found = attributions.pop(0)
            features, tokens = found.features(), found.tokens
            completeness = [found.error, found.at_input, found.at_baseline]
            if not np.isfinite([*features, *completeness]).all():
                raise _not_finite(model, "ig", trace)
        record.vectors["ig"] = features.astype(np.float32)[None, None]
        record.sequences["ig.tokens"] = tokens.astype(np.float32)
        record.sequences["ig.completeness"] = np.array(completeness, dtype=np.float32)


def _not_finite(model: Model, signal: str, trace: Encoded) -> ProbekitError:
    return ProbekitError(
        f"{model.name} gave {signal} values that are not finite in {model.dtype_name}, on trace "
        f"{trace.entry.id}. Extract into a new store with --dtype bfloat16 or float32, or check the checkpoint."
    )
