"""The table and the curves of a training run."""

import numpy as np

from probekit.papers.training.results import StageResults, TrainResults
from probekit.reports.style import MARKS, legend_below, panels_in_rows
from probekit.reports.wording import Parts, Rows, number


def _measures(stage: StageResults) -> list[str]:
    """A GRPO stage's reward for each role, or else the loss."""
    roles = [name for step in stage["log"] for name in step if name.startswith("reward/")]
    return list(dict.fromkeys(roles)) or ["loss"]


def stage_rows(results: TrainResults) -> Rows:
    rows: Rows = [["stage", "examples or problems", "steps", "measure", "first tenth of the steps", "last tenth"]]
    for stage in results["stages"]:
        for name in _measures(stage):
            values = [step[name] for step in stage["log"] if name in step]
            tenth = max(1, len(values) // 10)
            ends = [number(float(np.mean(part)), ".3f") if part else "-" for part in (values[:tenth], values[-tenth:])]
            rows.append([stage["name"], stage["rows"], stage["steps"], name, *ends])
    return rows


def train_summary(results: TrainResults) -> Parts:
    return [results["model"], stage_rows(results)]


def plot_training(results: TrainResults) -> np.ndarray:
    axes = panels_in_rows(len(results["stages"]), 3.2, 2.6)
    names = list(dict.fromkeys(name for stage in results["stages"] for name in _measures(stage)))
    for panel, stage in zip(axes, results["stages"], strict=True):
        for name in _measures(stage):
            colour, marker = MARKS[names.index(name)]
            points = [(step["step"], step[name]) for step in stage["log"] if name in step]
            panel.plot(
                *zip(*points, strict=True), color=colour, marker=marker * (len(points) < 50), markersize=3, label=name
            )
        panel.set(title=stage["name"], xlabel="step")
        panel.xaxis.get_major_locator().set_params(integer=True)
    legend_below(axes)
    return axes
