"""The exit probe: a linear probe of steps, with the threshold at which it closes the thinking."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

import numpy as np
from scipy.special import expit, logit

from probekit.probes.heads.base import Tensors
from probekit.probes.heads.linear import LinearHead
from probekit.store.layout import Feature

Loss = Literal["changed", "lost"]
LOSSES: dict[Loss, str] = {"changed": "changes the answer", "lost": "loses a right answer"}
_SUREST = 1e-7


@dataclass(frozen=True)
class Guarantee:
    """With probability 1 - `delta`, stopping at the threshold is a `loss` in at most a share `risk` of the traces."""

    threshold: float | None  # None if the calibration supports none
    risk: float
    delta: float
    loss: Loss
    losses: int  # among the calibration problems, at the threshold
    trials: int
    cut_off: int = 0  # of those. What stopping would do to them under a larger token limit is not known

    def __str__(self) -> str:
        return f"a risk of at most {self.risk:g} that stopping {LOSSES[self.loss]}"


@dataclass(frozen=True)
class Combination:
    """A logistic model of whether the answer has settled, from the probe's score and a forced answer's confidence."""

    score_weight: float
    confidence_weight: float
    bias: float
    least_score: float = 0.5  # of the probe, at which an answer is worth forcing

    def __call__(self, scores: np.ndarray, confidences: np.ndarray) -> np.ndarray:
        """NaN where no answer is forced."""
        margins = self.columns(scores, confidences) @ [self.score_weight, self.confidence_weight] + self.bias
        return np.where(scores >= self.least_score, expit(margins), np.nan)

    @staticmethod
    def columns(scores: np.ndarray, confidences: np.ndarray) -> np.ndarray:
        """[step, 2]: the log-odds of each."""
        return logit(np.column_stack([scores, confidences]).clip(_SUREST, 1 - _SUREST))


@dataclass(frozen=True, eq=False)
class ExitHead(LinearHead):
    """Its output, at the end of a step of the thinking, is the log-odds that the answer has settled."""

    guarantee: Guarantee = field(kw_only=True)
    combination: Combination | None = field(kw_only=True, default=None)  # if it has one, the threshold is of that

    kind, unit, meaning = "exit", "step", "the probability that the answer has settled"

    def save(self) -> tuple[dict[str, Any], Tensors]:
        combination = {"combination": asdict(self.combination)} if self.combination else {}
        return {"exit": asdict(self.guarantee), **combination}, super().save()[1]

    @classmethod
    def load(cls, feature: Feature, described: Mapping[str, Any], tensors: Tensors) -> Self:
        combination = Combination(**described["combination"]) if "combination" in described else None
        return cls.of(LinearHead.load(feature, described, tensors), Guarantee(**described["exit"]), combination)

    @classmethod
    def of(cls, head: LinearHead, guarantee: Guarantee, combination: Combination | None = None) -> Self:
        linear = head.feature, head.centre, head.weight, head.bias, head.random_projection
        return cls(*linear, guarantee=guarantee, combination=combination)
