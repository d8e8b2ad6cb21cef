"""The forms that an `Interval` takes in `results.json`, with the functions that write and read each."""

from typing import Literal, TypedDict

from probekit.core.stats.intervals import Bounds, Interval

AucPair = tuple[Interval, Interval]  # pooled, and within problems
Unit = Literal["share", "difference", "count"]


class Mean(TypedDict):
    value: float | None
    ci: Bounds


class Metric(Mean):
    label: str
    unit: Unit
    problems: int


class _Reasons(TypedDict):
    reason: str | None
    within_problem_reason: str | None


class Aucs(_Reasons):
    auc: float | None
    auc_ci: Bounds
    within_problem_auc: float | None
    within_problem_auc_ci: Bounds


class Differences(_Reasons):
    difference: float | None
    difference_ci: Bounds
    within_problem_difference: float | None
    within_problem_difference_ci: Bounds


class CalibrationBin(TypedDict):
    traces: int
    predicted: float
    observed: float


class CalibrationMetrics(TypedDict):
    ece: float | None
    brier: float | None
    calibration: list[CalibrationBin]


def as_metric(label: str, unit: Unit, interval: Interval, problems: int) -> Metric:
    return {"label": label, "unit": unit, "value": interval.value, "ci": interval.ci, "problems": problems}


def interval_of(mean: Mean) -> Interval:
    return Interval(mean["value"], mean["ci"])


def as_aucs(pooled: Interval, within: Interval) -> Aucs:
    return {
        "auc": pooled.value,
        "auc_ci": pooled.ci,
        "reason": pooled.reason,
        "within_problem_auc": within.value,
        "within_problem_auc_ci": within.ci,
        "within_problem_reason": within.reason,
    }


def aucs_of(row: Aucs) -> AucPair:
    within = Interval(row["within_problem_auc"], row["within_problem_auc_ci"], row["within_problem_reason"])
    return Interval(row["auc"], row["auc_ci"], row["reason"]), within


def as_differences(first: AucPair, second: AucPair) -> Differences:
    """The first minus the second."""
    pooled, within = first[0] - second[0], first[1] - second[1]
    return {
        "difference": pooled.value,
        "difference_ci": pooled.ci,
        "reason": pooled.reason,
        "within_problem_difference": within.value,
        "within_problem_difference_ci": within.ci,
        "within_problem_reason": within.reason,
    }


def differences_of(row: Differences) -> AucPair:
    within = row["within_problem_difference"], row["within_problem_difference_ci"], row["within_problem_reason"]
    return Interval(row["difference"], row["difference_ci"], row["reason"]), Interval(*within)
