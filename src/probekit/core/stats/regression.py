"""How well predictions match numbers, with a bootstrap over problems. Rows of `weights` are traces."""

from collections.abc import Callable

import numpy as np

from probekit.core.stats.intervals import FEWEST_PROBLEMS, Interval

_BLOCK = 50  # resamples that are held at once
_Measure = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def _centred_ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[trace, resample], where each trace occurs as often as its weight. Ties share their mean rank."""
    order = np.argsort(values, kind="stable")
    below = np.vstack([np.zeros(weights.shape[1]), weights[order].cumsum(0)])
    first, last = np.searchsorted(values[order], values, "left"), np.searchsorted(values[order], values, "right")
    return (below[first] + below[last] - below[-1]) / 2


def spearman(actual: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Predictions that are all equal get 0."""
    x, y = _centred_ranks(actual, weights), _centred_ranks(predicted, weights)
    return (weights * x * y).sum(0) / np.sqrt((weights * x * x).sum(0) * (weights * y * y).sum(0).clip(min=1e-12))


def r2(actual: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    spread = (weights * (actual[:, None] - actual @ weights / weights.sum(0)) ** 2).sum(0)
    return 1 - (actual - predicted) ** 2 @ weights / np.where(spread > 1e-20 * (actual**2 @ weights), spread, np.nan)


def bootstrapped(
    measure: _Measure, actual: np.ndarray, predicted: np.ndarray, problems: np.ndarray, counts: np.ndarray
) -> Interval:
    """`problems` gives each trace's row in the [problem, resample] `counts`."""
    if not np.ptp(actual):
        return Interval(reason="the label is the same in every trace")
    value = float(measure(actual, predicted, np.ones((len(actual), 1)))[0])
    if len(set(problems)) < FEWEST_PROBLEMS:
        return Interval(value, reason="too few problems for an interval")
    blocks = (counts[problems, start : start + _BLOCK].astype(float) for start in range(0, counts.shape[1], _BLOCK))
    with np.errstate(invalid="ignore", divide="ignore"):
        return Interval.from_draws(value, np.concatenate([measure(actual, predicted, each) for each in blocks]))
