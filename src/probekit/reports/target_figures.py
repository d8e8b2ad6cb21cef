"""The figures of a probe of a number, or of several classes, but for that by layer."""

from pathlib import Path

import numpy as np

from probekit.probes.analysis.results import TargetResults
from probekit.probes.outputs import read_predictions
from probekit.probes.targets.results import CHANCE
from probekit.reports.style import BLUE, GREY, GUIDE, dot_plot, panels_in_rows, short
from probekit.reports.targets import metric_names, metrics_of
from probekit.reports.verdicts import baseline_name, measured_baselines

_MOST_DRAWN = 2000


def plot_baselines(results: TargetResults) -> np.ndarray:
    baselines, chance = measured_baselines(results), CHANCE[results["target"]]
    axes = panels_in_rows(len(results["evaluations"]), 3.8, 0.6 + 0.22 * len(baselines), sharex=True, sharey=True)
    for each, panel in zip(results["evaluations"], axes, strict=True):
        values = [metrics_of(results, row)[0] for row in (each, *map(each["baselines"].__getitem__, baselines))]
        dot_plot(panel, values, [BLUE, *[GREY] * len(baselines)], chance)
        panel.set(title=short(each["name"], 40), xlabel=f"{metric_names(results)[0]}, with its 95% interval")
    axes[0].set(xlim=(2 * chance - 1, 1), ylim=(len(baselines) + 0.5, -0.5))
    axes[0].set_yticks(range(len(baselines) + 1), ["probe", *(baseline_name(name)[:40] for name in baselines)])
    return axes


def plot_predictions(results: TargetResults, folder: Path) -> np.ndarray:
    table, axes = read_predictions(folder), panels_in_rows(len(results["evaluations"]), 3.2, 3)
    for each, panel in zip(results["evaluations"], axes, strict=True):
        own = table[table["set"] == each["name"]].sample(frac=1, random_state=0).head(_MOST_DRAWN)
        panel.scatter(own["label"], own["prediction"].astype(float), s=10, color=BLUE, alpha=0.4, linewidths=0)
        panel.axline((table["label"].mean(),) * 2, slope=1, **GUIDE)
        panel.set(title=short(each["name"]), xlabel="label", ylabel="prediction")
    return axes
