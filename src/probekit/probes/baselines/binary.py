"""The baselines of two classes. Each kind of AUC gets the strongest form of each."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from probekit.core.vocabulary import CHOSEN_COLUMN
from probekit.probes.baselines.consistency import agreement
from probekit.probes.baselines.facts import flags, surface_facts
from probekit.probes.baselines.words import QUESTION, VIEWS, Outputs, Texts, fit_view, read_texts
from probekit.probes.crossfit import C_GRID, FINAL, OUTER_FOLDS, BinaryCV
from probekit.probes.dataset import TraceSet
from probekit.probes.heads.statistics import STATISTICS, length_knots, length_pieces
from probekit.probes.learners import Learner
from probekit.probes.predictions import Predictions, tie_within_problems
from probekit.probes.results import COMBINED, NO_RESPONSES, SELF_CONSISTENCY, USER_SCORE
from probekit.probes.sweep import Selection, applied
from probekit.probes.targets.binary import Binary
from probekit.probes.tokens import model_inputs
from probekit.store.layout import Feature

_SHUFFLES = 20
_LENGTH_PIECES, _LENGTH_PENALTIES = 24, (30.0, 3.0, 0.1)
_BEND_GAIN = 0.01  # in validation AUC, for a curve to be worth its noise

Sets = Sequence[TraceSet]  # the training set, then the test sets


def binary_baselines(
    sets: Sets,
    target: Binary,
    selection: Selection,
    combined: list[Predictions],
    user_scores: Mapping[str, list[Predictions]],
) -> dict[str, list[Predictions]]:
    cv, texts = target.cv, read_texts(sets)
    views = {view: fit_view(view, texts, cv.training, cv.labels[None], partial(fit_words, cv)) for view in VIEWS}
    return {
        **{name: _oriented(sets, cv, values) for name, values in flags(sets).items()},
        "length": _length(sets, cv),
        "logprob": _oriented(sets, cv, list(map(_mean_logprob, sets))),
        "confidence": _oriented(sets, cv, [_statistic(traces, "confidence") for traces in sets]),
        "text": _best(Outputs.joined(list(views.values())), cv),
        "question_only": [
            Predictions(tie_within_problems(margins.values, traces.problems))
            for margins, traces in zip(_best(views[QUESTION], cv), sets, strict=True)
        ],
        "shuffled": _shuffled(sets, target, selection),
        "entropy": _oriented(sets, cv, [_statistic(traces, "entropy") for traces in sets]),
        "min_logprob": _oriented(sets, cv, [_statistic(traces, "min_logprob") for traces in sets]),
        "surface": _surface(sets, texts, cv, Learner(target.learner.device)),
        COMBINED: combined,
        SELF_CONSISTENCY: _oriented(sets, cv, list(map(agreement, sets))),
        **{USER_SCORE + name: _oriented(sets, cv, scores) for name, scores in user_scores.items()},
    }


def _mean_logprob(traces: TraceSet) -> Predictions:
    pooled = Feature("topk", None, "mean")
    if traces.why_missing(pooled):
        return _statistic(traces, "logprob")
    return Predictions(traces.features(pooled)[:, CHOSEN_COLUMN].astype(float))


def _statistic(traces: TraceSet, name: str) -> Predictions:
    if traces.why_no_tokens:
        return Predictions.undefined(len(traces), traces.why_no_tokens)
    return Predictions(traces.statistics[:, STATISTICS.index(name)])


def _oriented(sets: Sets, cv: BinaryCV, measures: Sequence[Predictions]) -> list[Predictions]:
    """One number ranks traces as it is, so all that is learnt is which way is up.

    That is learnt apart for each kind of AUC: long responses can mark hard problems, yet be the better samples.
    """
    train = measures[0]
    if train.reason:
        return [Predictions.undefined(len(traces), train.reason) for traces in sets]
    pooled, within = np.ones((2, len(OUTER_FOLDS)))
    known = ~np.isnan(train.values)
    for outer, outcomes in enumerate(cv.outcomes if known.all() else cv.subset(known).outcomes):
        overall, by_problem = outcomes.aucs(train.values[cv.training[outer] & known])
        pooled[outer] = -1 if overall < 0.5 else 1
        within[outer] = (-1 if by_problem.mean() < 0.5 else 1) if by_problem.size else pooled[outer]
    centre = np.nanmedian(train.values)  # uses no labels, and matters only where folds disagree on the sign
    outer_folds = cv.outer_folds([each.values for each in measures])
    wavering = bool(np.ptp(pooled) or np.ptp(within))
    return [
        Predictions(
            (found.values - centre) * pooled[outer],
            found.reason,
            within=found.values * within[outer],
            trained=wavering,
        )
        for found, outer in zip(measures, outer_folds, strict=True)
    ]


def _length(sets: Sets, cv: BinaryCV) -> list[Predictions]:
    """The length as it is, or a curve through it in each outer fold where that validates better."""
    if not sets[0].has_responses:
        return [Predictions.undefined(len(traces), NO_RESPONSES) for traces in sets]
    logs = np.log(sets[0].lengths)
    straight = _oriented(sets, cv, [Predictions(np.log(traces.lengths) / (logs.std() or 1)) for traces in sets])
    knots = length_knots(sets[0].lengths, _LENGTH_PIECES)
    if len(knots) < 3:
        return straight
    pieces = [length_pieces(traces.lengths, knots) for traces in sets]
    aucs = np.array([cv.outcomes[outer].mean_aucs(logs[cv.training[outer]]) for outer in OUTER_FOLDS])
    to_beat = np.maximum(aucs, 1 - aucs) + _BEND_GAIN  # [outer, kind of AUC]
    (pooled_auc, pooled), (within_auc, within) = (_curve(pieces, cv, within) for within in (False, True))
    bends = np.column_stack([pooled_auc, within_auc]) > to_beat
    if not bends.any():
        return straight
    by_trace = [bends[cv.folds].T, *[bends[FINAL]] * len(sets[1:])]
    return [
        Predictions(np.where(bent[0], curve, line.values), within=np.where(bent[1], inside, np.asarray(line.within)))
        for bent, curve, inside, line in zip(by_trace, pooled, within, straight, strict=True)
    ]


def _curve(pieces: Sequence[np.ndarray], cv: BinaryCV, within: bool) -> tuple[np.ndarray, list[np.ndarray]]:
    """Ridge regression on [trace, piece] lengths: each outer fold's validation AUC, and each set's margins."""
    (train, *tests), weights, margins = pieces, [], []
    groups = cv.problems if within else np.zeros(len(train))  # only differences within a group count
    for rows in cv.training:
        both = np.vstack([train[rows].T, cv.labels[rows]])
        both -= tie_within_problems(both, groups[rows])
        x, y = both[:-1], both[-1]
        weights.append(
            np.stack([np.linalg.solve(x @ x.T + each * np.eye(len(x)), x @ y) for each in _LENGTH_PENALTIES])
        )
        margins.append(weights[-1] @ (train - train[rows].sum(0) / max(rows.sum(), 1)).T)
    fit = cv.with_criterion(within).cross_fit(np.stack(margins))
    return fit.validation, [fit.held_out, *(each @ weights[FINAL][fit.penalties[FINAL]] for each in tests)]


def fit_words(
    cv: BinaryCV, values: sparse.csr_matrix, split: int, penalties: Sequence[float]
) -> Callable[[sparse.csr_matrix], np.ndarray]:
    train, labels = values[cv.training[split]], cv.labels[cv.training[split]]
    if labels.all() or not labels.any() or not train.nnz:
        return lambda other: np.zeros((len(penalties), other.shape[0]))
    models = [
        LogisticRegression(C=c, solver="liblinear", tol=1e-3, intercept_scaling=3, random_state=0) for c in penalties
    ]
    weights = np.column_stack([model.fit(train, labels).coef_[0] for model in models])
    centre = (train @ weights).mean(0)
    return lambda other: (other @ weights - centre).T


def _surface(sets: Sets, texts: Sequence[Texts], cv: BinaryCV, learner: Learner) -> list[Predictions]:
    """One fact as it is, either way up, or a model of them all."""
    train, *tests = surface_facts(sets, texts)
    varying = np.ptp(train, axis=0) > 0
    centre, spread = train[:, varying].mean(0), train[:, varying].std(0)

    def alone(facts: np.ndarray) -> np.ndarray:
        standard = ((facts[:, varying] - centre) / spread).T
        return np.vstack([standard, -standard])

    fits = learner.fit(train, cv.labels, cv.training, C_GRID)
    together = Outputs(
        fits.margins / (fits.margins.std(2, keepdims=True) + 1e-12),
        [np.stack([fits.model(FINAL, penalty)(each) for penalty in range(len(C_GRID))]) for each in tests],
    )
    apart = Outputs(np.tile(alone(train), (len(cv.training), 1, 1)), list(map(alone, tests)))
    return _best(Outputs.joined([apart, together]), cv, scale=False)


def _best(candidates: Outputs, cv: BinaryCV, scale: bool = True) -> list[Predictions]:
    """Each outer fold's best candidate. Each kind of AUC chooses its own, whichever chooses the probe."""
    by_kind = []
    for within in (False, True):
        fit = cv.with_criterion(within).cross_fit(candidates.train, scale=scale)
        by_kind.append([fit.held_out, *(each[fit.penalties[FINAL]] for each in candidates.tests)])
    return [Predictions(pooled, within=within) for pooled, within in zip(*by_kind, strict=True)]


