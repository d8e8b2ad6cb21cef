"""The table and the curves of a training run."""

from pathlib import Path, PurePath

import numpy as np

from probekit.papers.training.results import StageResults, TrainResults
from probekit.reports.page import Figures, Finding, Page, Tables, measurement
from probekit.reports.style import MARKS, legend_below, panels_in_rows
from probekit.reports.wording import Parts, Rows, number

_MOST_DETAILS = 8


def _measures(stage: StageResults) -> list[str]:
    """A GRPO stage's reward for each role, or else the loss."""
    roles = [name for step in stage["log"] for name in step if name.startswith("reward/")]
    return list(dict.fromkeys(roles)) or ["loss"]


class TrainPage(Page[TrainResults]):
    template = Path(__file__).with_name("train.html")

    def finding(self) -> Finding:
        details = [
            f"In {stage}, {measure} went from {first} to {last}, over {steps} step(s)."
            for stage, _, steps, measure, first, last in self.stage_rows()[1:]
        ]
        model = PurePath(self.results["started_from"]).name
        headline = f"{self.results['recipe']} tuned {model}; whether it gained is not yet measured"
        advice = "test `model/` beside the untuned model on other problems, with `probekit eval accuracy`."
        return Finding(headline, details[-_MOST_DETAILS:], advice)

    def tables(self) -> Tables:
        log = [
            measurement(step, *(name for name in step if name != "step"), stage=stage["name"], step=step["step"])
            for stage in self.results["stages"]
            for step in stage["log"]
        ]
        return {"log": log}

    def figures(self) -> Figures:
        return {"training": self._plot}

    def summary(self) -> Parts:
        return [self.results["model"], self.stage_rows()]

    def stage_rows(self) -> Rows:
        rows: Rows = [["stage", "examples or problems", "steps", "measure", "first tenth of the steps", "last tenth"]]
        for stage in self.results["stages"]:
            for name in _measures(stage):
                values = [step[name] for step in stage["log"] if name in step]
                tenth = max(1, len(values) // 10)
                ends = [
                    number(float(np.mean(part)), ".3f") if part else "-" for part in (values[:tenth], values[-tenth:])
                ]
                rows.append([stage["name"], stage["rows"], stage["steps"], name, *ends])
        return rows

    def _plot(self) -> np.ndarray:
        axes = panels_in_rows(len(self.results["stages"]), 3.2, 2.6)
        names = list(dict.fromkeys(name for stage in self.results["stages"] for name in _measures(stage)))
        for panel, stage in zip(axes, self.results["stages"], strict=True):
            for name in _measures(stage):
                colour, marker = MARKS[names.index(name)]
                points = [(step["step"], step[name]) for step in stage["log"] if name in step]
                panel.plot(
                    *zip(*points, strict=True),
                    color=colour,
                    marker=marker * (len(points) < 50),
                    markersize=3,
                    label=name,
                )
            panel.set(title=stage["name"], xlabel="step")
            panel.xaxis.get_major_locator().set_params(integer=True)
        legend_below(axes)
        return axes
