"""What all figures share. The colours are Okabe and Ito's, which stay distinct under colour blindness."""

import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import distribution
from typing import Any, Literal

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.core.stats.intervals import Interval
from probekit.reports.wording import bracketed, number

BLUE, ORANGE, GREEN, PINK = "#0072B2", "#E69F00", "#009E73", "#CC79A7"
SKY, RED, GREY = "#56B4E9", "#D55E00", "#6b6b6b"
MARKS = tuple(zip((BLUE, ORANGE, GREEN, PINK, SKY, RED, GREY), "osD^vPX", strict=True))
GUIDE: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "linestyle": ":"}  # a line to compare with, such as chance
OUTCOMES: dict[Literal["right", "wrong"], tuple[str, str]] = {"right": (BLUE, "o"), "wrong": (ORANGE, "X")}
_LEGEND_INCHES = 1.55  # of one column
_CJK_FONT = "noto_cjk_sans_otc/NotoSansCJK-Regular.ttc"
_RC: dict[Any, Any] = {
    "text.parse_math": False,  # a `$` in the name of a set is text
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}


@cache
def _fallback_font() -> str:
    fonts, path = font_manager.fontManager, str(distribution("noto-cjk-sans-otc").locate_file(_CJK_FONT))
    fonts.addfont(path)
    family = font_manager.get_font(path).family_name
    regular = next(each for each in fonts.ttflist if each.name == family)
    fonts.ttflist.append(replace(regular, weight="bold"))  # or each bold title brings a warning
    return family


def settings() -> dict[Any, Any]:
    """For matplotlib. What the user's own font lacks is drawn in one for Chinese, Japanese and Korean."""
    return _RC | {"font.family": [*rcParams["font.family"], _fallback_font()]}


def panels(rows: int, columns: int, width: float, height: float, **options: Any) -> np.ndarray:
    """[row, column] axes on a new figure, each about this many inches in size."""
    figure = Figure(figsize=(max(width * columns + 0.6, 5.5), height * rows + 0.6), layout="constrained")
    return figure.subplots(rows, columns, squeeze=False, **options)


def panels_in_rows(count: int, width: float, height: float, **options: Any) -> np.ndarray:
    """[count] axes, at most four to a row."""
    axes = panels(-(-count // 4), min(count, 4), width, height, **options).ravel()
    for spare in axes[count:]:
        spare.remove()
    return axes[:count]


def error_line(axes: Axes, points: Sequence[tuple[float, Interval]], colour: str, marker: str, **style: Any) -> None:
    for place, found in points:
        if found.ci:
            axes.plot([place, place], found.ci, color=colour, linewidth=0.9, alpha=0.45)
    places, values = np.transpose([(place, found.numbers()[0]) for place, found in points])
    size = 8 if style.get("linestyle") == "" else 4.5
    axes.plot(places, values, color=colour, marker=marker, markersize=size, linewidth=1.2, **style)


def heat_map(axes: Axes, cells: Sequence[Sequence[Interval]], chance: float) -> None:
    """Blue above chance and red below. The colours stay pale enough for black text."""
    values, reach = np.array([[cell.value for cell in row] for row in cells], dtype=float), 2 * (1 - chance)
    axes.imshow(values, cmap="RdBu", vmin=chance - reach, vmax=chance + reach, aspect="auto")
    for row, column in np.ndindex(values.shape):
        cell = cells[row][column]
        text, colour = bracketed(cell).replace(" [", "\n["), GREY if cell.value is None else "black"
        axes.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def dot_plot(axes: Axes, values: Sequence[Interval], colours: Sequence[str], chance: float) -> None:
    """A row for each value, with its interval, and its number past the edge at 1."""
    if all(each.value is None for each in values):
        return explain(axes, f"Undefined: {values[0].reason}.")
    axes.axvline(chance, **GUIDE)
    for place, (each, colour) in enumerate(zip(values, colours, strict=True)):
        if each.ci:
            axes.plot(each.ci, [place, place], color=colour)
        if each.value is not None:
            axes.plot(each.value, place, "o", color=colour, clip_on=False)
        axes.text(1.03, place, number(each.value), va="center", fontsize=8, color=colour)


def explain(axes: Axes, text: str) -> None:
    """Say in an empty panel why it is empty."""
    axes.text(0.5, 0.5, textwrap.fill(text, 34), ha="center", va="center", color=GREY, transform=axes.transAxes)


def legend_below(axes: np.ndarray, columns: int = 6) -> None:
    entries = {
        label: handle for each in axes.flat for handle, label in zip(*each.get_legend_handles_labels(), strict=True)
    }
    if entries:
        figure = axes.flat[0].figure
        fitting = max(2, int(figure.get_figwidth() / _LEGEND_INCHES))
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=min(len(entries), columns, fitting))


def short(name: str, width: int = 24) -> str:
    """A character of Chinese, Japanese or Korean is as wide as two of ours."""
    wide = sum(unicodedata.east_asian_width(each) == "W" for each in name)
    return textwrap.fill(name, round(width / (1 + wide / max(len(name), 1))))
