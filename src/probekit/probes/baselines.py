"""What a probe has to beat: cheaper predictors, trained on the same splits as the probe."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from probekit.core.vocabulary import CHOSEN_COLUMN
from probekit.probes.crossfit import CONTEXTS, FINAL, NestedCV
from probekit.probes.dataset import TraceSet, why_no_tokens
from probekit.probes.facts import flags, surface_facts
from probekit.probes.learners import Learner, apply_splits
from probekit.probes.results import NO_RESPONSES
from probekit.probes.stack import STATISTICS, TOPK_TOKENS, length_knots, length_pieces
from probekit.probes.sweep import C_GRID, Margins, Selection, applied, tie_within_problems
from probekit.probes.words import QUESTION, VIEWS, Outputs, Texts, fit_view, read_texts
from probekit.store.layout import Feature

_SHUFFLES = 20
_LENGTH_PIECES, _LENGTH_PENALTIES = 24, (30.0, 3.0, 0.1)
_BEND_GAIN = 0.01  # in validation AUC, for a curve to be worth its noise

Sets = Sequence[TraceSet]  # the training set, then the test sets


def fit_baselines(sets: Sets, cv: NestedCV, selection: Selection, learner: Learner) -> dict[str, list[Margins]]:
    texts = read_texts(sets)
    views = {view: fit_view(view, texts, cv.training, cv.labels[None], partial(_fit_words, cv)) for view in VIEWS}
    return {
        **{name: oriented(sets, cv, values) for name, values in flags(sets).items()},
        "length": _length(sets, cv),
        "logprob": oriented(sets, cv, list(map(_mean_logprob, sets))),
        "confidence": oriented(sets, cv, [_statistic(traces, "confidence") for traces in sets]),
        "text": _best(Outputs.joined(list(views.values())), cv),
        "question_only": [
            Margins(tie_within_problems(margins.values, traces.problems))
            for margins, traces in zip(_best(views[QUESTION], cv), sets, strict=True)
        ],
        "shuffled": _shuffled(sets, cv, selection, learner),
        "entropy": oriented(sets, cv, [_statistic(traces, "entropy") for traces in sets]),
        "min_logprob": oriented(sets, cv, [_statistic(traces, "min_logprob") for traces in sets]),
        "surface": _surface(sets, texts, cv, Learner(learner.device)),
    }


def _mean_logprob(traces: TraceSet) -> Margins:
    pooled = Feature("topk", None, "mean")
    if traces.why_missing(pooled):
        return _statistic(traces, "logprob")
    return Margins(traces.features(pooled)[:, CHOSEN_COLUMN].astype(float))


def _statistic(traces: TraceSet, name: str) -> Margins:
    if traces.why_missing(TOPK_TOKENS):
        return Margins.undefined(traces, why_no_tokens(traces))
    return Margins(traces.statistics[:, STATISTICS.index(name)])


def oriented(sets: Sets, cv: NestedCV, measures: Sequence[Margins]) -> list[Margins]:
    """One number ranks traces as it is, so all that is learnt is which way is up.

    That is learnt apart for each kind of AUC: long responses can mark hard problems, yet be the better samples.
    """
    train, *tests = measures
    if train.reason:
        return [Margins.undefined(traces, train.reason) for traces in sets]
    pooled, within = np.ones((2, len(CONTEXTS)))
    known = ~np.isnan(train.values)
    for context, outcomes in enumerate(cv.outcomes if known.all() else cv.subset(known).outcomes):
        overall, by_problem = outcomes.aucs(train.values[cv.training[context] & known])
        pooled[context] = -1 if overall < 0.5 else 1
        within[context] = (-1 if by_problem.mean() < 0.5 else 1) if by_problem.size else pooled[context]
    centre = np.nanmedian(train.values)  # uses no labels, and matters only where folds disagree on the sign
    contexts: list[Any] = [cv.folds, *[FINAL] * len(tests)]
    wavering = bool(np.ptp(pooled) or np.ptp(within))
    return [
        Margins((found.values - centre) * pooled[context], found.reason, found.values * within[context], wavering)
        for found, context in zip(measures, contexts, strict=True)
    ]


def _length(sets: Sets, cv: NestedCV) -> list[Margins]:
    """The length as it is, or a curve through it in each context where that validates better."""
    if not sets[0].has_responses:
        return [Margins.undefined(traces, NO_RESPONSES) for traces in sets]
    logs = np.log(sets[0].lengths)
    straight = oriented(sets, cv, [Margins(np.log(traces.lengths) / (logs.std() or 1)) for traces in sets])
    if len(knots := length_knots(sets[0].lengths, _LENGTH_PIECES)) < 3:
        return straight
    pieces = [length_pieces(traces.lengths, knots) for traces in sets]
    aucs = np.array([cv.outcomes[context].mean_aucs(logs[cv.training[context]]) for context in CONTEXTS])
    to_beat = np.maximum(aucs, 1 - aucs) + _BEND_GAIN  # [context, kind of AUC]
    (pooled_auc, pooled), (within_auc, within) = (_curve(pieces, cv, within) for within in (False, True))
    bends = np.column_stack([pooled_auc, within_auc]) > to_beat
    if not bends.any():
        return straight
    by_trace = [bends[cv.folds].T, *[bends[FINAL]] * len(sets[1:])]
    return [
        Margins(np.where(bent[0], curve, line.values), within=np.where(bent[1], inside, np.asarray(line.within)))
        for bent, curve, inside, line in zip(by_trace, pooled, within, straight, strict=True)
    ]


def _curve(pieces: Sequence[np.ndarray], cv: NestedCV, within: bool) -> tuple[np.ndarray, list[np.ndarray]]:
    """Ridge regression on each set's [trace, piece] lengths: each context's validation AUC, and each set's margins."""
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
    fit = cv.choosing(within).cross_fit(np.stack(margins))
    return fit.validation_auc, [fit.held_out, *(each @ weights[FINAL][fit.penalties[FINAL]] for each in tests)]


