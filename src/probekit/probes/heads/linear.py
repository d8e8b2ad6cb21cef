"""The linear probe: one weight for each column of one feature."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from probekit.probes.distance import RANDOM_COLUMNS, is_far
from probekit.probes.heads.base import Direction, Head, Projection, Responses, Tensors
from probekit.store.layout import Feature


@dataclass(frozen=True, eq=False)
class LinearHead(Head):
    """Its outputs are `(x - centre) @ weight.T + bias`. Standardisation and calibration are folded into these."""

    feature: Feature
    centre: np.ndarray
    weight: np.ndarray  # [width] for two classes, and otherwise [output, width]
    bias: np.ndarray  # [output]
    random_projection: np.ndarray | None = None

    kind = "linear"

    @property
    def matrix(self) -> np.ndarray:
        """With a column for each row of `weight`, and then the random ones."""
        random = self.random_projection
        if random is None:
            random = np.zeros((len(self.centre), RANDOM_COLUMNS))
        return np.column_stack([self.weight.T, random])

    @cached_property
    def projections(self) -> Sequence[Projection]:
        return [Projection(self.feature, self.centre, self.matrix)]

    def outputs(self, responses: Responses) -> np.ndarray:
        margins = responses.pooled(self.projections[0]).values[:, : len(self.bias)]
        return (margins + self.bias).T

    def is_far(self, responses: Responses) -> np.ndarray:
        return is_far(responses.pooled(self.projections[0]).values[:, len(self.bias) :])

    def direction(self, output: int) -> Direction:
        return Direction(self.feature, self.centre, np.atleast_2d(self.weight)[output], float(self.bias[output]))

    def rescaled(self, slope: float, intercept: float) -> Self:
        return replace(self, weight=self.weight * np.float32(slope), bias=self.bias * slope + intercept)

    def save(self) -> tuple[dict[str, Any], Tensors]:
        tensors = {"centre": self.centre, "weight": self.weight, "bias": self.bias}
        if self.random_projection is not None:
            tensors["sketch"] = self.random_projection
        return {}, tensors

    @classmethod
    def load(cls, feature: Feature, described: Mapping[str, Any], tensors: Tensors) -> Self:
        return cls(feature, tensors["centre"], tensors["weight"], tensors["bias"], tensors.get("sketch"))
