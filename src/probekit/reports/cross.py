"""The train-by-test matrix of `probe --cross`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from probekit.core.results import TARGET
from probekit.core.stats.intervals import Interval
from probekit.probes.targets.results import CHANCE, METRICS, metric_of
from probekit.reports.style import heat_map, panels, short
from probekit.reports.wording import METRIC_NAMES, Parts, Rows, bracketed, feature_name, listed

_Results = Mapping[str, Any]  # of any kind of label


def _metric(results: _Results) -> tuple[str, float]:
    """The main one, and its value by chance."""
    return (METRICS[results[TARGET]][0], CHANCE[results[TARGET]]) if TARGET in results else ("auc", 0.5)


def _matrix(results: _Results) -> tuple[list[str], list[list[Interval]]]:
    cells = {(each["train"], each["test"]): metric_of(each, _metric(results)[0]) for each in results["cross"]}
    names = list(dict.fromkeys(train for train, _ in cells))
    return names, [[cells[train, test] for test in names] for train in names]


def cross_rows(results: _Results) -> Rows:
    metric, cells = _metric(results)[0], results["cross"]
    within = any(each.get("within_problem_auc") is not None for each in cells)
    header = ["Trained on", "Tested on", "Feature", METRIC_NAMES[metric], *["Within-problem AUC"] * within]
    rows: Rows = [[*header, "Shared problems"]]
    for each in cells:
        values = [bracketed(metric_of(each, name)) for name in (metric, *["within_problem_auc"] * within)]
        feature = feature_name(each["selected"]) if each["selected"] else each["reason"]
        rows.append([each["train"], each["test"], feature, *values, each["shared_problems"]])
    return rows


def cross_summary(results: _Results) -> Parts:
    if "cross" not in results:
        return []
    names, matrix = _matrix(results)
    rows = [[name, *map(bracketed, row)] for name, row in zip(names, matrix, strict=True)]
    header = [f"{METRIC_NAMES[_metric(results)[0]]}: trained on", *(f"tested on {name}" for name in names)]
    return ["", [header, *rows], *cross_inversions(results)]


def cross_inversions(results: _Results) -> list[str]:
    (metric, chance), cells = _metric(results), results.get("cross", [])
    pairs = [
        f"from {each['train']} to {each['test']} ({found.value:.2f})"
        for each in cells
        if (found := metric_of(each, metric)).sign(about=chance) < 0
    ]
    return [f"A probe from one store alone is inverted {listed(pairs)}."] if pairs else []


def plot_cross(results: _Results) -> np.ndarray:
    (names, matrix), (metric, chance) = _matrix(results), _metric(results)
    axes = panels(1, 1, 1.1 * len(names) + 1.4, 0.6 * len(names) + 0.5)
    heat_map(axes[0, 0], matrix, chance)
    axes[0, 0].set_xticks(range(len(names)), [short(name, 14) for name in names])
    axes[0, 0].set_yticks(range(len(names)), [short(name, 18) for name in names])
    axes[0, 0].set(xlabel="tested on", ylabel="trained on", title=f"{METRIC_NAMES[metric]}, with its 95% interval")
    return axes