def _shuffled(sets: Sets, target: Binary, selection: Selection) -> list[Predictions]:
    """The chosen probe, trained on permuted labels and scored on the true ones, as [shuffle, trace] margins.

    One shuffle can land far from chance when a few directions dominate the features, so there are many.
    """
    candidate, cv, learner = selection.final, target.cv, target.learner
    generator = np.random.default_rng(learner.seed)
    training = np.tile(cv.training[: len(OUTER_FOLDS)], (_SHUFFLES, 1))
    labels = np.tile(cv.labels, (len(training), 1))
    for shuffled, rows in zip(labels, training, strict=True):
        shuffled[rows] = generator.permutation(shuffled[rows])
    values = model_inputs(sets[0], candidate.feature)
    fits = learner.fit(values, labels, training, [selection.penalty(FINAL)])
    by_context = fits.margins.reshape(_SHUFFLES, len(OUTER_FOLDS), -1)
    held_out = by_context[:, cv.folds, np.arange(len(sets[0]))]
    if candidate.constant_within_problems:
        held_out = tie_within_problems(held_out, cv.problems)
    finals = [fits.model(split) for split in range(FINAL, len(training), len(OUTER_FOLDS))]
    tests = (applied(finals, candidate.feature, candidate.width, traces, target) for traces in sets[1:])
    return [Predictions(held_out, trained=False), *tests]
