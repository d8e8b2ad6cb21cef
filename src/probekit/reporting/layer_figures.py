"""A figure by layer, for one run's AUC or for the difference between two runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from probekit.reporting.style import GREY, POOLS, explain, legend_below, panels, short
from probekit.reporting.wording import KINDS, Figures, signal_name


@dataclass(frozen=True)
class _Row:
    label: str
    key: str  # of the value; its interval is under the same key with `_ci`
    points: list[Figures]  # each has a signal, layer and pool too
    baseline: float | None = None


def plot_auc_by_layer(results: Figures) -> np.ndarray:
    """One row for each set and kind of AUC that is defined, and one column for each signal."""
    rows = []
    for evaluation in results["evaluations"]:
        points = [feature | feature["sets"][evaluation["name"]] for feature in results["features"]]
        for prefix, kind in KINDS.items():
            best = evaluation[f"{prefix}verdict"]["best_baseline"]
            baseline = evaluation["baselines"][best][f"{prefix}auc"] if best else None
            rows.append(_Row(f"{short(evaluation['name'])}\n{kind}", f"{prefix}auc", points, baseline))
    return _plot_rows(rows, neutral=0.5, neutral_name="chance")


def plot_differences(results: Figures) -> np.ndarray:
    reference = results["runs"][0]["name"]
    rows = [
        _Row(
            f"{short(each['run'] + ' minus ' + reference)}\n{short(each['set'])}\n{kind}",
            f"{prefix}difference",
            each["features"],
        )
        for each in results["comparisons"]
        for prefix, kind in KINDS.items()
    ]
    return _plot_rows(rows, neutral=0, neutral_name="no difference")


def _plot_rows(rows: Sequence[_Row], neutral: float, neutral_name: str) -> np.ndarray:
    rows = [row for row in rows if any(point[row.key] is not None for point in row.points)]
    if not rows:
        axes = panels(1, 1, 4, 1.5)
        explain(axes[0, 0], "No signal has a defined AUC to show.")
        axes[0, 0].set_axis_off()
        return axes
    layered = {point["signal"]: point["layer"] is not None for row in rows for point in row.points}
    widths = [3.4 if has_layers else 1.5 for has_layers in layered.values()]
    axes = panels(len(rows), len(widths), float(np.mean(widths)), 2, sharey="row", sharex="col", width_ratios=widths)
    for row, line in zip(rows, axes, strict=True):
        line[0].set_ylabel(row.label)
        for (signal, has_layers), panel in zip(layered.items(), line, strict=True):
            points = [point for point in row.points if point["signal"] == signal]
            (_draw_layers if has_layers else _draw_pools)(panel, points, row.key)
            panel.axhline(neutral, color=GREY, linewidth=0.8, linestyle=":", label=neutral_name)
            if row.baseline is not None:
                panel.axhline(row.baseline, color="black", linewidth=1, linestyle="--", label="best baseline")
        low, high = line[0].get_ylim()
        line[0].set_ylim(min(low, neutral - 0.05), max(high, neutral + 0.05))
    for (signal, has_layers), top, bottom in zip(layered.items(), axes[0], axes[-1], strict=True):
        top.set_title(signal_name(signal))
        bottom.set_xlabel("layer" if has_layers else "")
    legend_below(axes)
    return axes


def _columns(points: Sequence[Figures], key: str) -> np.ndarray:
    """Values, lower ends and upper ends, with NaN for what is undefined."""
    return np.array([[point[key], *(point[f"{key}_ci"] or (None, None))] for point in points], dtype=float).T


def _draw_layers(axes: Axes, points: Sequence[Figures], key: str) -> None:
    for pool in dict.fromkeys(point["pool"] for point in points):
        own = [point for point in points if point["pool"] == pool]
        layers, (values, low, high) = [point["layer"] for point in own], _columns(own, key)
        colour, marker = POOLS[pool]
        if not np.isnan(values).all():
            axes.plot(
                layers,
                values,
                color=colour,
                marker=marker,
                markersize=2.8,
                linewidth=1.1,
                label=f"{pool} pool",
            )
            axes.fill_between(layers, low, high, color=colour, alpha=0.1, linewidth=0 if len(own) > 1 else 3)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _draw_pools(axes: Axes, points: Sequence[Figures], key: str) -> None:
    for place, (point, (value, low, high)) in enumerate(zip(points, _columns(points, key).T, strict=True)):
        colour, marker = POOLS[point["pool"]]
        axes.plot([place, place], [low, high], color=colour, linewidth=1.1)
        axes.plot(place, value, color=colour, marker=marker, markersize=4)
    axes.set_xticks(range(len(points)), [point["pool"] or "" for point in points], rotation=90)
    axes.set_xlim(-0.7, len(points) - 0.3)
