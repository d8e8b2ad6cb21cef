"""Keeping one wild value from deciding a whole fit. Real models have activations in the tens of thousands."""

import numpy as np

_REACH = 20  # times the range of the other values; about 90 standard deviations of a normal one


def without_outliers(values: np.ndarray) -> np.ndarray:
    """[row, column] values, with massive ones set to the edge of their column's others. The same array if it has none.

    Only the highest and lowest 1% of a column can count as massive, so a sparse or heavy-tailed one is left alone.
    """
    rows = len(values)
    if rows < 20:
        return values
    most, mean = -(-rows // 100), values.mean(0)
    furthest = np.maximum(values.max(0) - mean, mean - values.min(0))
    columns = np.flatnonzero(furthest > 0.6 * np.sqrt(rows / (2 * most)) * values.std(0))  # only these need sorting
    suspect = values[:, columns]
    low, high = np.sort(suspect, axis=0)[[most, -1 - most]]
    inside = suspect.clip(low, high)
    massive = (np.abs(suspect - inside) > _REACH * (high - low)) & (high > low)
    if not massive.any():
        return values
    values = values.copy()
    values[:, columns] = np.where(massive, inside, suspect)
    return values
