"""The figures of token confidence along right and wrong traces."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from probekit.core.stats.intervals import Interval
from probekit.probes.analysis.confidence import PATTERNS, SEGMENTS
from probekit.probes.analysis.results import SetConfidence
from probekit.reports.page import Figures
from probekit.reports.style import OUTCOMES, error_line, legend_below, panels_in_rows, short


def confidence_figures(sets: Sequence[SetConfidence]) -> Figures:
    plots = {"confidence_trajectories": _plot_trajectories, "confidence_patterns": _plot_patterns}
    return {name: partial(plot, sets) if sets else None for name, plot in plots.items()}


def _plot_trajectories(sets: Sequence[SetConfidence]) -> np.ndarray:
    axes = panels_in_rows(len(sets), 3, 2.7, sharey=True)
    places = np.array([-0.3, 1, 2, 3])  # the whole trace stands apart from its segments
    for summary, panel in zip(sets, axes, strict=True):
        for shift, (outcome, (colour, marker)) in zip((-0.04, 0.04), OUTCOMES.items(), strict=True):
            means = [Interval.read(summary[outcome]["segments"][name]) for name in SEGMENTS]
            whole, *segments = zip(places + shift, means, strict=True)
            error_line(panel, [whole], colour, marker)
            error_line(panel, segments, colour, marker, label=outcome)
        counts = ", ".join(f"{summary[outcome]['traces']} {outcome}" for outcome in OUTCOMES)
        panel.set_xticks(places, ["whole trace", *SEGMENTS[1:]])
        panel.set(xlim=(-0.9, 3.4), title=f"{short(summary['name'])}\n{counts}")
    axes[0].set_ylabel("token confidence (higher is surer)")
    legend_below(axes)
    return axes


def _plot_patterns(sets: Sequence[SetConfidence]) -> np.ndarray:
    axes = panels_in_rows(len(sets), 3, 2.8, sharey=True)
    for summary, panel in zip(sets, axes, strict=True):
        for shift, (outcome, (colour, _)) in zip((-0.2, 0.2), OUTCOMES.items(), strict=True):
            total = summary[outcome]["traces"]
            if total:
                counts = [summary[outcome]["patterns"][name] for name in PATTERNS]
                places, shares = np.arange(len(PATTERNS)) + shift, np.array(counts) / total
                bars = panel.bar(places, shares, 0.4, color=colour, label=outcome)
                panel.bar_label(bars, counts, fontsize=7, rotation=90, padding=2)
        panel.set_xticks(range(len(PATTERNS)), PATTERNS, rotation=30, ha="right")
        panel.set_title(f"{short(summary['name'])}\n{summary['misalignment_rate']['value']:.0%} misaligned")
        panel.margins(y=0.2)
    axes[0].set_ylabel("share of right, or of wrong, traces")
    legend_below(axes)
    return axes
