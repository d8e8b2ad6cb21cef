"""Drawing a folder's figures: for the page that holds them, or as matplotlib axes."""

import base64
import io
from collections.abc import Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, cast

import jinja2
import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np

from probekit.analysis.results import ProbeResults
from probekit.core.console import progress, say
from probekit.core.display import as_csv
from probekit.core.errors import ProbekitError
from probekit.core.files import read_json, write_bytes
from probekit.core.results import SOLVE, VIEWER, is_newer_than_results, page_of, read_results
from probekit.reporting import evals, probe_tables, solving, training, verdicts, wording
from probekit.reporting.plots import EMBEDDINGS, Plots, plots_of
from probekit.reporting.style import RC

_READABLE_DPI = 75  # a figure is scrolled sideways rather than shrunk below this


class _Image(NamedTuple):
    png: str  # in base64
    least_width: int


def write_report(folder: Path, skip_embeddings: bool = False) -> Path:
    """The page is written once without the embeddings, since UMAP takes up to two minutes to compile."""
    results = read_results(folder)
    plots = plots_of(folder, results)
    late = {name: plots[name] for name in EMBEDDINGS if name in plots}
    kept = {name for name in late if is_newer_than_results(folder / "figures" / f"{name}.pdf", folder)}
    drawn = _draw(folder, {name: None if name in late else plot for name, plot in plots.items() if name not in kept})
    page = _write_page(folder, results, drawn)
    if late and not skip_embeddings:
        say("\n".join(verdicts.headlines(cast(ProbeResults, results))))
        say(f"{page} is ready, and its t-SNE and UMAP pictures follow. --skip-embeddings leaves them out.")
        _write_page(folder, results, drawn | _draw(folder, late))
    return page


def _draw(folder: Path, plots: Plots) -> dict[str, _Image]:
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
                encoded = base64.b64encode(paths["png"].read_bytes()).decode()
                images[name] = _Image(encoded, round(figure.get_figwidth() * _READABLE_DPI))
            bar.update()
    return images


def _write_page(folder: Path, results: Mapping[str, Any], images: Mapping[str, _Image]) -> Path:
    page_name = page_of(results)
    views = read_json(folder / VIEWER)["traces"] if page_name == SOLVE else []
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("probekit.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["relabelled"] = partial(verdicts.relabelled, cast(ProbeResults, results))
    environment.globals |= {"probe_tables": probe_tables, "solving": solving, "evals": evals, "training": training}
    template = environment.get_template(
        f"{page_name}.html", globals={"words": wording, "verdicts": verdicts, "as_csv": as_csv}
    )
    page = template.render(results=results, images=images, views=views)
    write_bytes(folder / "report.html", page.encode())
    return folder / "report.html"


def plot(results: Mapping[str, Any] | str | PathLike[str], name: str) -> np.ndarray:
    """Draw the figure that a report saves as `figures/NAME.png`, and return its axes as a flat array.

    `results` is what a command returned, or its `out` folder. The figure is pyplot's, so a notebook shows it.
    """
    folder = getattr(results, "folder", None) if isinstance(results, Mapping) else Path(results).expanduser()
    if folder is None:
        raise ProbekitError("plot takes the results as a command returned them, or their folder.")
    plots = plots_of(folder, results if isinstance(results, Mapping) else read_results(folder))
    if (draw := plots.get(name)) is None:
        drawable = ", ".join(each for each, draw in plots.items() if draw)
        raise ProbekitError(f"These results have no figure {name!r}. They have: {drawable or 'none'}.")
    with mpl.rc_context(RC):
        axes = draw().ravel()
    plt.figure(axes[0].figure)
    return axes
