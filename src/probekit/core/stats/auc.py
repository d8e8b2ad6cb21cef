"""Pooled and within-problem AUC, and their bootstrap over problems."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.stats import rankdata

from probekit.core.stats.intervals import FEWEST_PROBLEMS, RESAMPLES, Interval, bootstrap_mean, resample

# Under cross-validation, each pair of problems counts twice: either one trains the model that scores the other. A
# bootstrap of the scores sees one of the two. So near chance, where verdicts are decided, the variance is double its.
CROSS_VALIDATED = 2**0.5
ROWS_AT_ONCE = 20_000  # with all their resamples. More rows take a few resamples at a time
AucPair = tuple[Interval, Interval]  # pooled, and within problems


class Outcomes:
    """The labels of some traces, and the problem of each. Scores may have any leading axes."""

    def __init__(self, labels: np.ndarray, problems: np.ndarray) -> None:
        self.labels = labels.astype(bool)
        names, self.problems = np.unique(problems, return_inverse=True)
        self.count = len(names)
        self.right = np.bincount(self.problems[self.labels], minlength=self.count)  # by problem
        self.wrong = np.bincount(self.problems[~self.labels], minlength=self.count)
        self.mixed = (self.right > 0) & (self.wrong > 0)

    @property
    def why_undefined(self) -> str | None:
        if not len(self.labels):
            return "no finished, labelled traces"
        if self.labels.all() or not self.labels.any():
            return f"one class only: all {len(self.labels)} traces are {'right' if self.labels[0] else 'wrong'}"
        return None

    @property
    def why_no_interval(self) -> str | None:
        right, wrong = np.count_nonzero(self.right), np.count_nonzero(self.wrong)
        if min(right, wrong) >= FEWEST_PROBLEMS:
            return None
        return (
            f"too few problems for an interval: {right} with a right answer and {wrong} with a wrong one, "
            f"where each needs {FEWEST_PROBLEMS}"
        )

    def aucs(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The pooled AUC, NaN with one class, and the [..., mixed problem] AUC within each. Ties count half."""
        if self.why_undefined:
            return np.full(scores.shape[:-1], np.nan), np.empty((*scores.shape[:-1], 0))
        ranks = rankdata(scores, axis=-1).astype(np.float64)
        pooled = _from_rank_sum(ranks[..., self.labels].sum(-1), self.right.sum(), self.wrong.sum())
        if not self.mixed.any():
            return pooled, np.empty((*scores.shape[:-1], 0))
        rows, starts, problem = self._mixed_rows
        local = rankdata(ranks[..., rows] + problem * (len(self.labels) + 1.0), axis=-1) - starts[problem]
        sums = np.add.reduceat(local * self.labels[rows], starts, axis=-1)
        return pooled, _from_rank_sum(sums, self.right[self.mixed], self.wrong[self.mixed])

    def mean_aucs(self, scores: np.ndarray) -> np.ndarray:
        """[2, ...]: the pooled and the within-problem AUC, each NaN where it is undefined."""
        pooled, by_problem = self.aucs(scores)
        return np.stack([pooled, by_problem.mean(-1) if by_problem.shape[-1] else np.full_like(pooled, np.nan)])

    @cached_property
    def _mixed_rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of problems with both outcomes, by problem; where each problem starts; each row's problem."""
        rows = np.flatnonzero(self.mixed[self.problems])
        rows = rows[np.argsort(self.problems[rows], kind="stable")]
        _, starts, problem = np.unique(self.problems[rows], return_index=True, return_inverse=True)
        return rows, starts, problem


def _from_rank_sum(total: np.ndarray, right: Any, wrong: Any) -> np.ndarray:
    return (total - right * (right + 1) / 2) / (right * wrong)


class Bootstrap:
    """Resamples of whole problems, shared by every score that is measured on these traces."""

    def __init__(self, outcomes: Outcomes, counts: np.ndarray) -> None:
        self.outcomes, self._counts = outcomes, counts

    def subset(self, rows: np.ndarray) -> "Bootstrap":
        """The same resamples, for the traces in this mask."""
        if rows.all():
            return self
        problems = self.outcomes.problems[rows]
        return Bootstrap(Outcomes(self.outcomes.labels[rows], problems), self._counts[np.unique(problems)])

    def aucs(self, scores: np.ndarray, widening: float = 1.0) -> AucPair:
        """The AUCs of [trace] scores, or their mean over [repeat, trace] scores."""
        outcomes = self.outcomes
        if outcomes.why_undefined:
            undefined = Interval(reason=outcomes.why_undefined)
            return undefined, undefined
        scores = np.atleast_2d(scores)
        pooled, by_problem = (values.mean(0) for values in outcomes.aucs(scores))
        reason = outcomes.why_no_interval
        draws = None if reason else np.mean([self._pooled_draws(row) for row in scores], axis=0)
        overall = Interval.from_draws(float(pooled), draws, reason)
        return overall.widened(widening), self._within(by_problem).widened(widening)

    def _within(self, by_problem: np.ndarray) -> Interval:
        if not len(by_problem):
            return Interval(reason="no problem has both a right and a wrong trace")
        mean = bootstrap_mean(by_problem, self._counts[self.outcomes.mixed])
        shortfall = f"{mean.reason}: {len(by_problem)} with both outcomes, of {FEWEST_PROBLEMS} needed"
        return mean if mean.ci else replace(mean, reason=shortfall)

    def _pooled_draws(self, scores: np.ndarray) -> np.ndarray:
        labels, problems = self.outcomes.labels, self.outcomes.problems
        order = np.argsort(scores[~labels])
        wrong, right = scores[~labels][order], scores[labels]
        lower, upper = (np.searchsorted(wrong, right, side) for side in ("left", "right"))

        def draws(counts: np.ndarray) -> np.ndarray:
            below = np.zeros((len(wrong) + 1, counts.shape[1]), dtype=np.float32)
            np.cumsum(counts[problems[~labels][order]], axis=0, out=below[1:])
            weights, beaten = counts[problems[labels]], below[lower] + below[upper]
            with np.errstate(invalid="ignore"):
                return (weights * beaten).sum(0, dtype=np.float64) / (2 * weights.sum(0, dtype=np.float64) * below[-1])

        return np.concatenate([*map(draws, np.array_split(self._counts, 1 + len(scores) // ROWS_AT_ONCE, axis=1))])


def mean_auc(
    labels: np.ndarray, scores: np.ndarray, problems: np.ndarray, seed: int, resamples: int = RESAMPLES
) -> Interval:
    """The mean of the classes' pooled AUCs, from [class, item] labels and scores."""
    counts = resample(len(set(problems)), seed, resamples)
    aucs = [Bootstrap(Outcomes(own, problems), counts).aucs(each)[0] for own, each in zip(labels, scores, strict=True)]
    values, draws = (
        [each.value for each in aucs if each.value is not None],
        [each.draws for each in aucs if each.draws is not None],
    )
    reason = next(filter(None, (each.reason for each in aucs)), None)
    if len(values) < len(aucs):
        return Interval(reason=reason)
    return Interval.from_draws(
        float(np.mean(values)), np.mean(draws, axis=0) if len(draws) == len(aucs) else None, reason
    )
