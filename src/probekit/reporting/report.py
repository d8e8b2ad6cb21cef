"""Saving the figures, and the page that holds them."""

import base64
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jinja2
import matplotlib as mpl
import numpy as np

from probekit.analysis.embedding import embed
from probekit.console import progress
from probekit.files import read_json, write_bytes
from probekit.probing.results import COMPARISON, EVAL, SOLVE, TRAIN, VIEWER, read_arrays, read_results
from probekit.reporting import paper_tables, wording
from probekit.reporting.confidence_figures import plot_patterns, plot_trajectories
from probekit.reporting.geometry_figures import View, plot_geometry
from probekit.reporting.layer_figures import plot_auc_by_layer, plot_differences
from probekit.reporting.live_figures import plot_accuracy_by_tokens, plot_by_tokens, plot_risk_by_coverage
from probekit.reporting.paper_figures import plot_accuracy_and_tokens, plot_loop, plot_profile
from probekit.reporting.probe_figures import (
    plot_baselines,
    plot_calibration,
    plot_signal_table,
    table_columns,
)
from probekit.reporting.style import RC
from probekit.reporting.training import plot_training, stage_rows
from probekit.reporting.viewer import coloured_tokens

_Plots = dict[str, Callable[[], np.ndarray] | None]  # by file name; None where the results give nothing to draw


def write_report(folder: Path) -> Path:
    results = read_results(folder)
    shown: dict[str, object] = {"table_columns": table_columns, "tables": paper_tables}
    page_name = results["kind"]
    if results["kind"] == COMPARISON:
        plots: _Plots = {"difference_by_layer": partial(plot_differences, results)}
    elif results["kind"] == EVAL:
        plots = _eval_plots(results)
    elif results["kind"] == TRAIN:
        plots, shown = {"training": partial(plot_training, results)}, {"stage_rows": stage_rows}
    elif "loop" in results:
        plots = {"accuracy_by_tokens": partial(plot_loop, results) if results["graded"] else None}
        plots["risk_by_coverage"], page_name = None, "loop"
    elif results["kind"] == SOLVE:
        drawn = {"accuracy_by_tokens": plot_accuracy_by_tokens, "risk_by_coverage": plot_risk_by_coverage}
        plots = {name: partial(plot, results) if results["comparison"] else None for name, plot in drawn.items()}
        shown = {"views": read_json(folder / VIEWER)["traces"], "coloured_tokens": coloured_tokens}
    else:
        plots = _probe_plots(folder, results)
    images = {}
    with mpl.rc_context(RC), progress("report", len(plots), "figure") as bar:
        for name, plot in plots.items():
            paths = {kind: folder / "figures" / f"{name}.{kind}" for kind in ("png", "pdf")}
            if plot is None:
                for path in paths.values():
                    path.unlink(missing_ok=True)  # it would be from earlier results
            else:
                figure = plot().flat[0].figure
                for kind, path in paths.items():
                    figure.savefig(content := io.BytesIO(), format=kind, dpi=140)
                    write_bytes(path, content.getvalue())
                images[name] = base64.b64encode(paths["png"].read_bytes()).decode()
            bar.update()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("probekit.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.get_template(f"{page_name}.html")
    page = template.render(results=results, images=images, words=wording, **shown)
    write_bytes(folder / "report.html", page.encode())
    return folder / "report.html"


def _eval_plots(results: wording.Figures) -> _Plots:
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


def _probe_plots(folder: Path, results: wording.Figures) -> _Plots:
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
        return plot_geometry(views)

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
