"""The exit probe: a linear probe of steps, with the threshold at which it closes the thinking."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from probekit.probes.heads.base import Tensors
from probekit.probes.heads.linear import LinearHead
from probekit.store.layout import Feature

Loss = Literal["changed", "lost"]
LOSSES: dict[Loss, str] = {"changed": "changes the answer", "lost": "loses a right answer"}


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


@dataclass(frozen=True, eq=False)
class ExitHead(LinearHead):
    """Its output, at the end of a step of the thinking, is the log-odds that the answer has settled."""

    guarantee: Guarantee = field(kw_only=True)

    kind, unit, meaning = "exit", "step", "the probability that the answer has settled"

    def save(self) -> tuple[dict[str, Any], Tensors]:
        return {"exit": asdict(self.guarantee)}, super().save()[1]

    @classmethod
    def load(cls, feature: Feature, described: Mapping[str, Any], tensors: Tensors) -> Self:
        return cls.of(LinearHead.load(feature, described, tensors), Guarantee(**described["exit"]))

    @classmethod
    def of(cls, head: LinearHead, guarantee: Guarantee) -> Self:
        return cls(head.feature, head.centre, head.weight, head.bias, head.random_projection, guarantee=guarantee)
