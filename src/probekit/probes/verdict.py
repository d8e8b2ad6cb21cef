"""Whether a probe beats its baselines, from the figures as `results.json` has them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.stats import norm

from probekit.core.stats.intervals import Interval
from probekit.probes.results import MOSTLY_SINGLE, SINGLE_SAMPLES, Verdict
from probekit.probes.targets.base import Target

_ROUNDING = 1e-9


def verdicts_of(assessment: Mapping[str, Any], target: type[Target], problems: int) -> dict[str, Verdict]:
    """By their keys, one for each deciding metric. It is no win if a baseline does as well by a metric that is not."""
    baselines, verdicts = assessment["baselines"], {}
    for metric in target.deciding_metrics():
        gaps = {name: Interval.read(row, f"{metric.prefix}difference") for name, row in baselines.items()}
        verdict = verdict_of(Interval.read(assessment, metric.name), gaps, problems)
        for other in (each.name for each in target.metrics if each.chance is None):
            rivals = ", ".join(
                name for name, row in baselines.items() if _value(row, other) >= _value(assessment, other)
            )
            if verdict["outcome"] == "better" and rivals:
                reason = f"it leads by {metric.name}, but by {other} it is no better than {rivals}"
                verdict |= {"outcome": "can't tell", "reason": reason, "more_problems": None}
        verdicts[f"{metric.prefix}verdict"] = verdict
    return verdicts


def _value(record: Mapping[str, Any], metric: str) -> float:
    """NaN if it is undefined."""
    return float(Interval.read(record, metric).numbers()[0])


def verdict_of(probe: Interval, gaps: Mapping[str, Interval], problems: int) -> Verdict:
    """The probe is better only if it clears every baseline, so that picking the best one costs no rigour."""
    values = {name: gap.value for name, gap in gaps.items() if gap.value is not None}
    if probe.value is None or not values:
        return {"outcome": "undefined", "best_baseline": None, "unmeasured": [], "reason": probe.reason}
    best = min(values, key=values.__getitem__)
    no_rival = (SINGLE_SAMPLES, MOSTLY_SINGLE)
    unmeasured = [name for name, gap in gaps.items() if name not in values and gap.reason not in no_rival]
    verdict: Verdict = {"outcome": "can't tell", "best_baseline": best, "unmeasured": unmeasured, "reason": None}
    intervals = {name: gap.ci for name, gap in gaps.items() if name in values and gap.ci}
    if not intervals:
        return verdict | {"reason": probe.reason, "more_problems": None}
    if gaps[best].sign() < 0 or any(gaps[name].sign(among=len(intervals)) < 0 for name in intervals):
        return verdict | {"outcome": "worse"}
    if abs(values[best]) <= _ROUNDING:
        return verdict | {"reason": f"the {best} baseline does just as well", "more_problems": None, "tied": True}
    unclear = [name for name, (low, _) in intervals.items() if low <= 0 or values[name] <= 0]
    few = [name for name in values if name not in intervals]
    if few and not unclear:
        return verdict | {"reason": f"the {few[0]} baseline covers too few problems to tell", "more_problems": None}
    if not unclear:
        return verdict | {"outcome": "better"}
    other = "" if best in unclear else f" from the {unclear[0]} baseline"
    # One clear loss would tell. A win has to be clear against each.
    losses = [name for name in unclear if values[name] < 0]
    growth = (min if losses else max)(_growth(values[name], intervals[name]) for name in losses or unclear)
    more = int(float(f"{max(problems * (growth - 1), 1):.2g}")) if np.isfinite(growth) else None
    return verdict | {"reason": f"the interval of the difference{other} includes zero", "more_problems": more}


def _growth(gap: float, bounds: list[float]) -> float:
    """How many times as many problems would show a true difference of this size, four times in five."""
    error = (bounds[1] - bounds[0]) / 2 / norm.ppf(0.975)
    return ((norm.ppf(0.975) + norm.ppf(0.8)) * error / gap) ** 2 if abs(gap) > _ROUNDING else np.inf
