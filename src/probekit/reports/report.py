"""Drawing a folder's figures: for the page that holds them, or as matplotlib axes."""

import io
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np

from probekit.core.console import progress, say
from probekit.core.errors import ProbekitError
from probekit.core.files import write_bytes
from probekit.core.spelling import spelled
from probekit.reports.page import Figures
from probekit.reports.registry import page_of
from probekit.reports.rendering import write_page
from probekit.reports.style import settings
from probekit.store.results import is_newer_than_results, read_results

_METADATA: dict[str, Any] = {"png": None, "pdf": {"CreationDate": None}}  # so that a page is the same each time
_READABLE_DPI, _MOST_PIXELS = 75, 16_000


def write_report(folder: Path, skip_embeddings: bool = False) -> Path:
    """The page is written once without the embeddings, which take longer than all the rest."""
    page = page_of(read_results(folder), folder)
    plots = page.figures()
    late = {name: plots[name] for name in page.slow_figures if plots.get(name)}
    kept = {name for name in late if is_newer_than_results(folder / "figures" / f"{name}.pdf", folder)}
    drawn = _draw(folder, {name: None if name in late else plot for name, plot in plots.items() if name not in kept})
    path = write_page(page, drawn)
    if late and not skip_embeddings:
        say(f"{path} is ready. {spelled('Its t-SNE and UMAP pictures follow, which --skip-embeddings leaves out.')}")
        write_page(page, drawn | _draw(folder, late))
    return path


def _draw(folder: Path, plots: Figures) -> dict[str, int]:
    """Each figure's least readable width."""
    widths = {}
    with mpl.rc_context(settings()), progress("report", len(plots), "figure") as bar:
        for name, plot in plots.items():
            paths = {kind: folder / "figures" / f"{name}.{kind}" for kind in ("png", "pdf")}
            if plot is None:
                for path in paths.values():
                    path.unlink(missing_ok=True)  # it would be from earlier results
            else:
                figure = plot().flat[0].figure
                dpi = min(140, _MOST_PIXELS / max(figure.get_size_inches()))
                for kind, path in paths.items():
                    content = io.BytesIO()
                    figure.savefig(content, format=kind, dpi=dpi, metadata=_METADATA[kind])
                    write_bytes(path, content.getvalue())
                widths[name] = round(figure.get_figwidth() * _READABLE_DPI)
            bar.update()
    return widths


def plot(results: Mapping[str, Any] | str | PathLike[str], name: str) -> np.ndarray:
    """Draw the figure that a report saves as `figures/NAME.png`, and return its axes as a flat array.

    `results` is what a command returned, or its `out` folder. The figure is pyplot's, so a notebook shows it.
    """
    folder = getattr(results, "folder", None) if isinstance(results, Mapping) else Path(results).expanduser()
    if folder is None:
        raise ProbekitError("plot takes the results as a command returned them, or their folder.")
    plots = page_of(results if isinstance(results, Mapping) else read_results(folder), folder).figures()
    draw = plots.get(name)
    if draw is None:
        drawable = ", ".join(each for each, draw in plots.items() if draw)
        raise ProbekitError(f"These results have no figure {name!r}. They have: {drawable or 'none'}.")
    with mpl.rc_context(settings()):
        axes = draw().ravel()
    plt.figure(axes[0].figure)
    return axes
