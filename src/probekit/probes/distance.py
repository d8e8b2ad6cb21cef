"""How far a value lies from the training data, in a form that pooling commutes with."""

import numpy as np

from probekit.probes.outliers import without_outliers

RANDOM_COLUMNS = 32


def fit_random_projection(values: np.ndarray, centre: np.ndarray, seed: int) -> np.ndarray:
    """A [feature, 32] matrix such that `|(x - centre) @ matrix| > 1` is far from these [row, feature] values.

    It is a random projection of the standardised value, which roughly keeps its length. Being linear, it can be
    taken token by token on the device, so that the monitor keeps 32 numbers for a token and not its activations.
    """
    values = without_outliers(values)
    spread = values.std(0)
    spread = spread + 0.1 * spread.mean() + 1e-4 * np.abs(centre) + 1e-12  # constant columns still round
    matrix = np.random.default_rng(seed).standard_normal((len(spread), RANDOM_COLUMNS), np.float32) / spread[:, None]
    lengths = np.linalg.norm((values - centre) @ matrix, axis=1)
    limit = max(1.5 * np.quantile(lengths, 0.99), lengths.max(), np.sqrt(matrix.size))
    return (matrix / limit).astype(np.float32)


def is_far(projected: np.ndarray) -> np.ndarray:
    return (projected * projected).sum(-1) > 1
