"""t-SNE and UMAP pictures of the features that a study kept points of."""

from pathlib import Path

import numpy as np

from probekit.probes.analysis.geometry import embed
from probekit.probes.analysis.results import Geometry
from probekit.probes.outputs import read_arrays
from probekit.reports.study.metrics import Record, relabelled
from probekit.reports.style import OUTCOMES, explain, legend_below, panels
from probekit.reports.wording import placement, signal_name

_METHODS = ("t-SNE", "UMAP")


def plot_geometry(results: Record, folder: Path, selected: bool) -> np.ndarray:
    """A column for each view and a row for each method; a lone view has its methods side by side."""
    arrays = read_arrays(folder)
    views = {index: view for index, view in enumerate(results["geometry"]) if view["selected"] == selected}
    axes = panels(1, 2, 3.4, 3.5).T if len(views) == 1 else panels(2, len(views), 2.7, 2.8)
    for (index, view), column in zip(views.items(), axes.T, strict=True):
        points = {} if view["reason"] else embed(arrays[f"geometry.{index}.points"], results["options"]["seed"])
        for method, panel in zip(_METHODS, column, strict=True):
            panel.set(xticks=[], yticks=[], xlabel=method)
            panel.spines[:].set(visible=True, color="#cccccc")
            if not points:
                explain(panel, relabelled(results, f"Not drawn: {view['reason']}."))
                continue
            correct = arrays[f"geometry.{index}.correct"]
            sides = {"right": correct, "wrong": ~correct}
            for outcome in sorted(OUTCOMES, key=lambda name: -sides[name].sum()):  # the rarer class goes on top
                (colour, marker), label = OUTCOMES[outcome], relabelled(results, outcome)
                x, y = points[method][sides[outcome]].T
                panel.scatter(x, y, s=16, color=colour, marker=marker, alpha=0.75, linewidths=0, label=label)
        if len(views) == 1:
            column[0].figure.suptitle(_geometry_title(view, ", "), fontsize=9.5)
        else:
            column[0].set_title(_geometry_title(view, "\n"), fontsize=8.5)
    legend_below(axes)
    return axes


def _geometry_title(view: Geometry, separator: str) -> str:
    title = separator.join([signal_name(view["signal"]), placement(view) or "no layer or pool"])
    if view["reason"]:
        return title
    return (
        f"{title}\nneighbour AUC {view['neighbour_auc']:.2f}, p = {view['p_value']:.3f}"
        f"{separator}null {view['null_mean']:.2f} ({view['null']})"
    )
