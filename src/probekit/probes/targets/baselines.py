"""What a probe of a number, or of several classes, has to beat."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from probekit.probes.consistency import agreement
from probekit.probes.crossfit import CONTEXTS
from probekit.probes.dataset import TraceSet, why_no_tokens
from probekit.probes.facts import flags, surface_facts
from probekit.probes.results import COMBINED, NO_RESPONSES, OWN, SELF_CONSISTENCY
from probekit.probes.stack import TOPK_TOKENS, length_knots, length_pieces
from probekit.probes.sweep import Margins, tie_within_problems
from probekit.probes.targets.fitting import Predictions, TargetFitter
from probekit.probes.words import QUESTION, VIEWS, Outputs, read_texts

_LENGTH_PIECES = 8


def fit_target_baselines(
    fitter: TargetFitter, sets: Sequence[TraceSet], contexts: Sequence[np.ndarray], own: Mapping[str, list[Margins]]
) -> Iterator[tuple[str, list[Predictions]]]:
    def fitted(values: Sequence[Any]) -> list[Predictions]:
        """Each set's values, or why it has none."""
        if isinstance(values[0], str):
            return [fitter.undefined(traces, values[0]) for traces in sets]
        models = [fitter.fit(values[0])] * len(CONTEXTS)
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

    def consistency(traces: TraceSet) -> np.ndarray | str:
        """A trace's own, and its problem's, which goes with a pass rate."""
        shares = agreement(traces)
        return shares.reason or np.column_stack([shares.values, tie_within_problems(shares.values, traces.problems)])

    def single(measures: Sequence[Margins]) -> list[Predictions]:
        return fitted([each.reason or each.values[:, None] for each in measures])

    texts = read_texts(sets)
    views = {view: fitter.fit_view(view, texts) for view in VIEWS}
    yield "constant", list(map(fitter.constant, contexts))
    yield from ((name, single(values)) for name, values in flags(sets).items())
    yield "length", fitted([length(traces) if traces.has_responses else NO_RESPONSES for traces in sets])
    yield COMBINED, fitted(list(map(cheap, sets)))
    yield "text", fitter.best(Outputs.joined(list(views.values())))
    yield "question_only", fitter.best(views[QUESTION])
    yield "surface", fitted(surface_facts(sets, texts))
    yield SELF_CONSISTENCY, fitted(list(map(consistency, sets)))
    yield from ((OWN + name, single(scores)) for name, scores in own.items())
