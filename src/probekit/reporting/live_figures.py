"""Figures of a probe in use: its scores on unfinished responses, and what each strategy buys."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import ScalarFormatter

from probekit.reporting.solve_tables import strategy_name
from probekit.reporting.style import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY, explain, legend_below, panels, short
from probekit.reporting.wording import CERTAINTY_NAMES, KINDS, Figures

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


def plot_by_tokens(partial: Figures) -> np.ndarray:
    axes = panels(len(partial["sets"]), 3, 2.9, 2.1, sharex=True, sharey="col")
    for each, line in zip(partial["sets"], axes, strict=True):
        rows = each["by_tokens"]
        for (key, title), panel in zip(
            [*((f"{p}auc", kind) for p, kind in KINDS.items()), ("ece", "ECE")], line, strict=True
        ):
            panel.set_title(f"{short(each['name'])}: {title}", loc="left")
            if not (known := [row for row in rows if row[key] is not None]):
                explain(panel, f"Undefined: {each['reason'] or rows[0][key.replace('auc', 'reason')]}.")
                continue
            _line(panel, [row["tokens"] for row in known], known, key, BLUE, "o")
            panel.set_xscale("log", base=2)
            panel.xaxis.set_major_formatter(ScalarFormatter())
            if key != "ece":
                panel.axhline(0.5, color=GREY, linewidth=0.8, linestyle=":")
                panel.set_ylim(-0.04, 1.04)
                few = [(row["tokens"], row[key]) for row in known if not row[f"{key}_ci"]]
                panel.plot(*zip(*few, strict=True), "o", color="white", markersize=2.8)
    axes[0, 2].set_ylim(bottom=0)
    for panel in axes[-1]:
        panel.set_xlabel("tokens seen")
    return axes


def plot_accuracy_by_tokens(results: Figures) -> np.ndarray:
    comparison, axes = results["comparison"], panels(1, 1, 7, 4.2)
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
        _line(axes[0, 0], [point["tokens"] * aside for point in points], points, "accuracy", *_STYLES[name], **style)
    axes[0, 0].set(xlabel="tokens sampled for a problem", ylabel="accuracy, with its 95% interval", xlim=(0, None))
    axes[0, 0].figure.legend(loc="outside lower center", ncols=3)
    return axes


def plot_risk_by_coverage(results: Figures) -> np.ndarray:
    axes = panels(1, 1, 6, 3.4)
    panel = axes[0, 0]
    for curve, colour in zip(results["comparison"]["risk_by_coverage"][::-1], (GREY, BLUE), strict=False):
        if points := curve["points"]:
            coverage, risk = ([point[key] for point in points] for key in ("coverage", "risk"))
            panel.plot(coverage, risk, "o-", color=colour, markersize=3, label=CERTAINTY_NAMES[curve["name"]])
            panel.fill_between(coverage, *np.transpose([p["risk_ci"] for p in points]), color=colour, alpha=0.13, lw=0)
    if not panel.lines:
        explain(panel, "Undefined: no problem has an answer.")
    elif any(rule["name"] == "abstain" for rule in results["rules"]):
        panel.axhline(results["options"]["risk"], color=RED, linewidth=0.8, linestyle=":", label="tolerated by abstain")
    panel.set(xlim=(0, 1.01), ylim=(-0.02, 1.02), xlabel="coverage: share of problems answered")
    panel.set_ylabel("risk: share of those answered wrong")
    legend_below(axes)
    return axes


def _line(panel: Axes, at: list[float], rows: list[Figures], key: str, colour: str, marker: str, **style: Any) -> None:
    for place, row in zip(at, rows, strict=True):
        if interval := row.get(f"{key}_ci"):
            panel.plot([place, place], interval, color=colour, linewidth=0.9, alpha=0.45)
    size = 8 if style.get("linestyle") == "" else 4.5
    panel.plot(at, [row[key] for row in rows], color=colour, marker=marker, markersize=size, linewidth=1.2, **style)
