"""The figures of `eval`."""

from itertools import cycle

import numpy as np

from probekit.papers.evals.results import EvalResults
from probekit.papers.evals.tables import runs_of, tests_of
from probekit.reports.style import MARKS, explain, legend_below, panels, short


def plot_profile(results: EvalResults) -> np.ndarray:
    """Each test's main metrics, with a mark for each model."""
    runs = {test: runs_of(results, test) for test in tests_of(results)}
    models = list(dict.fromkeys(name for by_model in runs.values() for name in by_model))
    marks = dict(zip(models, cycle(MARKS)))
    labels = {
        test: list(
            dict.fromkeys(run["metrics"][name]["label"] for run in by_model.values() for name in run["headline"])
        )
        for test, by_model in runs.items()
    }
    heights = [max(len(each), 1) + 1 for each in labels.values()]
    row = 0.29 + 0.07 * len(models)
    axes = panels(len(runs), 1, 7, row * np.mean(heights) + 0.3 / len(runs), sharex=True, height_ratios=heights)
    for panel, (test, by_model) in zip(axes[:, 0], runs.items(), strict=True):
        for name, run in by_model.items():
            colour, marker = marks[name]
            shift = (models.index(name) - (len(models) - 1) / 2) * 0.7 / len(models)
            for metric in (run["metrics"][key] for key in run["headline"] if not run["reason"]):
                if metric["value"] is not None:
                    place = labels[test].index(metric["label"]) + shift
                    panel.plot(metric["value"], place, marker, color=colour, label=short(name, 40), clip_on=False)
                    panel.plot(metric["ci"] or [], [place] * 2 * bool(metric["ci"]), color=colour, linewidth=1.2)
        if not panel.lines:
            explain(panel, "nothing could be scored")
        panel.set_yticks(range(len(labels[test])), [short(label, 28) for label in labels[test]])
        panel.set(xlim=(-0.01, 1.01), ylim=(max(len(labels[test]), 1) - 0.5, -0.5))
        panel.set_title(test, loc="left", fontweight="bold")
        panel.grid(axis="x", color="#e5e5e5")
    axes[-1, 0].set_xlabel("share, with its 95% interval")
    legend_below(axes, columns=2)
    return axes


def plot_accuracy_and_tokens(results: EvalResults) -> np.ndarray:
    axes = panels(1, 1, 6, 3.4)
    panel = axes[0, 0]
    for (name, run), (colour, marker) in zip(runs_of(results, "accuracy").items(), cycle(MARKS)):
        accuracy, tokens = run["metrics"]["accuracy"], run["metrics"]["tokens"]
        if accuracy["value"] is not None:
            panel.plot(tokens["value"], accuracy["value"], marker, color=colour, label=short(name, 40), clip_on=False)
            panel.plot([tokens["value"]] * 2, accuracy["ci"], color=colour, linewidth=1.2)
    panel.set(xlabel="tokens in a response", ylabel="accuracy, with its 95% interval", xlim=(0, None), ylim=(0, 1))
    legend_below(axes, columns=2)
    return axes
