"""t-SNE and UMAP figures, each with the separability that was measured in the original space."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from probekit.reporting.style import OUTCOMES, explain, legend_below, panels
from probekit.reporting.wording import Figures, placement, signal_name

_METHODS = ("t-SNE", "UMAP")


@dataclass(frozen=True)
class View:
    figures: Figures
    correct: np.ndarray | None = None
    coordinates: dict[str, np.ndarray] | None = None


def plot_geometry(views: Sequence[View], named: Callable[[str], str]) -> np.ndarray:
    """A column for each view and a row for each method; a lone view has its methods side by side."""
    axes = panels(1, 2, 3.4, 3.5).T if len(views) == 1 else panels(2, len(views), 2.7, 2.8)
    for view, column in zip(views, axes.T, strict=True):
        for method, panel in zip(_METHODS, column, strict=True):
            panel.set(xticks=[], yticks=[], xlabel=method)
            panel.spines[:].set(visible=True, color="#cccccc")
            if view.coordinates is None or view.correct is None:
                explain(panel, named(f"Not drawn: {view.figures['reason']}."))
                continue
            sides = {"right": view.correct, "wrong": ~view.correct}
            for outcome in sorted(sides, key=lambda name: -sides[name].sum()):  # the rarer class goes on top
                colour, marker = OUTCOMES[outcome]
                points = view.coordinates[method][sides[outcome]]
                panel.scatter(
                    *points.T, s=16, color=colour, marker=marker, alpha=0.75, linewidths=0, label=named(outcome)
                )
        if len(views) == 1:
            column[0].figure.suptitle(_title(view.figures, ", "), fontsize=9.5)
        else:
            column[0].set_title(_title(view.figures, "\n"), fontsize=8.5)
    legend_below(axes)
    return axes


def _title(view: Figures, separator: str) -> str:
    title = separator.join([signal_name(view["signal"]), placement(view) or "no layer or pool"])
    if view["reason"]:
        return title
    return (
        f"{title}\nneighbour AUC {view['neighbour_auc']:.2f}, p = {view['p_value']:.3f}"
        f"{separator}null {view['null_mean']:.2f} ({view['null']})"
    )
