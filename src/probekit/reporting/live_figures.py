"""Figures of a probe in use: its scores on unfinished responses, and each strategy's accuracy and cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import ScalarFormatter

from probekit.probing.results import PartialSet
from probekit.reporting.solve_tables import strategy_name
from probekit.reporting.style import (
    BLUE,
    GREEN,
    GREY,
    GUIDE,
    ORANGE,
    PINK,
    RED,
    SKY,
    explain,
    legend_below,
    panels,
    short,
)
from probekit.reporting.wording import AUC_NAMES, CERTAINTY_NAMES
from probekit.solving.results import LoopResults, SolveResults, StrategyComparison, performance_of
from probekit.stats.intervals import Interval
from probekit.stats.results import aucs_of

_STYLES = {
    "pass@1": ("black", "*"),
    "majority": (GREY, "o"),
    "best-of-n": (SKY, "^"),
    "probe-weighted": (BLUE, "s"),
    "confidence-weighted": (ORANGE, "v"),
    "confidence-filtered": (PINK, "D"),
    "pass@N": ("black", "."),
    "abandon": (RED, "X"),
    "settle": (GREEN, "P"),
    "think": (RED, "h"),
}
_LOOP_STYLES = {"loop": (BLUE, "o"), "sampling": (ORANGE, "s"), "oracle": (GREY, "D")}


def plot_by_tokens(sets: Sequence[PartialSet]) -> np.ndarray:
    axes = panels(len(sets), 3, 2.9, 2.1, sharex=True, sharey="col")
    for each, line in zip(sets, axes, strict=True):
        rows = {row["tokens"]: (*aucs_of(row), Interval(row["ece"])) for row in each["by_tokens"]}
        for column, (title, panel) in enumerate(zip((*AUC_NAMES, "ECE"), line, strict=True)):
            panel.set_title(f"{short(each['name'])}: {title}", loc="left")
            points = [(tokens, row[column]) for tokens, row in rows.items()]
            if not (known := [(tokens, found) for tokens, found in points if found.value is not None]):
                explain(panel, f"Undefined: {each['reason'] or points[0][1].reason}.")
                continue
            _line(panel, known, BLUE, "o")
            panel.set_xscale("log", base=2)
            panel.xaxis.set_major_formatter(ScalarFormatter())
            if title != "ECE":
                panel.axhline(0.5, **GUIDE)
                panel.set_ylim(-0.04, 1.04)
                few = [(tokens, found.value) for tokens, found in known if not found.ci]
                panel.plot(*zip(*few, strict=True), "o", color="white", markersize=2.8)
    axes[0, 2].set_ylim(bottom=0)
    for panel in axes[-1]:
        panel.set_xlabel("tokens seen")
    return axes


def plot_accuracy_by_tokens(results: SolveResults, comparison: StrategyComparison) -> np.ndarray:
    axes = panels(1, 1, 7, 4.2)
    curves = [(strategy_name(each["name"]), each["name"], each["points"]) for each in comparison["strategies"]]
    elsewhere = "" if comparison["on"] == "problems" else " (on the other problems)"
    for rule in results["rules"]:
        if rule["name"] in _STYLES and rule["threshold"] is not None and rule["measured"]:
            label = f"{results['options']['strategy']} + {rule['name']}{elsewhere}"
            curves.append((label, rule["name"], [rule["measured"]]))
    for place, (label, name, points) in enumerate(curves):
        # Strategies share their token counts, so each is moved a little aside.
        aside = 1.012 ** (place - len(comparison["strategies"]) / 2) if place < len(comparison["strategies"]) else 1
        style = {"label": label, "linestyle": "--" if name == "pass@N" else "-" if len(points) > 1 else ""}
        line = [(tokens.numbers()[0] * aside, accuracy) for accuracy, tokens, _ in map(performance_of, points)]
        _line(axes[0, 0], line, *_STYLES[name], **style)
    axes[0, 0].set(xlabel="tokens sampled for a problem", ylabel="accuracy, with its 95% interval", xlim=(0, None))
    axes[0, 0].figure.legend(loc="outside lower center", ncols=3)
    return axes


def plot_risk_by_coverage(results: SolveResults, comparison: StrategyComparison) -> np.ndarray:
    axes = panels(1, 1, 6, 3.4)
    panel = axes[0, 0]
    for curve, colour in zip(comparison["risk_by_coverage"][::-1], (GREY, BLUE), strict=False):
        if points := curve["points"]:
            coverage, risk, low, high = np.transpose([(p["coverage"], p["risk"], *p["risk_ci"]) for p in points])
            panel.plot(coverage, risk, "o-", color=colour, markersize=3, label=CERTAINTY_NAMES[curve["name"]])
            panel.fill_between(coverage, low, high, color=colour, alpha=0.13, lw=0)
    if not panel.lines:
        explain(panel, "Undefined: no problem has an answer.")
    elif any(rule["name"] == "abstain" for rule in results["rules"]):
        panel.axhline(results["options"]["risk"], color=RED, linewidth=0.8, linestyle=":", label="tolerated by abstain")
    panel.set(xlim=(0, 1.01), ylim=(-0.02, 1.02), xlabel="coverage: share of problems answered")
    panel.set_ylabel("risk: share of those answered wrong")
    legend_below(axes)
    return axes


def plot_loop(results: LoopResults) -> np.ndarray:
    rows = results["loop"]["rows"]
    axes = panels(1, 2, 4, 0.3 * len(rows) + 0.3, sharey=True, width_ratios=(3, 2))
    for place, row in enumerate(rows):
        colour, marker = _LOOP_STYLES[row["kind"]]
        axes[0, 0].plot(row["accuracy"]["value"], place, marker, color=colour, clip_on=False)
        axes[0, 0].plot(row["accuracy"]["ci"], [place] * 2, color=colour, linewidth=1.2)
        axes[0, 1].barh(place, row["tokens"]["value"], 0.5, color=colour)
    axes[0, 0].set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes[0, 0].set(xlabel="accuracy, with its 95% interval", xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
    axes[0, 1].set_xlabel("tokens sampled for a problem")
    return axes


def _line(panel: Axes, points: Sequence[tuple[float, Interval]], colour: str, marker: str, **style: Any) -> None:
    for place, found in points:
        if found.ci:
            panel.plot([place, place], found.ci, color=colour, linewidth=0.9, alpha=0.45)
    places, values = np.transpose([(place, found.numbers()[0]) for place, found in points])
    size = 8 if style.get("linestyle") == "" else 4.5
    panel.plot(places, values, color=colour, marker=marker, markersize=size, linewidth=1.2, **style)
