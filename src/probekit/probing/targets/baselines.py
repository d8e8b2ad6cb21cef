"""What a probe of a number, or of several classes, has to beat."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from probekit.probing.crossfit import CONTEXTS
from probekit.probing.dataset import TraceSet, why_no_tokens
from probekit.probing.results import COMBINED, NO_RESPONSES, OWN
from probekit.probing.stack import TOPK_TOKENS, length_knots, length_pieces
from probekit.probing.sweep import Margins
from probekit.probing.targets.fitting import FittedProbe, Predictions, TargetFitter
from probekit.probing.words import word_counts

_LENGTH_PIECES = 8


def fit_target_baselines(
    fitter: TargetFitter, sets: Sequence[TraceSet], contexts: Sequence[np.ndarray], own: Mapping[str, list[Margins]]
) -> Iterator[tuple[str, list[Predictions]]]:
    def fitted(values: Sequence[Any], fit: Callable[[Any], FittedProbe] = fitter.fit) -> list[Predictions]:
        """Each set's values, or why it has none."""
        if isinstance(values[0], str):
            return [fitter.undefined(traces, values[0]) for traces in sets]
        models = [fit(values[0])] * len(CONTEXTS)
        return [
            fitter.undefined(traces, x) if isinstance(x, str) else fitter.predictions(models, [x] * len(models), where)
            for traces, x, where in zip(sets, values, contexts, strict=True)
        ]

    knots = length_knots(sets[0].lengths, _LENGTH_PIECES)

    def length(traces: TraceSet) -> np.ndarray:
        return np.column_stack([np.log(traces.lengths), length_pieces(traces.lengths, knots)])

    def cheap(traces: TraceSet) -> np.ndarray | str:
        if traces.why_missing(TOPK_TOKENS):
            return why_no_tokens(traces)
        return np.column_stack([traces.statistics, length(traces)])

    questions, responses = zip(*map(word_counts, sets), strict=True)
    yield "constant", list(map(fitter.constant, contexts))
    yield "length", fitted([length(traces) if traces.has_responses else NO_RESPONSES for traces in sets])
    yield COMBINED, fitted(list(map(cheap, sets)))
    both = [question + response for question, response in zip(questions, responses, strict=True)]
    yield "text", fitted(both, lambda counts: fitter.fit_words(counts, with_length=False))
    yield "question_only", fitted(questions, lambda counts: fitter.fit_words(counts, with_length=True))
    for name, scores in own.items():
        yield OWN + name, fitted([each.reason or each.values[:, None] for each in scores])
