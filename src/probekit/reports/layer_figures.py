"""A figure by layer, for one run's AUC or for the difference between two runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from probekit.core.stats.intervals import Interval
from probekit.core.stats.results import aucs_of, differences_of
from probekit.probes.analysis.results import ComparisonResults, ProbeResults, TargetResults
from probekit.probes.results import StoredFeature
from probekit.probes.targets.results import CHANCE, METRICS, metric_of
from probekit.reports.style import GUIDE, POOLS, explain, legend_below, panels, short
from probekit.reports.verdicts import AUC_NAMES, against_best
from probekit.reports.wording import METRIC_NAMES, feature_name, signal_name

_Points = list[tuple[StoredFeature, Interval]]


@dataclass(frozen=True)
class _Row:
    label: str
    points: _Points
    baseline: float | None = None


def plot_auc_by_layer(results: ProbeResults) -> np.ndarray:
    """One row for each set and kind of AUC that is defined, and one column for each signal."""
    rows = []
    for each in results["evaluations"]:
        for kind, best in enumerate(against_best(each)):
            points: _Points = [(row, aucs_of(row["sets"][each["name"]])[kind]) for row in results["features"]]
            rows.append(_Row(f"{short(each['name'])}\n{AUC_NAMES[kind]}", points, best.baseline.value))
    return _plot_rows(rows, 0.5, "chance", results["selected"])


def plot_target_by_layer(results: TargetResults) -> np.ndarray:
    rows, metric = [], METRICS[results["target"]][0]
    for each in results["evaluations"]:
        points: _Points = [(row, metric_of(row["sets"][each["name"]], metric)) for row in results["features"]]
        best = each["baselines"].get(each["verdict"]["best_baseline"] or "")
        label = f"{short(each['name'])}\n{METRIC_NAMES[metric]}"
        rows.append(_Row(label, points, metric_of(best, metric).value if best else None))
    return _plot_rows(rows, CHANCE[results["target"]], "chance", results["selected"])


def plot_differences(results: ComparisonResults) -> np.ndarray:
    reference, rows = results["runs"][0]["name"], []
    for each, (kind, name) in product(results["comparisons"], enumerate(AUC_NAMES)):
        label = f"{short(each['run'] + ' minus ' + reference)}\n{short(each['set'])}\n{name}"
        rows.append(_Row(label, [(row, differences_of(row)[kind]) for row in each["features"]]))
    return _plot_rows(rows, neutral=0, neutral_name="no difference")


def _plot_rows(
    rows: Sequence[_Row], neutral: float, neutral_name: str, chosen: StoredFeature | None = None
) -> np.ndarray:
    rows = [row for row in rows if any(found.value is not None for _, found in row.points)]
    if not rows:
        axes = panels(1, 1, 4, 1.5)
        explain(axes[0, 0], "No signal has a defined value to show.")
        axes[0, 0].set_axis_off()
        return axes
    layered = {feature["signal"]: feature["layer"] is not None for row in rows for feature, _ in row.points}
    widths = [3.4 if has_layers else 1.5 for has_layers in layered.values()]
    axes = panels(len(rows), len(widths), float(np.mean(widths)), 2, sharey="row", sharex="col", width_ratios=widths)
    for row, line in zip(rows, axes, strict=True):
        line[0].set_ylabel(row.label)
        for (signal, has_layers), panel in zip(layered.items(), line, strict=True):
            points = [(feature, found) for feature, found in row.points if feature["signal"] == signal]
            (_draw_layers if has_layers else _draw_pools)(panel, points)
            for place, (feature, found) in enumerate(points):
                if chosen and feature_name(feature) == feature_name(chosen):
                    _mark(panel, place if feature["layer"] is None else feature["layer"], found)
            panel.axhline(neutral, label=neutral_name, **GUIDE)
            if row.baseline is not None:
                panel.axhline(row.baseline, color="black", linewidth=1, linestyle="--", label="best baseline")
        low, high = line[0].get_ylim()
        line[0].set_ylim(min(low, neutral - 0.05), max(high, neutral + 0.05))
    for (signal, has_layers), top, bottom in zip(layered.items(), axes[0], axes[-1], strict=True):
        top.set_title(signal_name(signal))
        bottom.set_xlabel("layer" if has_layers else "")
    legend_below(axes)
    return axes


def _mark(axes: Axes, place: float, found: Interval) -> None:
    ring: dict[str, Any] = {"markersize": 11, "markerfacecolor": "none", "color": "black", "clip_on": False}
    axes.plot(place, found.numbers()[0], "o", label="the chosen feature", **ring)


def _draw_layers(axes: Axes, points: _Points) -> None:
    """Several bands would hide one another, so then each point has a bar, a little aside from the other pools'."""
    pools = list(dict.fromkeys(feature["pool"] for feature, _ in points))
    for place, pool in enumerate(pools):
        own = [(feature["layer"], *found.numbers()) for feature, found in points if feature["pool"] == pool]
        (layers, values, low, high), (colour, marker) = np.array(own).T, POOLS[pool]
        if np.isnan(values).all():
            continue
        axes.plot(layers, values, color=colour, marker=marker, markersize=2.8, linewidth=1.2, label=f"{pool} pool")
        if len(pools) == 1 and len(own) > 1:
            axes.fill_between(layers, low, high, color=colour, alpha=0.15, linewidth=0)
        else:
            step = min(np.diff(layers).min() if len(own) > 1 else 0.1, (np.ptp(layers) or 1) / 12)
            aside = 0.6 * step * (place - (len(pools) - 1) / 2) / len(pools)
            axes.vlines(layers + aside, low, high, color=colour, alpha=0.45, linewidth=0.7)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _draw_pools(axes: Axes, points: _Points) -> None:
    for place, (feature, found) in enumerate(points):
        (value, low, high), (colour, marker) = found.numbers(), POOLS[feature["pool"]]
        axes.plot([place, place], [low, high], color=colour, linewidth=1.1)
        axes.plot(place, value, color=colour, marker=marker, markersize=4)
    axes.set_xticks(range(len(points)), [feature["pool"] or "" for feature, _ in points], rotation=90)
    axes.set_xlim(-0.7, len(points) - 0.3)
