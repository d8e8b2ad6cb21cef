"""Each response's accuracy, length and fluency, and their paired differences."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from probekit.core.cache import Cache, cache_key
from probekit.core.stats.shares import Metric, by_problem, difference, mean, share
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

_RUN = 4


def repetition(tokens: Sequence[int]) -> float | None:
    runs = [tuple(tokens[start : start + _RUN]) for start in range(len(tokens) - _RUN + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else None


def measure_responses(
    traces: Sequence[Trace], labels: Sequence[bool | None], model: Model, cache: Cache
) -> list[Response]:
    """Fluency is kept by the tokens, since a weak intervention leaves many responses as the plain ones."""
    reader = model.identity
    keys = {t.id: cache_key(fluency_to=reader, ids=[t.prompt_token_ids, t.response_token_ids]) for t in traces}
    new = [trace for trace in traces if trace.response_token_ids and cache.get(keys[trace.id]) is None]
    for name, logprob in _mean_logprobs(new, model) if new else ():
        cache.put(keys[name], logprob if np.isfinite(logprob) else None)
    return [
        {
            "id": trace.id,
            "problem_id": trace.problem_id,
            "has_reference": bool(trace.answer),
            "accuracy": label,
            "tokens": len(trace.response_token_ids or ()),
            "logprob": cache.get(keys[trace.id]),
            "repetition": repetition(trace.response_token_ids or ()),
            "cut_off": trace.cut_off,
        }
        for trace, label in zip(traces, labels, strict=True)
    ]


def _mean_logprobs(traces: Sequence[Trace], model: Model) -> Iterator[tuple[str, float]]:
    encoder = partial(Encoder, first_tokens=1)
    items = TraceScan(encoder(model), iter(traces), skip_long=False, count_steps=False).items
    planned = gather(list(batches(items, model.batch_tokens, model.may_pack)), iter(traces))
    plan = {"topk": Grid(("mean",), (None,))}
    for records in replay_batches(encoder, plan, {}, model, planned):
        yield from ((each.entry.id, float(each.vectors["topk"][0, 0, CHOSEN_COLUMN])) for each in records)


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
        ours, theirs = by_problem(_scores(sampled, name)), by_problem(_scores(others, name))
        return mean(name, ((key, ours[key] - theirs[key]) for key in ours if key in theirs), seed, "difference")

    return {name: gap(name) for name in MEASURES}
