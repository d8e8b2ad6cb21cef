"""What a probe or a baseline says of a set's traces."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class Predictions:
    """The last axis of each array is the traces. NaN stands where there is none, and `reason` explains none at all."""

    values: np.ndarray  # what ranks the traces
    reason: str | None = None
    calibrated: np.ndarray | None = None  # probabilities, or predicted numbers
    within: np.ndarray | None = None  # what ranks a problem's samples, if that is not `values`
    alternatives: np.ndarray | None = None  # on a test set, [model, trace] from models that might as well have won
    trained: bool = True  # false if the labels had next to no say in it
    flagged: np.ndarray | None = None  # whether each is past a threshold, if the target has one

    @classmethod
    def undefined(cls, traces: int, reason: str) -> Self:
        return cls(np.full(traces, np.nan), reason)

    @property
    def scores(self) -> np.ndarray:
        """What a user is shown."""
        return self.values if self.calibrated is None else self.calibrated

    def of(self, rows: np.ndarray) -> "Predictions":
        """Those of some of the traces."""
        arrays: dict[str, Any] = {
            name: each[..., rows] for name, each in vars(self).items() if isinstance(each, np.ndarray)
        }
        return replace(self, **arrays)


def tie_within_problems(values: np.ndarray, problems: np.ndarray) -> np.ndarray:
    """Give each of [..., trace] values its problem's mean, so that rounding cannot pass for a ranking."""
    return pd.DataFrame(values.T).groupby(problems).transform("mean").to_numpy().T.reshape(values.shape)
