"""The figures that a folder of results has."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from probekit.analysis.embedding import embed
from probekit.core.results import COMPARISON, EVAL, PROBE, SOLVE, TRAIN, page_of
from probekit.probing.outputs import read_arrays
from probekit.reporting import paper_tables, wording
from probekit.reporting.confidence_figures import plot_patterns, plot_trajectories
from probekit.reporting.geometry_figures import View, plot_geometry
from probekit.reporting.layer_figures import plot_auc_by_layer, plot_differences
from probekit.reporting.live_figures import plot_accuracy_by_tokens, plot_by_tokens, plot_risk_by_coverage
from probekit.reporting.paper_figures import plot_accuracy_and_tokens, plot_loop, plot_profile
from probekit.reporting.probe_figures import plot_baselines, plot_calibration, plot_signal_table
from probekit.reporting.training import plot_training

Plots = dict[str, Callable[[], np.ndarray] | None]  # by file name; None where the results give nothing to draw


def plots_of(folder: Path, results: wording.Figures) -> Plots:
    pages: dict[str, Callable[[], Plots]] = {
        PROBE: lambda: _probe_plots(folder, results),
        COMPARISON: lambda: {"difference_by_layer": partial(plot_differences, results)},
        SOLVE: lambda: _solve_plots(results),
        "loop": lambda: (
            _solve_plots(results) | ({"accuracy_by_tokens": partial(plot_loop, results)} if results["graded"] else {})
        ),
        EVAL: lambda: _eval_plots(results),
        TRAIN: lambda: {"training": partial(plot_training, results)},
    }
    return pages[page_of(results)]()


def _solve_plots(results: wording.Figures) -> Plots:
    drawn = {"accuracy_by_tokens": plot_accuracy_by_tokens, "risk_by_coverage": plot_risk_by_coverage}
    return {name: partial(plot, results) if results.get("comparison") else None for name, plot in drawn.items()}


def _eval_plots(results: wording.Figures) -> Plots:
    sheets = paper_tables.sheets_of(results, "confidence")
    sets = [
        summary | {"name": name}
        for name, sheet in sheets.items()
        for summary in sheet.get("confidence", {}).get("sets", ())
    ]
    return {
        "profile": partial(plot_profile, results),
        "accuracy_by_tokens": partial(plot_accuracy_and_tokens, results)
        if paper_tables.sheets_of(results, "accuracy")
        else None,
        "confidence_trajectories": partial(plot_trajectories, {"sets": sets}) if sets else None,
        "confidence_patterns": partial(plot_patterns, {"sets": sets}) if sets else None,
    }


def _probe_plots(folder: Path, results: wording.Figures) -> Plots:
    arrays, confidence = read_arrays(folder), results["confidence"]
    unfinished = (results.get("live") or {}).get("partial")

    def geometry(selected: bool) -> np.ndarray:
        views = [
            View(view)
            if view["reason"]
            else View(
                view,
                arrays[f"geometry.{index}.correct"],
                embed(arrays[f"geometry.{index}.points"], results["options"]["seed"]),
            )
            for index, view in enumerate(results["geometry"])
            if view["selected"] == selected
        ]
        return plot_geometry(views, partial(wording.relabelled, results))

    return {
        "baselines": partial(plot_baselines, results),
        "signal_by_set": partial(plot_signal_table, results),
        "auc_by_layer": partial(plot_auc_by_layer, results),
        "calibration": partial(plot_calibration, results),
        "by_tokens_seen": partial(plot_by_tokens, unfinished) if unfinished and unfinished["sets"] else None,
        "geometry_selected": partial(geometry, True),
        "geometry_by_signal": partial(geometry, False),
        "confidence_trajectories": partial(plot_trajectories, confidence) if confidence["sets"] else None,
        "confidence_patterns": partial(plot_patterns, confidence) if confidence["sets"] else None,
    }
