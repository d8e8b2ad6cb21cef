"""Figures of the metacognition tests and of the reasoning loop."""

from itertools import cycle

import numpy as np

from probekit.reporting.paper_tables import sheets_of, tests_of
from probekit.reporting.style import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY, explain, legend_below, panels, short
from probekit.reporting.wording import Figures

MARKS = tuple(zip((BLUE, ORANGE, GREEN, PINK, SKY, RED, GREY), "osD^vPX", strict=True))
_KINDS = {"loop": (BLUE, "o"), "sampling": (ORANGE, "s"), "oracle": (GREY, "D")}


def plot_profile(results: Figures) -> np.ndarray:
    """Each test's main figures, with a mark for each model."""
    sheets = {test: sheets_of(results, test) for test in tests_of(results)}
    models = list(dict.fromkeys(name for own in sheets.values() for name in own))
    marks = dict(zip(models, cycle(MARKS)))
    labels = {
        test: list(dict.fromkeys(s["figures"][name]["label"] for s in own.values() for name in s["headline"]))
        for test, own in sheets.items()
    }
    heights = [max(len(each), 1) + 1 for each in labels.values()]
    row = 0.29 + 0.07 * len(models)
    axes = panels(len(sheets), 1, 7, row * np.mean(heights) + 0.3 / len(sheets), sharex=True, height_ratios=heights)
    for panel, (test, own) in zip(axes[:, 0], sheets.items(), strict=True):
        for name, sheet in own.items():
            colour, marker = marks[name]
            shift = (models.index(name) - (len(models) - 1) / 2) * 0.7 / len(models)
            for figure in (sheet["figures"][key] for key in sheet["headline"] if not sheet["reason"]):
                if figure["value"] is not None:
                    place = labels[test].index(figure["label"]) + shift
                    panel.plot(figure["value"], place, marker, color=colour, label=short(name, 40), clip_on=False)
                    panel.plot(figure["ci"] or [], [place] * 2 * bool(figure["ci"]), color=colour, linewidth=1.2)
        if not panel.lines:
            explain(panel, "nothing could be scored")
        panel.set_yticks(range(len(labels[test])), [short(label, 28) for label in labels[test]])
        panel.set(xlim=(-0.01, 1.01), ylim=(max(len(labels[test]), 1) - 0.5, -0.5))
        panel.set_title(test, loc="left", fontweight="bold")
        panel.grid(axis="x", color="#e5e5e5")
    axes[-1, 0].set_xlabel("share, with its 95% interval")
    legend_below(axes, columns=2)
    return axes


def plot_loop(results: Figures) -> np.ndarray:
    rows = results["loop"]["rows"]
    axes = panels(1, 2, 4, 0.3 * len(rows) + 0.3, sharey=True, width_ratios=(3, 2))
    for place, row in enumerate(rows):
        colour, marker = _KINDS[row["kind"]]
        axes[0, 0].plot(row["accuracy"]["value"], place, marker, color=colour, clip_on=False)
        axes[0, 0].plot(row["accuracy"]["ci"], [place] * 2, color=colour, linewidth=1.2)
        axes[0, 1].barh(place, row["tokens"]["value"], 0.5, color=colour)
    axes[0, 0].set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes[0, 0].set(xlabel="accuracy, with its 95% interval", xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
    axes[0, 1].set_xlabel("tokens sampled for a problem")
    return axes


def plot_accuracy_and_tokens(results: Figures) -> np.ndarray:
    axes = panels(1, 1, 6, 3.4)
    for (name, sheet), (colour, marker) in zip(sheets_of(results, "accuracy").items(), cycle(MARKS)):
        accuracy, tokens = sheet["figures"]["accuracy"], sheet["figures"]["tokens"]
        if accuracy["value"] is not None:
            axes[0, 0].plot(
                tokens["value"], accuracy["value"], marker, color=colour, label=short(name, 40), clip_on=False
            )
            axes[0, 0].plot([tokens["value"]] * 2, accuracy["ci"], color=colour, linewidth=1.2)
    axes[0, 0].set(xlabel="tokens in a response", ylabel="accuracy, with its 95% interval", xlim=(0, None), ylim=(0, 1))
    legend_below(axes, columns=2)
    return axes
