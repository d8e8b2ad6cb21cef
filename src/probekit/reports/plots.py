"""The figures that a folder of results has."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from probekit.core.results import COMPARISON, EVAL, PROBE, SOLVE, STEER, TARGET, TRAIN, page_of
from probekit.core.vocabulary import LOOP
from probekit.inference.solving.results import LoopResults, SolveResults
from probekit.papers.evals.results import EvalResults
from probekit.probes.analysis.geometry import embed
from probekit.probes.analysis.results import ProbeResults, SetConfidence, TargetResults
from probekit.probes.outputs import read_arrays
from probekit.reports import cross, evals, layer_figures, probe_figures, solving, steering, target_figures, training
from probekit.reports.verdicts import has_replies

EMBEDDINGS = ("geometry_selected", "geometry_by_signal")
Plots = dict[str, Callable[[], np.ndarray] | None]  # by file name; None where the results give nothing to draw


def plots_of(folder: Path, results: Mapping[str, Any]) -> Plots:
    pages: dict[str, Callable[[Any], Plots]] = {
        PROBE: partial(_probe_plots, folder),
        TARGET: partial(_target_plots, folder),
        STEER: lambda results: {"steering": partial(steering.plot_steering, results) if results["effects"] else None},
        COMPARISON: lambda results: {"difference_by_layer": partial(layer_figures.plot_differences, results)},
        SOLVE: _solve_plots,
        LOOP: _loop_plots,
        EVAL: _eval_plots,
        TRAIN: lambda results: {"training": partial(training.plot_training, results)},
    }
    return pages[page_of(results)](results)


def _solve_plots(results: SolveResults) -> Plots:
    comparison = results["comparison"]
    drawn = {"accuracy_by_tokens": solving.plot_accuracy_by_tokens, "risk_by_coverage": solving.plot_risk_by_coverage}
    return {name: partial(plot, results, comparison) if comparison else None for name, plot in drawn.items()}


def _loop_plots(results: LoopResults) -> Plots:
    plot = partial(solving.plot_loop, results) if results["graded"] else None
    return {"accuracy_by_tokens": plot, "risk_by_coverage": None}


def _confidence_plots(sets: list[SetConfidence]) -> Plots:
    drawn = {
        "confidence_trajectories": probe_figures.plot_trajectories,
        "confidence_patterns": probe_figures.plot_patterns,
    }
    return {name: partial(plot, sets) if sets else None for name, plot in drawn.items()}


def _eval_plots(results: EvalResults) -> Plots:
    confidence, accuracy = evals.runs_of(results, "confidence"), evals.runs_of(results, "accuracy")
    runs = {name: run["confidence"] for name, run in confidence.items() if "confidence" in run}
    return {
        "profile": partial(evals.plot_profile, results),
        "accuracy_by_tokens": partial(evals.plot_accuracy_and_tokens, results) if accuracy else None,
        **_confidence_plots([each | {"name": name} for name, run in runs.items() for each in run["sets"]]),
    }


def _probe_plots(folder: Path, results: ProbeResults) -> Plots:
    arrays, live = read_arrays(folder), results.get("live")
    unfinished = live["partial"]["sets"] if live and has_replies(results) else []
    geometry = partial(probe_figures.plot_geometry, results, arrays, embed)
    return {
        "baselines": partial(probe_figures.plot_baselines, results),
        "cross": partial(cross.plot_cross, results) if "cross" in results else None,
        "learning_curve": partial(probe_figures.plot_learning_curve, results) if "stack" in results else None,
        "signal_by_set": partial(probe_figures.plot_signal_table, results),
        "auc_by_layer": partial(layer_figures.plot_auc_by_layer, results),
        "calibration": partial(probe_figures.plot_calibration, results),
        "by_tokens_seen": partial(probe_figures.plot_by_tokens, unfinished) if unfinished else None,
        "geometry_selected": partial(geometry, selected=True),
        "geometry_by_signal": partial(geometry, selected=False),
        **_confidence_plots(results["confidence"]["sets"]),
    }


def _target_plots(folder: Path, results: TargetResults) -> Plots:
    return {
        "baselines": partial(target_figures.plot_baselines, results),
        "cross": partial(cross.plot_cross, results) if "cross" in results else None,
        "by_layer": partial(layer_figures.plot_target_by_layer, results),
        "predictions": None if results["classes"] else partial(target_figures.plot_predictions, results, folder),
    }
