"""`plot`: one of a report's figures, as matplotlib axes."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np

from probekit.core.errors import ProbekitError
from probekit.core.results import read_results
from probekit.reporting.plots import plots_of
from probekit.reporting.style import RC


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