def _fit_words(
    cv: NestedCV, values: sparse.csr_matrix, split: int, penalties: Sequence[float]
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


def _surface(sets: Sets, texts: Sequence[Texts], cv: NestedCV, learner: Learner) -> list[Margins]:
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
        [np.stack([fits.apply(FINAL, penalty, each) for penalty in range(len(C_GRID))]) for each in tests],
    )
    apart = Outputs(np.tile(alone(train), (len(cv.training), 1, 1)), list(map(alone, tests)))
    return _best(Outputs.joined([apart, together]), cv, scale=False)


def _best(candidates: Outputs, cv: NestedCV, scale: bool = True) -> list[Margins]:
    """Each context's best candidate. Each kind of AUC chooses its own, whichever chooses the probe."""
    by_kind = []
    for within in (False, True):
        fit = cv.choosing(within).cross_fit(candidates.train, scale=scale)
        by_kind.append([fit.held_out, *(each[fit.penalties[FINAL]] for each in candidates.tests)])
    return [Margins(pooled, within=within) for pooled, within in zip(*by_kind, strict=True)]


def _shuffled(sets: Sets, cv: NestedCV, selection: Selection, learner: Learner) -> list[Margins]:
    """The chosen probe, trained on permuted labels and scored on the true ones, as [shuffle, trace] margins.

    One shuffle can land far from chance when a few directions dominate the features, so there are many.
    """
    candidate, fit = selection.final
    generator = np.random.default_rng(learner.seed)
    training = np.tile(cv.training[: len(CONTEXTS)], (_SHUFFLES, 1))
    labels = np.tile(cv.labels, (len(training), 1))
    for shuffled, rows in zip(labels, training, strict=True):
        shuffled[rows] = generator.permutation(shuffled[rows])
    values = sets[0].features(candidate.feature)
    fits = learner.fit(values, labels, training, [C_GRID[fit.penalties[FINAL]]])
    by_context = fits.margins.reshape(_SHUFFLES, len(CONTEXTS), -1)
    held_out = by_context[:, cv.folds, np.arange(len(sets[0]))]
    if candidate.constant_within_problems:
        held_out = tie_within_problems(held_out, cv.problems)
    finals = partial(apply_splits, fits, range(FINAL, len(training), len(CONTEXTS)))
    tests = (applied(candidate.feature, traces, values.shape[1], finals) for traces in sets[1:])
    return [Margins(held_out, trained=False), *tests]
