"""Pooled and within-problem AUC, their bootstrap over problems, and calibration."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.stats import rankdata

FEWEST_PROBLEMS = 10  # in each class, for an interval
RESAMPLES = 1000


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

    @cached_property
    def _mixed_rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of problems with both outcomes, by problem; where each problem starts; each row's problem."""
        rows = np.flatnonzero(self.mixed[self.problems])
        rows = rows[np.argsort(self.problems[rows], kind="stable")]
        _, starts, problem = np.unique(self.problems[rows], return_index=True, return_inverse=True)
        return rows, starts, problem


def _from_rank_sum(total: np.ndarray, right: Any, wrong: Any) -> np.ndarray:
    return (total - right * (right + 1) / 2) / (right * wrong)


@dataclass(frozen=True)
class Estimate:
    """A figure, with its value in each resample. What cannot be computed is None, and `reason` says why."""

    value: float | None = None
    draws: np.ndarray | None = None
    reason: str | None = None

    @property
    def interval(self) -> list[float] | None:
        return None if self.draws is None else np.nanquantile(self.draws, [0.025, 0.975]).tolist()

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Paired, as long as both come from the same resamples."""
        if self.value is None or other.value is None:
            return Estimate(reason=(self if self.value is None else other).reason)
        draws = None if self.draws is None or other.draws is None else self.draws - other.draws
        return Estimate(self.value - other.value, draws, self.reason or other.reason)


def resample(problems: int, seed: int, resamples: int = RESAMPLES) -> np.ndarray:
    """[problem, resample]: how often each problem is drawn."""
    generator = np.random.default_rng(seed)
    counts = np.zeros((problems, resamples), dtype=np.float32)
    for index in range(resamples if problems else 0):
        counts[:, index] = np.bincount(generator.integers(problems, size=problems), minlength=problems)
    return counts


class Bootstrap:
    """Resamples of whole problems, shared by every score that is measured on these traces."""

    def __init__(self, outcomes: Outcomes, counts: np.ndarray) -> None:
        self.outcomes, self._counts = outcomes, counts

    def estimate(self, scores: np.ndarray) -> tuple[Estimate, Estimate]:
        """The pooled and within-problem AUC of [trace] scores, or their mean over [repeat, trace] scores."""
        outcomes = self.outcomes
        if reason := outcomes.why_undefined:
            return Estimate(reason=reason), Estimate(reason=reason)
        scores = np.atleast_2d(scores)
        pooled, by_problem = (values.mean(0) for values in outcomes.aucs(scores))
        reason = outcomes.why_no_interval
        draws = None if reason else np.mean([self._pooled_draws(row) for row in scores], axis=0)
        return Estimate(float(pooled), draws, reason), self._within(by_problem)

    def _within(self, by_problem: np.ndarray) -> Estimate:
        if not len(by_problem):
            return Estimate(reason="no problem has both a right and a wrong trace")
        if len(by_problem) < FEWEST_PROBLEMS:
            reason = (
                f"too few problems for an interval: {len(by_problem)} with both outcomes, of {FEWEST_PROBLEMS} needed"
            )
            return Estimate(float(by_problem.mean()), reason=reason)
        counts = self._counts[self.outcomes.mixed]
        with np.errstate(invalid="ignore"):
            return Estimate(float(by_problem.mean()), by_problem @ counts / counts.sum(0))

    def _pooled_draws(self, scores: np.ndarray) -> np.ndarray:
        labels, problems = self.outcomes.labels, self.outcomes.problems
        order = np.argsort(scores[~labels])
        wrong, right = scores[~labels][order], scores[labels]
        below = np.zeros((len(wrong) + 1, self._counts.shape[1]), dtype=np.float32)
        np.cumsum(self._counts[problems[~labels][order]], axis=0, out=below[1:])
        weights = self._counts[problems[labels]]
        beaten = below[np.searchsorted(wrong, right, "left")] + below[np.searchsorted(wrong, right, "right")]
        with np.errstate(invalid="ignore"):
            return (weights * beaten).sum(0, dtype=np.float64) / (2 * weights.sum(0, dtype=np.float64) * below[-1])


def calibration(labels: np.ndarray, probabilities: np.ndarray, bins: int = 10) -> dict[str, Any]:
    """The expected calibration error over equal-width bins, the Brier score, and the bins that hold traces."""
    if not len(labels):
        return {"ece": None, "brier": None, "calibration": []}
    which = np.minimum((probabilities * bins).astype(int), bins - 1)
    table = [
        {
            "traces": int(members.sum()),
            "predicted": float(probabilities[members].mean()),
            "observed": float(labels[members].mean()),
        }
        for members in (which == index for index in np.unique(which))
    ]
    return {
        "ece": sum(row["traces"] * abs(row["predicted"] - row["observed"]) for row in table) / len(labels),
        "brier": float(np.mean((probabilities - labels) ** 2)),
        "calibration": table,
    }
