"""How far a value lies from the training data, in a form that pooling commutes with."""

import numpy as np
from sklearn.utils.extmath import randomized_svd

from probekit.probes.outliers import without_outliers

RANDOM_COLUMNS = 32
_WHITENED, _MOST_ROWS = 128, 4000  # directions, and the rows that they are found from
_NO_TRUST = 3.0  # times the limit
_FLOOR = 0.1  # of the mean variance, which is added to that of every direction


def fit_random_projection(values: np.ndarray, centre: np.ndarray, seed: int) -> np.ndarray:
    """A [feature, 32] matrix such that `|(x - centre) @ matrix| > 1` is far from these [row, feature] values.

    It is a random projection of the standardised value, which roughly keeps its length. Being linear, it can be
    taken token by token on the device, so that the monitor keeps 32 numbers for a token and not its activations.
    """
    values = without_outliers(values)
    matrix = _random_columns(len(centre), seed) / _spread(values, centre)[:, None]
    lengths = np.linalg.norm((values - centre) @ matrix, axis=1)
    limit = max(1.5 * np.quantile(lengths, 0.99), lengths.max(), np.sqrt(matrix.size))
    return (matrix / limit).astype(np.float32)


def fit_novelty(values: np.ndarray, problems: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A centre and a matrix as above, such that about nine in ten new problems like these lie within 1.

    The values are whitened first. A new kind of problem is often no further from the centre than the old ones, but
    lies in a direction in which those hardly vary. Every fourth problem is kept back, to set the scale.
    """
    kept_back = np.unique(problems, return_inverse=True)[1] % 4 == 3
    known = without_outliers(values[~kept_back][:: 1 + len(values) // _MOST_ROWS])
    centre, random = known.mean(0), _random_columns(values.shape[1], seed)
    spread = _spread(known, centre)
    standard = (known - centre) / spread
    _, sizes, directions = randomized_svd(standard, min(_WHITENED, *known.shape), n_iter=2, random_state=0)
    floor = _FLOOR * np.square(standard).mean() + 1e-12
    damping = np.sqrt(floor / (floor + sizes**2 / len(known)))
    matrix = (random + directions.T @ ((damping - 1)[:, None] * (directions @ random))) / spread[:, None]
    median, high = np.quantile(np.linalg.norm((values[kept_back] - centre) @ matrix, axis=1), [0.5, 0.9])
    return centre, (matrix / (max(1.5 * median, high) or 1)).astype(np.float32)


def trust(projected: np.ndarray) -> np.ndarray:
    """1 within the limit of `fit_novelty` or without values. It falls as the inverse square, to 0 at `_NO_TRUST`."""
    squared = np.fmax(np.square(projected, dtype=float).sum(-1), 1)
    return ((_NO_TRUST**2 / squared - 1) / (_NO_TRUST**2 - 1)).clip(min=0)


def _random_columns(width: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((width, RANDOM_COLUMNS), np.float32)


def _spread(values: np.ndarray, centre: np.ndarray) -> np.ndarray:
    spread = values.std(0)
    return spread + 0.1 * spread.mean() + 1e-4 * np.abs(centre) + 1e-12  # constant columns still round


def is_far(projected: np.ndarray) -> np.ndarray:
    return (projected * projected).sum(-1) > 1
