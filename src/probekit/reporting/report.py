"""Saving the figures, and the page that holds them."""

import base64
import io
from functools import partial
from pathlib import Path
from typing import cast

import jinja2
import matplotlib as mpl

from probekit.analysis.results import ProbeResults
from probekit.core.console import progress
from probekit.core.display import as_csv
from probekit.core.files import read_json, write_bytes
from probekit.core.results import SOLVE, VIEWER, page_of, read_results
from probekit.reporting import evals, probe_tables, solving, training, wording
from probekit.reporting.plots import plots_of
from probekit.reporting.style import RC

_READABLE_DPI = 75  # a figure is scrolled sideways rather than shrunk below this


def write_report(folder: Path) -> Path:
    results = read_results(folder)
    plots, page_name = plots_of(folder, results), page_of(results)
    views = read_json(folder / VIEWER)["traces"] if page_name == SOLVE else []
    images, widths = {}, {}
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
                widths[name] = round(figure.get_figwidth() * _READABLE_DPI)
            bar.update()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("probekit.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["relabelled"] = partial(probe_tables.relabelled, cast(ProbeResults, results))
    environment.globals |= {"probe_tables": probe_tables, "solving": solving, "evals": evals, "training": training}
    template = environment.get_template(f"{page_name}.html", globals={"words": wording, "as_csv": as_csv})
    page = template.render(results=results, images=images, widths=widths, views=views)
    write_bytes(folder / "report.html", page.encode())
    return folder / "report.html"
