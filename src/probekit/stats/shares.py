"""Shares and means over items that come in groups, one for each problem. Intervals are 95%, over problems."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.stats import beta

from probekit.stats.auc import FEWEST_PROBLEMS, Estimate, resample

Figure = dict[str, Any]
Scores = Iterable[tuple[str, float | None]]  # each item's problem and value; None where it could not be scored


def exact_interval(successes: float, trials: int) -> list[float]:
    """Clopper and Pearson's. It is wider than need be for a mean of shares."""
    failures = trials - successes
    low = beta.ppf(0.025, successes, failures + 1) if successes > 0 else 0
    return [float(low), float(beta.ppf(0.975, successes + 1, failures) if failures > 0 else 1)]


def figure(label: str, unit: str, value: float | None, interval: list[float] | None, problems: int) -> Figure:
    """`unit` is share, difference or count."""
    return {"label": label, "unit": unit, "value": value, "ci": interval, "problems": problems}


def by_problem(scores: Scores) -> dict[str, float]:
    values = defaultdict(list)
    for problem, value in scores:
        if value is not None:
            values[problem].append(value)
    return {problem: float(np.mean(each)) for problem, each in values.items()}


def share(label: str, scores: Scores) -> Figure:
    """Each problem counts once, however many of its items were scored."""
    if not (values := list(by_problem(scores).values())):
        return figure(label, "share", None, None, 0)
    return figure(label, "share", float(np.mean(values)), exact_interval(sum(values), len(values)), len(values))


def mean(label: str, scores: Scores, seed: int, unit: str = "count") -> Figure:
    values = np.array(list(by_problem(scores).values()))
    draws = values @ resample(len(values), seed) / len(values) if len(values) >= FEWEST_PROBLEMS else None
    return figure(label, unit, float(values.mean()) if len(values) else None, Estimate(0, draws).interval, len(values))


def difference(label: str, scores: Scores, others: Scores, seed: int) -> Figure:
    """Paired, over the problems that both have. If none of them differs, the interval bounds how many others may."""
    first, second = by_problem(scores), by_problem(others)
    gaps = [(problem, value - second[problem]) for problem, value in first.items() if problem in second]
    found = mean(label, gaps, seed, "difference")
    if found["ci"] and not any(gap for _, gap in gaps):
        bound = exact_interval(0, len(gaps))[1]
        found["ci"] = [-bound, bound]
    return found
