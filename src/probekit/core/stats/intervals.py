"""A value with its 95% interval. The bootstrap draws whole problems, because the samples of one problem are alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypedDict

import numpy as np
from scipy.stats import beta, norm

FEWEST_PROBLEMS = 10  # in each class, for an interval
RESAMPLES, SWEEP_RESAMPLES = 1000, 200  # the second is for each feature of a sweep
Bounds = list[float] | None  # the lower and the upper


class Mean(TypedDict):
    """A stored record of just one metric."""

    value: float | None
    ci: Bounds


@dataclass(frozen=True)
class Interval:
    """What cannot be computed is None, and `reason` says why. `draws` holds the value in each bootstrap resample."""

    value: float | None = None
    ci: Bounds = None
    reason: str | None = None
    draws: np.ndarray | None = field(default=None, compare=False, repr=False)
    widening: float = field(default=1.0, compare=False, repr=False)  # of `ci`, beyond what `draws` give

    @classmethod
    def from_draws(cls, value: float | None, draws: np.ndarray | None, reason: str | None = None) -> Self:
        return cls(value, None if draws is None else np.nanquantile(draws, [0.025, 0.975]).tolist(), reason, draws)

    @classmethod
    def read(cls, record: Mapping[str, Any], name: str = "value") -> Self:
        """The inverse of `stored`. A metric that the record lacks is undefined."""
        bounds, reason = _keys(name)
        return cls(record.get(name), record.get(bounds), record.get(reason))

    def widened(self, factor: float, lowest: float = 0.0, highest: float = 1.0) -> Self:
        """For an AUC, or with a `lowest` of -1 for a difference of two."""
        if factor == 1 or self.value is None or self.ci is None:
            return self
        bounds = (self.value + factor * (np.array(self.ci) - self.value)).clip(lowest, highest)
        return replace(self, ci=bounds.tolist(), widening=factor)

    def sign(self, among: int = 1, about: float = 0.0) -> int:
        """1 or -1 if it lies wholly above or below `about`, after a Bonferroni correction for `among` looks; else 0."""
        value, low, high = self.numbers()
        stretch = norm.isf(0.025 / among) / norm.isf(0.025) - 1
        return int(low + stretch * (low - value) > about) - int(high + stretch * (high - value) < about)

    def numbers(self) -> np.ndarray:
        """The value, the lower bound and the upper, with NaN for what is undefined."""
        return np.array([self.value, *(self.ci or (None, None))], dtype=float)

    def __sub__(self, other: Self) -> "Interval":
        """Paired, as long as both come from the same resamples."""
        if self.value is None or other.value is None:
            return Interval(reason=(self if self.value is None else other).reason)
        draws = None if self.draws is None or other.draws is None else self.draws - other.draws
        difference = Interval.from_draws(self.value - other.value, draws, self.reason or other.reason)
        return difference.widened(max(self.widening, other.widening), lowest=-1)


def _keys(name: str) -> tuple[str, str]:
    """Those of a stored metric's bounds, and of its reason."""
    bounds = "ci" if name == "value" else f"{name}_ci"
    return bounds, "within_problem_reason" if name.startswith("within_problem_") else "reason"


def stored(**metrics: Interval) -> Any:
    """Metrics as `results.json` has them: `NAME` and `NAME_ci`, or `value` and `ci` in a record of just one.

    They share the `reason` of the first, but for those within problems, which have `within_problem_reason`.
    """
    record: dict[str, object] = {}
    for name, interval in metrics.items():
        bounds, reason = _keys(name)
        record |= {name: interval.value, bounds: interval.ci}
        record.setdefault(reason, interval.reason)
    return record


def intervals_in(record: Mapping[str, Any]) -> dict[str, Interval]:
    """Each metric that is stored in the record, or in a record of its own directly under it."""
    found = {}
    for name, item in record.items():
        if f"{name}_ci" in record:
            found[name] = Interval.read(record, name)
        elif isinstance(item, Mapping) and "ci" in item:
            found[name] = Interval.read(item)
    return found


def clopper_pearson(successes: float, trials: int) -> list[float]:
    """The exact bounds of a share. They are wider than need be for a mean of shares."""
    failures = trials - successes
    low = beta.ppf(0.025, successes, failures + 1) if successes > 0 else 0
    return [float(low), float(beta.ppf(0.975, successes + 1, failures) if failures > 0 else 1)]


def resample(problems: int, seed: int, resamples: int = RESAMPLES) -> np.ndarray:
    """[problem, resample]: how often each problem is drawn."""
    generator = np.random.default_rng(seed)
    counts = np.zeros((problems, resamples), dtype=np.float32)
    for index in range(resamples if problems else 0):
        counts[:, index] = np.bincount(generator.integers(problems, size=problems), minlength=problems)
    return counts


def bootstrap_mean(values: np.ndarray, counts: np.ndarray, problems: np.ndarray | None = None) -> Interval:
    """`problems` gives each value's row in `counts`. Without it, there is one value for each problem."""
    if not len(values):
        return Interval(reason="no values")
    sums = values if problems is None else np.bincount(problems, values, len(counts))
    sizes = np.ones(len(values)) if problems is None else np.bincount(problems, minlength=len(counts))
    if np.count_nonzero(sizes) < FEWEST_PROBLEMS:
        return Interval(float(values.mean()), reason="too few problems for an interval")
    with np.errstate(invalid="ignore"):
        return Interval.from_draws(float(values.mean()), sums @ counts / (sizes @ counts))
