"""Shares and means over items that come in groups, one for each problem. Intervals are 95%, over problems."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

import numpy as np

from probekit.core.stats.intervals import Interval, Mean, bootstrap_mean, clopper_pearson, resample

Scores = Iterable[tuple[str, float | None]]  # each item's problem and value; None where it could not be scored
Unit = Literal["share", "difference", "count"]


class Metric(Mean):
    label: str
    unit: Unit
    problems: int


def as_metric(label: str, unit: Unit, interval: Interval, problems: int) -> Metric:
    return {"label": label, "unit": unit, "value": interval.value, "ci": interval.ci, "problems": problems}


def by_problem(scores: Scores) -> dict[str, float]:
    values = defaultdict(list)
    for problem, value in scores:
        if value is not None:
            values[problem].append(value)
    return {problem: float(np.mean(each)) for problem, each in values.items()}


def share(label: str, scores: Scores) -> Metric:
    """Each problem counts once, however many of its items were scored."""
    values = list(by_problem(scores).values())
    found = Interval(float(np.mean(values)), clopper_pearson(sum(values), len(values))) if values else Interval()
    return as_metric(label, "share", found, len(values))


def mean(label: str, scores: Scores, seed: int, unit: Unit = "count") -> Metric:
    values = np.array(list(by_problem(scores).values()))
    return as_metric(label, unit, bootstrap_mean(values, resample(len(values), seed)), len(values))


def difference(label: str, scores: Scores, others: Scores, seed: int) -> Metric:
    """Paired, over the problems that both have. If none of them differs, the interval bounds how many others may."""
    first, second = by_problem(scores), by_problem(others)
    gaps = [(problem, value - second[problem]) for problem, value in first.items() if problem in second]
    found = mean(label, gaps, seed, "difference")
    if found["ci"] and not any(gap for _, gap in gaps):
        bound = clopper_pearson(0, len(gaps))[1]
        found["ci"] = [-bound, bound]
    return found


def pooled_share(label: str, scores: Iterable[tuple[str, bool]], seed: int) -> Metric:
    """Each item counts once. A mean by problem would be biased where the values decide how many items there are."""
    items = list(scores)
    names, problems = np.unique([problem for problem, _ in items], return_inverse=True)
    values = np.array([value for _, value in items], dtype=float)
    found = bootstrap_mean(values, resample(len(names), seed), problems)
    if found.value is not None and (found.ci is None or found.value in (0, 1)):  # where a bootstrap cannot serve
        found = Interval(found.value, clopper_pearson(found.value * len(names), len(names)))
    return as_metric(label, "share", found, len(names))
