"""What a probe has to beat: cheaper predictors, trained on the same splits as the probe."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from probekit.core.vocabulary import CHOSEN_COLUMN
from probekit.probing.crossfit import CONTEXTS, FINAL, NestedCV
from probekit.probing.dataset import TraceSet, why_no_tokens
from probekit.probing.learners import Learner, apply_splits
from probekit.probing.results import NO_RESPONSES
from probekit.probing.stack import STATISTICS, TOPK_TOKENS, length_knots, length_pieces
from probekit.probing.sweep import C_GRID, Margins, Selection, applied, tie_within_problems
from probekit.probing.words import TEXT_C_GRID, weighting, word_counts
from probekit.store.layout import Feature

_SHUFFLES = 20
_LENGTH_PIECES, _LENGTH_PENALTIES = 24, (30.0, 3.0, 0.1)
_BEND_GAIN = 0.01  # in validation AUC, for a curve to be worth its noise

Sets = Sequence[TraceSet]  # the training set, then the test sets


def fit_baselines(sets: Sets, cv: NestedCV, selection: Selection, learner: Learner) -> dict[str, list[Margins]]:
    questions, responses = zip(*map(word_counts, sets), strict=True)
    question_only = _text(questions, cv, question_only=True)
    return {
        "length": _length(sets, cv),
        "logprob": oriented(sets, cv, list(map(_mean_logprob, sets))),
        "confidence": oriented(sets, cv, [_statistic(traces, "confidence") for traces in sets]),
        "text": _text([q + r for q, r in zip(questions, responses, strict=True)], cv, question_only=False),
        "question_only": [
            Margins(tie_within_problems(margins.values, traces.problems))
            for margins, traces in zip(question_only, sets, strict=True)
        ],
        "shuffled": _shuffled(sets, cv, selection, learner),
        "entropy": oriented(sets, cv, [_statistic(traces, "entropy") for traces in sets]),
        "min_logprob": oriented(sets, cv, [_statistic(traces, "min_logprob") for traces in sets]),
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
    for context, outcomes in enumerate(cv.outcomes):
        overall, by_problem = outcomes.aucs(train.values[cv.training[context]])
        pooled[context] = -1 if overall < 0.5 else 1
        within[context] = (-1 if by_problem.mean() < 0.5 else 1) if by_problem.size else pooled[context]
    centre = np.median(train.values)  # uses no labels, and matters only where folds disagree on the sign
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
    fit = NestedCV(cv.labels, cv.problems, cv.folds, within).cross_fit(np.stack(margins))
    return fit.validation_auc, [fit.held_out, *(each @ weights[FINAL][fit.penalties[FINAL]] for each in tests)]


def _text(counts: Sequence[sparse.csr_matrix], cv: NestedCV, question_only: bool) -> list[Margins]:
    """A question's length is one of the best signs of its difficulty, so that baseline is given it too."""
    train, *tests = counts
    margins = np.zeros((len(cv.training), len(TEXT_C_GRID), train.shape[0]))
    on_tests = [np.zeros((len(TEXT_C_GRID), test.shape[0])) for test in tests]
    for split, rows in enumerate(cv.training):
        labels = cv.labels[rows]
        if labels.all() or not labels.any() or not train[rows].nnz:
            continue
        weigh = weighting(train[rows], with_length=question_only)
        weighted = weigh(train)
        model = LogisticRegression(max_iter=1000, warm_start=True)
        weights = np.stack([model.set_params(C=c).fit(weighted[rows], labels).coef_[0].copy() for c in TEXT_C_GRID])
        raw = (weighted @ weights.T).T
        centre = raw[:, rows].mean(1, keepdims=True)
        margins[split] = raw - centre
        if split == FINAL:
            for test, found in zip(tests, on_tests, strict=True):
                if test.shape[0]:
                    found[:] = (weigh(test) @ weights.T).T - centre
    fit = cv.cross_fit(margins, constant_within=question_only)
    return [Margins(fit.held_out), *(Margins(found[fit.penalties[FINAL]]) for found in on_tests)]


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
    # The stacked probe also scores the traces whose span is empty, and there this has no say.
    return [Margins(held_out, trained=False), *(replace(each, values=np.nan_to_num(each.values)) for each in tests)]
