"""The baselines of any target: the probe's own kind of model, fitted to cheap columns in place of activations."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge

from probekit.probes.baselines.consistency import agreement
from probekit.probes.baselines.facts import flags, surface_facts
from probekit.probes.baselines.words import QUESTION, VIEWS, Outputs, fit_view, read_texts
from probekit.probes.crossfit import FINAL, OUTER_FOLDS
from probekit.probes.dataset import TraceSet
from probekit.probes.heads.statistics import length_knots, length_pieces
from probekit.probes.predictions import Predictions, tie_within_problems
from probekit.probes.results import COMBINED, NO_RESPONSES, SELF_CONSISTENCY, USER_SCORE
from probekit.probes.targets.base import Target

_LENGTH_PIECES = 8
Columns = np.ndarray | str  # a set's [trace, column] values, or why it has none


def fitted_baselines(
    sets: Sequence[TraceSet], target: Target, user_scores: Mapping[str, list[Predictions]]
) -> dict[str, list[Predictions]]:
    knots, texts = length_knots(sets[0].lengths, _LENGTH_PIECES), read_texts(sets)
    views = {
        each: fit_view(each, texts, target.cv.training, target.labels, partial(_fit_words, target)) for each in VIEWS
    }
    means = [target.means[outer_folds].T for outer_folds in target.cv.outer_folds([traces.lengths for traces in sets])]
    fitted = partial(_fitted, sets, target)

    def single(measures: Sequence[Predictions]) -> list[Predictions]:
        return fitted([each.reason or each.values[:, None] for each in measures])

    def length(traces: TraceSet) -> np.ndarray:
        return np.column_stack([np.log(traces.lengths), length_pieces(traces.lengths, knots)])

    return {
        "constant": [Predictions(np.zeros_like(each), calibrated=each) for each in means],
        **{name: single(measures) for name, measures in flags(sets).items()},
        "length": fitted([length(traces) if traces.has_responses else NO_RESPONSES for traces in sets]),
        COMBINED: fitted([each.why_no_tokens or np.column_stack([each.statistics, length(each)]) for each in sets]),
        "text": _best(target, Outputs.joined(list(views.values()))),
        "question_only": _best(target, views[QUESTION]),
        "surface": fitted(surface_facts(sets, texts)),
        SELF_CONSISTENCY: fitted(list(map(_consistency, sets))),
        **{USER_SCORE + name: single(scores) for name, scores in user_scores.items()},
    }


def _consistency(traces: TraceSet) -> Columns:
    """A trace's own, and its problem's, which goes with a pass rate."""
    shares = agreement(traces)
    return shares.reason or np.column_stack([shares.values, tie_within_problems(shares.values, traces.problems)])


def _fitted(sets: Sequence[TraceSet], target: Target, columns: Sequence[Columns]) -> list[Predictions]:
    """Rows that are NaN train nothing, and get no prediction."""
    train, *tests = columns
    if isinstance(train, str):
        return [Predictions.undefined(len(traces), train) for traces in sets]
    known = ~np.isnan(train[:, 0])
    fit, held_out = target.subset(known).fit(train[known]), np.full(target.labels.shape, np.nan)
    held_out[:, known] = fit.held_out
    outputs = [Predictions(held_out)]
    for traces, test in zip(sets[1:], tests, strict=True):
        if isinstance(test, str):
            outputs.append(Predictions.undefined(len(traces), test))
        else:
            outputs.append(Predictions(fit.models[FINAL](test)))
    return target.by_set(outputs, [fit] * len(OUTER_FOLDS))


def _best(target: Target, candidates: Outputs) -> list[Predictions]:
    """From each outer fold's best candidate."""
    (chosen, validation), folds = target.choose(candidates.train), target.cv.folds
    held_out = candidates.train[folds, chosen[folds], :, np.arange(len(folds))].T
    by_set = [held_out, *(each[chosen[FINAL]] for each in candidates.tests)]
    outer_folds = target.cv.outer_folds(by_set)
    return [target.ranked(scores, validation, own) for scores, own in zip(by_set, outer_folds, strict=True)]


def _fit_words(
    target: Target, values: sparse.csr_matrix, split: int, penalties: Sequence[float]
) -> Callable[[sparse.csr_matrix], np.ndarray]:
    """From such values to [penalty, output, trace] scores."""
    rows = target.cv.training[split]
    train, labels = values[rows], target.labels[:, rows].argmax(0) if target.classes else target.labels[0, rows]
    if len(set(labels)) < 2 or not train.nnz:
        return lambda other: np.tile(target.means[split][:, None], (len(penalties), 1, other.shape[0]))
    models = [
        (LogisticRegression(C=c, max_iter=1000) if target.classes else Ridge(alpha=1 / c)).fit(train, labels)
        for c in penalties
    ]

    def predict(other: sparse.csr_matrix) -> np.ndarray:
        found = np.zeros((len(models), len(target.labels), other.shape[0]))
        for scores, model in zip(found, models, strict=True) if found.size else ():
            if target.classes:
                scores[model.classes_] = model.predict_proba(other).T
            else:
                scores[0] = model.predict(other)
        return found

    return predict
