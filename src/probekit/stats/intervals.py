"""A value with its 95% confidence interval."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy.stats import beta

Bounds = list[float] | None  # the lower and the upper


@dataclass(frozen=True)
class Interval:
    """What cannot be computed is None, and `reason` says why. `draws` holds the value in each bootstrap resample."""

    value: float | None = None
    ci: Bounds = None
    reason: str | None = None
    draws: np.ndarray | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_draws(cls, value: float | None, draws: np.ndarray | None, reason: str | None = None) -> Self:
        return cls(value, None if draws is None else np.nanquantile(draws, [0.025, 0.975]).tolist(), reason, draws)

    def numbers(self) -> np.ndarray:
        """The value, the lower bound and the upper, with NaN for what is undefined."""
        return np.array([self.value, *(self.ci or (None, None))], dtype=float)

    def __sub__(self, other: Self) -> "Interval":
        """Paired, as long as both come from the same resamples."""
        if self.value is None or other.value is None:
            return Interval(reason=(self if self.value is None else other).reason)
        draws = None if self.draws is None or other.draws is None else self.draws - other.draws
        return Interval.from_draws(self.value - other.value, draws, self.reason or other.reason)


def clopper_pearson(successes: float, trials: int) -> list[float]:
    """The exact bounds of a share. They are wider than need be for a mean of shares."""
    failures = trials - successes
    low = beta.ppf(0.025, successes, failures + 1) if successes > 0 else 0
    return [float(low), float(beta.ppf(0.975, successes + 1, failures) if failures > 0 else 1)]
