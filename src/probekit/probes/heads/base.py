"""What a kind of probe has to give: a few projections of each token, and an output from those once they are pooled.

A projection is linear, so the mean of the tokens' projections is the projection of their mean. That lets the monitor
keep a few numbers for a token in place of its activations, and still agree with a store.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from probekit.core.errors import ProbekitError
from probekit.store.layout import Feature

Tensors = Mapping[str, np.ndarray]


class Score(NamedTuple):
    value: float | dict[str, float] | None  # a probability, a number, or each class's probability
    far: bool  # whether the model's values lay far from the training data


class Direction(NamedTuple):
    """The log-odds, or the predicted number, are `(x - centre) @ weight + bias`."""

    feature: Feature
    centre: np.ndarray
    weight: np.ndarray
    bias: float


class Pooled(NamedTuple):
    values: np.ndarray  # [trace, column]; NaN where the span is empty or a value is not finite
    empty: np.ndarray  # [trace]


def _mean(rows: np.ndarray) -> np.ndarray:
    return rows.mean(0, dtype=np.float64)


@dataclass(eq=False)
class Projection:
    """`(values - centre) @ matrix`, of the tokens in a feature's pool.

    `reduce` takes a response's [token, column] to one row. Any but the mean needs the pool `tokens`.
    """

    feature: Feature
    centre: np.ndarray
    matrix: np.ndarray  # [width, column]
    reduce: Callable[[np.ndarray], np.ndarray] = _mean
    of_whole: bool = False  # whether it means nothing for one token alone

    def __post_init__(self) -> None:
        self.centre = np.ascontiguousarray(self.centre, np.float32)
        self.matrix = np.ascontiguousarray(self.matrix, np.float32)

    @property
    def columns(self) -> int:
        return self.matrix.shape[1]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            return (values - self.centre) @ self.matrix

    def pool(self, projected: np.ndarray) -> np.ndarray:
        """From [token, column]. With no tokens, it is NaN."""
        with np.errstate(invalid="ignore"):
            return self.reduce(projected if len(projected) else np.full((1, self.columns), np.nan))


class Responses(Protocol):
    """Finished responses: those of a store, or one that was just generated."""

    lengths: np.ndarray  # [trace], in tokens

    def pooled(self, projection: Projection) -> Pooled: ...


class Head(ABC):
    """A trained model over the projections of a response."""

    kind: ClassVar[str]
    unit: ClassVar[str] = "trace"  # or `step` or `token`: what gets an output
    meaning: ClassVar[str | None] = None  # of its score, as a phrase, unless the target says that

    @property
    @abstractmethod
    def projections(self) -> Sequence[Projection]:
        """The same objects on every call. The probe is named after the feature of the first."""

    @abstractmethod
    def outputs(self, responses: Responses) -> np.ndarray:
        """[output, trace] log-odds or numbers, with NaN where there are none."""

    @abstractmethod
    def save(self) -> tuple[dict[str, Any], Tensors]:
        """Its own part of `probe.json`, and of `probe.safetensors`."""

    @classmethod
    @abstractmethod
    def load(cls, feature: Feature, described: Mapping[str, Any], tensors: Tensors) -> Self: ...

    def is_far(self, responses: Responses) -> np.ndarray:
        """[trace]: whether it lies far from the training data."""
        return np.zeros(len(responses.lengths), bool)

    def direction(self, output: int) -> Direction:
        raise ProbekitError(f"A probe of the kind {self.kind} has no single direction. Give a linear one.")

    def rescaled(self, slope: float, intercept: float) -> Self:
        """The same, with `slope * output + intercept` as its output."""
        raise ProbekitError(f"A probe of the kind {self.kind} cannot be recalibrated. Train it again.")

    def describe(self) -> dict[str, Any]:
        """What it reads, as a scored trace records it."""
        return self.projections[0].feature._asdict()
