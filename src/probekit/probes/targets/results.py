"""What a study of a number, or of several classes, stores in `results.json`."""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

from probekit.core.stats.intervals import Bounds, Interval
from probekit.probes.results import CrossPlace, ProbedLabel, StoredFeature, Verdict

TargetKind = Literal["number", "classes"]
METRICS = {"number": ("spearman", "r2"), "classes": ("auc", "accuracy")}  # the first decides the verdict
CHANCE = {"number": 0.0, "classes": 0.5}  # of that one


class TargetMetrics(TypedDict, total=False):
    """Those of the label's kind."""

    spearman: float | None
    spearman_ci: Bounds
    r2: float | None
    r2_ci: Bounds
    auc: float | None  # the mean over classes, each against the rest
    auc_ci: Bounds
    accuracy: float | None
    accuracy_ci: Bounds
    reason: str | None


class TargetBaseline(TargetMetrics):
    traces: NotRequired[int]  # that both it and the probe can score
    difference: float | None  # the probe's first metric minus this one's, on those
    difference_ci: Bounds


class ClassResults(TargetMetrics):
    name: str
    traces: int
    predicted: list[int]  # how many of them were given each class


class TargetEvaluation(TargetMetrics):
    name: str
    traces: int
    problems: int
    excluded: dict[str, int]
    unscored: int
    baselines: dict[str, TargetBaseline]
    verdict: Verdict
    differences: NotRequired[list[str]]  # from how the first training store was made
    classes: NotRequired[list[ClassResults]]


class TargetFeature(StoredFeature):
    sets: dict[str, TargetMetrics]


class TargetCell(CrossPlace, TargetMetrics):
    pass


class TargetStudyResults(TypedDict):
    target: TargetKind
    label: ProbedLabel | None
    classes: list[str]  # empty for a number
    selected: StoredFeature
    evaluations: list[TargetEvaluation]
    features: list[TargetFeature]
    cross: NotRequired[list[TargetCell]]


def as_metrics(intervals: Mapping[str, Interval]) -> Any:
    """The keys of `TargetMetrics`, and of any further ones."""
    values = {
        key: part for name, each in intervals.items() for key, part in ((name, each.value), (f"{name}_ci", each.ci))
    }
    return values | {"reason": next(iter(intervals.values())).reason}


def metric_of(row: Mapping[str, Any], name: str) -> Interval:
    return Interval(row[name], row[f"{name}_ci"], row["reason"])
