"""Each response's accuracy, length and fluency, and their paired differences."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from probekit.core.console import progress
from probekit.core.digests import digest
from probekit.core.stats.results import Metric
from probekit.core.stats.shares import by_problem, difference, mean, share
from probekit.core.vocabulary import CHOSEN_COLUMN
from probekit.data.grading.accuracy import accuracy, accuracy_difference
from probekit.data.traces import Trace
from probekit.inference.steering.results import MEASURES, Measure, Metrics, Response
from probekit.models.extraction.batching import batches, gather
from probekit.models.extraction.encoding import Encoder
from probekit.models.extraction.replay import replay_batches
from probekit.models.extraction.scan import TraceScan
from probekit.models.model import Model
from probekit.store.layout import Grid

Traces = Callable[[], Iterator[Trace]]  # reads them afresh, since they may not fit in memory
_RUN = 4


def repetition(tokens: Sequence[int]) -> float | None:
    runs = [tuple(tokens[start : start + _RUN]) for start in range(len(tokens) - _RUN + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else None


def responses(traces: Traces, model: Model, earlier: Sequence[Response]) -> list[Response]:
    """All but their accuracy. Those that were measured before are not replayed."""
    known = {each["digest"]: each["logprob"] for each in earlier}
    reader = digest(model.identity.current, model.dtype_name, json.dumps(model.checkpoint.behaviour, sort_keys=True))

    def key(trace: Trace) -> str:
        return digest(reader, trace.prompt_token_ids, trace.response_token_ids)

    def new() -> Iterator[Trace]:
        return (trace for trace in traces() if trace.response_token_ids and key(trace) not in known)

    replayed = _mean_logprobs(new, model) if next(new(), None) else {}
    return [
        {
            "id": trace.id,
            "problem_id": trace.problem_id,
            "digest": key(trace),
            "has_reference": bool(trace.answer),
            "accuracy": None,
            "tokens": len(trace.response_token_ids or ()),
            "logprob": replayed.get(trace.id, known.get(key(trace))),
            "repetition": repetition(trace.response_token_ids or ()),
            "cut_off": trace.cut_off,
        }
        for trace in traces()
    ]


def _mean_logprobs(traces: Traces, model: Model) -> Mapping[str, float]:
    def encoder(model: Model) -> Encoder:
        return Encoder(model, first_tokens=1)

    items = TraceScan(encoder(model), traces(), skip_long=False, count_steps=False).items
    planned = gather(list(batches(items, model.batch_tokens, model.may_pack)), traces())
    plan, found = {"topk": Grid(("mean",), (None,))}, dict[str, float]()
    with progress("fluency", len(items), "trace") as bar:
        for records in replay_batches(encoder, plan, {}, model, planned):
            found |= {each.entry.id: float(each.vectors["topk"][0, 0, CHOSEN_COLUMN]) for each in records}
            bar.update(len(records))
    return {name: value for name, value in found.items() if np.isfinite(value)}


def _scores(sampled: Sequence[Response], measure: Measure) -> list[tuple[str, float | None]]:
    """A response to a problem with no reference is in no accuracy, and is not counted as unjudged."""
    return [(each["problem_id"], each[measure]) for each in sampled if measure != "accuracy" or each["has_reference"]]


def levels(sampled: Sequence[Response], seed: int) -> Metrics:
    def level(name: Measure) -> Metric:
        scores = _scores(sampled, name)
        if name == "accuracy":
            return accuracy(name, scores)
        return share(name, scores) if name == "cut_off" else mean(name, scores, seed)

    return {name: level(name) for name in MEASURES}


def paired(sampled: Sequence[Response], others: Sequence[Response], seed: int) -> Metrics:
    def gap(name: Measure) -> Metric:
        if name == "accuracy":
            return accuracy_difference(name, _scores(sampled, name), _scores(others, name), seed)
        if name == "cut_off":
            return difference(name, _scores(sampled, name), _scores(others, name), seed)
        own, theirs = by_problem(_scores(sampled, name)), by_problem(_scores(others, name))
        return mean(name, ((key, own[key] - theirs[key]) for key in own if key in theirs), seed, "difference")

    return {name: gap(name) for name in MEASURES}
