"""Nested cross-validation over problems.

With five folds, the inner loop of one outer fold leaves out each of the other four in turn. So every model
that is ever needed leaves out two folds, one, or none: 16 training sets instead of 31.

There are six *outer folds*: 0 to 4 hold out that fold, and `FINAL`, which holds out none, gives the saved probe.
Whatever is chosen in an outer fold is chosen without the traces that it holds out.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations

import numpy as np
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from probekit.core.digests import digest
from probekit.core.stats.auc import Outcomes
from probekit.probes.linear import Model
from probekit.probes.outliers import without_outliers
from probekit.probes.results import FOLDS

C_GRID = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)  # scikit-learn's C
FINAL = FOLDS
OUTER_FOLDS = range(FOLDS + 1)
_FOLD_LUCK = 0.2  # over the root of the problems: about how far new folds move one penalty's AUC against another's
_FALL = 0.002  # in AUC, at which a large sweep tries no weaker penalty. A level stretch may yet be followed by a rise
_LEFT_OUT = [frozenset(folds) for size in (1, 0, 2) for folds in combinations(range(FOLDS), size)]
# Splits 0 to 5 are the outer folds' own. This gives the split that scores each fold in each outer fold's inner loop.
_INNER = np.array(
    [[_LEFT_OUT.index(frozenset({outer, fold} - {FINAL})) for fold in range(FOLDS)] for outer in OUTER_FOLDS]
)


def assign_folds(problems: np.ndarray, seed: int) -> np.ndarray:
    names, inverse = np.unique(problems, return_inverse=True)
    return np.array([int(digest("fold", seed, name), 16) % FOLDS for name in names], dtype=int)[inverse]


def base_rate(labels: np.ndarray) -> float:
    """The share of positives, smoothed so that it is never 0 or 1."""
    return float((labels.sum() + 0.5) / (len(labels) + 1))


_none = partial(np.empty, 0)


@dataclass(frozen=True)
class CrossFit:
    """One kind of model under nested cross-validation, with its penalty chosen in each outer fold."""

    penalties: np.ndarray  # [outer] index of the chosen penalty
    validation: np.ndarray  # [outer] the inner score that chose it. Higher is better
    held_out: np.ndarray  # [..., trace] outputs, each from the outer fold that never saw the trace
    # The next three are only for two classes.
    spreads: np.ndarray = field(default_factory=_none)  # [outer]
    inner: np.ndarray = field(default_factory=_none)  # [outer, trace] margins; meaningless for held-out traces
    plausible: np.ndarray = field(default_factory=_none)  # [outer, penalty]: whether other folds might have chosen it
    models: Mapping[int, Model] = field(default_factory=dict)  # by outer fold
    alternatives: Sequence[Model] = ()  # the plausible ones


class NestedCV:
    def __init__(self, problems: np.ndarray, folds: np.ndarray) -> None:
        self.problems, self.folds = problems, folds
        self.scored = folds  # those of all the training set's rows, if it trains on only a sample of them
        self.training = np.array([~np.isin(folds, list(left_out)) for left_out in _LEFT_OUT])  # [split, trace]

    def subset(self, rows: np.ndarray) -> "NestedCV":
        return NestedCV(self.problems[rows], self.folds[rows])

    def inner(self, outputs: np.ndarray, outer: int) -> np.ndarray:
        """[..., trace] of [split, ..., trace], each from the model that left out both its fold and the outer fold's."""
        return np.moveaxis(outputs[_INNER[outer][self.folds], ..., np.arange(len(self.folds))], 0, -1)

    def outer_folds(self, by_set: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The one that scores each trace, given any [..., trace] array of the training set and of each test set."""
        return [self.scored, *(np.full(each.shape[-1], FINAL) for each in by_set[1:])]


class BinaryCV(NestedCV):
    """With labels of two classes, by whose pooled or `within`-problem AUC it chooses."""

    def __init__(self, labels: np.ndarray, problems: np.ndarray, folds: np.ndarray, within: bool) -> None:
        super().__init__(problems, folds)
        self.labels, self.within = labels, within
        self.outcomes = [Outcomes(labels[rows], problems[rows]) for rows in self.training[: len(OUTER_FOLDS)]]

    def subset(self, rows: np.ndarray) -> "BinaryCV":
        return BinaryCV(self.labels[rows], self.problems[rows], self.folds[rows], self.within)

    def with_criterion(self, within: bool) -> "BinaryCV":
        """The same splits, with within-problem AUC as the criterion, or pooled AUC."""
        other = copy(self)
        other.within = within
        return other

    def validation_aucs(self, margins: np.ndarray, outer: int, constant_within: bool) -> np.ndarray:
        """[penalty], from [split, penalty, trace] margins. Ties go to pooled AUC."""
        pooled, by_problem = self.outcomes[outer].aucs(self.inner(margins, outer)[:, self.training[outer]])
        auc = np.nan_to_num(pooled, nan=0.5)
        if self.within:
            return (by_problem.mean(1) if by_problem.size and not constant_within else 0.5) + 1e-7 * auc
        return auc

    def is_past_peak(self, constant_within: bool, margins: np.ndarray) -> bool:
        """Whether every outer fold's AUC has fallen from its peak over these penalties."""
        return all(_fallen(self.validation_aucs(margins, outer, constant_within)).any() for outer in OUTER_FOLDS)

    def cross_fit(
        self, margins: np.ndarray, constant_within: bool = False, scale: bool = True, first_peak: bool = False
    ) -> CrossFit:
        """Choose among [split, penalty, trace] margins. A tie goes to the first penalty.

        Margins are centred on the training rows and divided by the spread of the inner ones. That makes the folds'
        models comparable: pooling raw log-odds would rank folds by their base rates, and push AUC below chance.

        With `first_peak`, an outer fold looks no further than its own peak, so no other's labels sway its choice.
        """
        traces = np.arange(len(self.folds))
        penalties, validation_auc, spreads, inner, plausible = [], [], [], [], []
        for outer, outcomes in enumerate(self.outcomes):
            rows, candidates = self.training[outer], self.inner(margins, outer)
            auc = self.validation_aucs(margins, outer, constant_within)
            if first_peak and _fallen(auc).any():
                auc[_fallen(auc).argmax() + 1 :] = -1
            best = int(auc.argmax())
            chosen = candidates[best].copy()
            chosen[rows] = without_outliers(chosen[rows, None])[:, 0]
            spread = float(chosen[rows].std()) if rows.any() and scale else 0.0
            plausible.append(auc >= auc[best] - _FOLD_LUCK / np.sqrt(max(outcomes.count, 1)))
            penalties.append(best)
            validation_auc.append(auc[best])
            spreads.append(spread or 1.0)
            inner.append(chosen / spreads[-1])
        held_out = margins[self.folds, np.array(penalties)[self.folds], traces] / np.array(spreads)[self.folds]
        return CrossFit(
            np.array(penalties),
            np.array(validation_auc),
            held_out,
            np.array(spreads),
            np.array(inner),
            np.array(plausible),
        )

    def calibrate(self, margins: np.ndarray, outer: int) -> "Calibration":
        """Platt scaling of the outer fold's [trace] inner margins, which its training labels did not shape."""
        rows = self.training[outer]
        labels, margins = self.labels[rows], margins[rows]
        if labels.any() and not labels.all():
            platt = LogisticRegression(C=10).fit(margins[:, None], labels)
            if platt.coef_[0, 0] > Calibration.slope:
                return Calibration(float(platt.intercept_[0]), float(platt.coef_[0, 0]))
        return Calibration(float(logit(base_rate(labels))))


def _fallen(aucs: np.ndarray) -> np.ndarray:
    return aucs < np.maximum.accumulate(aucs) - _FALL


@dataclass(frozen=True)
class Calibration:
    intercept: float
    slope: float = 1e-3  # never zero or less, so that probabilities rank traces as margins do

    def __call__(self, margins: np.ndarray) -> np.ndarray:
        return expit(self.slope * margins.astype(np.float64) + self.intercept)
