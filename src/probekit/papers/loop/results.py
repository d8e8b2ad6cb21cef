"""What `solve --strategy loop` stores in `results.json`."""

from typing import Literal, NotRequired, TypedDict

from probekit.core.stats.shares import Metric
from probekit.data.grading.accuracy import Accuracy
from probekit.inference.solving.results import SolveTotals, Threshold
from probekit.papers.replies import ReplyCounts

PLAIN_LOOP = "loop"  # the name of the variant with no probe and no ablation


class LoopRow(TypedDict):
    name: str
    kind: Literal["loop", "sampling", "oracle"]
    accuracy: Accuracy
    tokens: Metric
    difference: Metric  # from the first row
    from_plain_loop: NotRequired[Metric]  # if the first row has a probe


class LoopVariant(TypedDict):
    outcomes: dict[str, int]
    accepted: Accuracy
    verdicts: dict[str, int]
    replies: dict[str, ReplyCounts]  # by role. The planner's count twice: for a rating, and as `plan` for a plan


class Checker(TypedDict):
    """How well the verifier, or the probe, tells which of the loop's solutions are right."""

    name: str
    solutions: int
    precision: Metric  # the share that is right, of those that it accepts
    recall: Metric  # the share that it accepts, of those that are right
    auc: Metric


class LoopMetrics(TypedDict):
    checkers: NotRequired[list[Checker]]
    gate: NotRequired[Threshold]  # with a risk: the score from which a solution is trusted
    rows: list[LoopRow]
    variants: dict[str, LoopVariant]


class LoopResults(SolveTotals):
    loop: LoopMetrics
