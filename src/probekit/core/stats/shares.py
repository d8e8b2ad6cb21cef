"""Shares and means over items that come in groups, one for each problem. Intervals are 95%, over problems."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from probekit.core.stats.intervals import FEWEST_PROBLEMS, Interval, Mean, bootstrap_mean, clopper_pearson, resample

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
    """Of two shares, paired over the problems that both have."""
    first, second = by_problem(scores), by_problem(others)
    gaps = [(problem, value - second[problem]) for problem, value in first.items() if problem in second]
    return mean_gap(label, gaps, seed)


def mean_gap(label: str, gaps: Sequence[tuple[str, float]], seed: int) -> Metric:
    """From each problem's difference of two shares."""
    found, values = mean(label, gaps, seed, "difference"), np.array([gap for _, gap in gaps])
    if found["ci"] and np.count_nonzero(values) < FEWEST_PROBLEMS:  # a bootstrap draws no loss where it saw none
        ends = [*found["ci"], *_gains_minus_losses(values)]
        found["ci"] = [min(ends), max(ends)]
    return found


def _gains_minus_losses(gaps: np.ndarray) -> list[float]:
    """The exact bounds of the share gained and of the share lost, combined as by Newcombe (1998)."""
    gains, losses = (
        np.array(clopper_pearson(total, len(gaps))) - total / len(gaps)
        for total in (gaps[gaps > 0].sum(), -gaps[gaps < 0].sum())
    )
    below, above = np.hypot(gains, losses[::-1])
    return [float(gaps.mean() - below), float(gaps.mean() + above)]


def pooled_share(label: str, scores: Iterable[tuple[str, bool]], seed: int) -> Metric:
    """Each item counts once. A mean by problem would be biased where the values decide how many items there are."""
    items = list(scores)
    names, problems = np.unique([problem for problem, _ in items], return_inverse=True)
    values = np.array([value for _, value in items], dtype=float)
    found = bootstrap_mean(values, resample(len(names), seed), problems)
    if found.value is not None and (found.ci is None or found.value in (0, 1)):  # where a bootstrap cannot serve
        found = Interval(found.value, clopper_pearson(found.value * len(names), len(names)))
    return as_metric(label, "share", found, len(names))
