"""A metric by layer, with a column for each signal."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from probekit.core.stats.intervals import Interval
from probekit.probes.results import StoredFeature
from probekit.reports.style import (
    BLUE,
    GREEN,
    GREY,
    GUIDE,
    ORANGE,
    PINK,
    RED,
    SKY,
    error_line,
    explain,
    legend_below,
    panels,
)
from probekit.reports.wording import feature_name, signal_name

_POOL_MARKS: dict[str | None, tuple[str, str]] = {
    "first": (GREEN, "^"),
    "last": (ORANGE, "s"),
    "mean": (BLUE, "o"),
    "prompt": (PINK, "D"),
    "answer": (RED, "v"),
    "think": (SKY, "P"),
}
_OTHER_MARK = (GREY, "o")
_Points = Sequence[tuple[StoredFeature, Interval]]


class LayerCurves(NamedTuple):
    """One row of the figure. It is left out if no value is defined."""

    label: str
    points: _Points
    level: float | None = None  # of a dashed line
    level_name: str = "best baseline"


def plot_layers(
    rows: Sequence[LayerCurves], neutral: float, neutral_name: str, chosen: StoredFeature | None = None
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
            if row.level is not None:
                panel.axhline(row.level, color="black", linewidth=1, linestyle="--", label=row.level_name)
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
        (layers, values, low, high), (colour, marker) = np.array(own).T, _POOL_MARKS.get(pool, _OTHER_MARK)
        if np.isnan(values).all():
            continue
        axes.plot(layers, values, color=colour, marker=marker, markersize=2.8, linewidth=1.2, label=f"{pool} pool")
        if len(pools) == 1 and len(own) > 1:
            axes.fill_between(layers, low, high, color=colour, alpha=0.15, linewidth=0)
        else:
            step = min(np.diff(layers).min() if len(own) > 1 else 0.1, (np.ptp(layers) or 1) / 12)
            aside = 0.6 * step * (place - (len(pools) - 1) / 2) / len(pools)
            axes.vlines(layers + aside, low, high, color=colour, alpha=0.45, linewidth=0.7)
    label_layers(axes, [feature["layer"] or 0 for feature, _ in points])


def label_layers(axes: Axes, layers: Sequence[int]) -> None:
    """Around a single layer, the axis would stretch until its bars lay far from their points."""
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if len(set(layers)) == 1:
        axes.set_xlim(layers[0] - 0.5, layers[0] + 0.5)


def _draw_pools(axes: Axes, points: _Points) -> None:
    for place, (feature, found) in enumerate(points):
        error_line(axes, [(place, found)], *_POOL_MARKS.get(feature["pool"], _OTHER_MARK))
    axes.set_xticks(range(len(points)), [feature["pool"] or "" for feature, _ in points], rotation=90)
    axes.set_xlim(-0.7, len(points) - 0.3)
