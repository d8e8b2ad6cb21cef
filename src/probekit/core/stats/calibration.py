"""How well predicted probabilities match observed shares."""

from typing import TypedDict

import numpy as np


class CalibrationBin(TypedDict):
    traces: int
    predicted: float
    observed: float


class CalibrationMetrics(TypedDict):
    ece: float | None
    brier: float | None
    calibration: list[CalibrationBin]


def calibration(labels: np.ndarray, probabilities: np.ndarray, bins: int = 10) -> CalibrationMetrics:
    """The expected calibration error over equal-width bins, the Brier score, and the bins that hold traces."""
    if not len(labels):
        return {"ece": None, "brier": None, "calibration": []}
    which = np.minimum((probabilities * bins).astype(int), bins - 1)
    table: list[CalibrationBin] = [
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
