"""The bootstrap. It draws whole problems, because the samples of one problem are alike."""

import numpy as np

from probekit.stats.intervals import Interval

FEWEST_PROBLEMS = 10  # in each class, for an interval
RESAMPLES = 1000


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
