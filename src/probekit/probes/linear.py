"""Fitted linear models."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from probekit.probes.heads.linear import LinearHead
from probekit.store.layout import Feature

Model = Callable[[np.ndarray], np.ndarray]  # from [trace, column] values to [trace], or to [output, trace]


@dataclass(frozen=True)
class LinearModel:
    centre: np.ndarray
    weight: np.ndarray  # [column], or [output, column]
    bias: np.ndarray  # [output]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.centre) @ self.weight.T + self.bias).T

    def scaled(self, slope: float, intercept: float = 0.0) -> Self:
        return replace(self, weight=self.weight * np.float32(slope), bias=self.bias.astype(float) * slope + intercept)

    def head(self, feature: Feature, random_projection: np.ndarray | None = None) -> LinearHead:
        return LinearHead(feature, self.centre, self.weight, self.bias, random_projection)


@dataclass(frozen=True)
class LinearFits:
    """A model's log-odds are `(x - centre) @ weight + intercept`; the first term alone is its margin."""

    centres: np.ndarray  # [split, feature]
    weights: np.ndarray  # [split, penalty, feature]
    intercepts: np.ndarray  # [split, penalty]
    margins: np.ndarray  # [split, penalty, trace], for held-out rows too

    def model(self, split: int, penalty: int = 0, spread: float = 1.0) -> LinearModel:
        """The one that gives these margins, divided by `spread`."""
        return LinearModel(
            self.centres[split], self.weights[split, penalty] / np.float32(spread), np.zeros(1, np.float32)
        )
