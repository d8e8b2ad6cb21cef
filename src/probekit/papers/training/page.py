"""The table and the curves of a training run."""

from pathlib import Path

import numpy as np

from probekit.papers.training.results import StageResults, TrainResults
from probekit.reports.page import MOST_DETAILS, Figures, Finding, Page, Tables, measurement
from probekit.reports.style import MARKS, legend_below, panels_in_rows
from probekit.reports.wording import Rows, counted, listed, model_name, number


def _measures(stage: StageResults) -> list[str]:
    """A GRPO stage's reward for each role, or else the loss."""
    roles = [name for step in stage["log"] for name in step if name.startswith("reward/")]
    return list(dict.fromkeys(roles)) or ["loss"]


def _ends(stage: StageResults, measure: str) -> list[float | None]:
    """Its mean over the first tenth of the steps, and over the last."""
    values = [step[measure] for step in stage["log"] if measure in step]
    tenth = max(1, len(values) // 10)
    return [float(np.mean(part)) if part else None for part in (values[:tenth], values[-tenth:])]


def _had_signal(stage: StageResults) -> bool:
    """GRPO learns only from a group whose rewards differ."""
    return any(step.get("informative", 1) for step in stage["log"])


def _improved(stage: StageResults) -> bool:
    changes = {name: np.diff(np.array(_ends(stage, name), float)).item() for name in _measures(stage)}
    return any(change < 0 if name == "loss" else change > 0 for name, change in changes.items())


class TrainPage(Page[TrainResults]):
    template = Path(__file__).with_name("train.html")

    def finding(self) -> Finding:
        stages, recipe = self.results["stages"], self.results["recipe"]
        model = model_name(self.results["started_from"])
        details = [
            f"In {stage['name']}, {name} went from {' to '.join(number(end, '.3f') for end in _ends(stage, name))}, "
            f"over {counted(stage['steps'], 'step')}."
            for stage in stages
            for name in _measures(stage)
        ][-MOST_DETAILS:]
        idle = [stage for stage in stages if not _had_signal(stage)]
        cut_off = np.mean([step.get("cut_off", 0) for stage in idle for step in stage["log"]] or [0])
        if idle:
            why = f", and {cut_off:.0%} of the responses were cut off" if cut_off else ""
            names = listed([stage["name"] for stage in idle])
            details.append(f"In {names}, no group had two different rewards{why}, so there was nothing to learn from.")
        if len(idle) == len(stages):
            headline = f"{model} learnt nothing from {recipe}"
            if cut_off > 0.5:
                return Finding(headline, details, "raise `--max-new-tokens`, and train again.", "more tokens")
            return Finding(headline, details, "train on problems that the model solves only some of the time.")
        if not any(_improved(stage) for stage in stages if stage not in idle):
            advice = "train for more steps, or at another `--learning-rate`, before you test it."
            return Finding(f"{recipe} tuned {model}, but no loss fell and no reward rose", details, advice)
        advice = "test `model/` beside the untuned model on other problems, with `probekit eval accuracy`."
        if recipe.startswith("pam-"):
            advice += " For prompts with no reference, use `eval win-rate`."
        return Finding(f"{recipe} tuned {model}; whether it gained is not yet measured", details, advice, "use")

    def tables(self) -> Tables:
        log = [
            measurement(step, *(name for name in step if name != "step"), stage=stage["name"], step=step["step"])
            for stage in self.results["stages"]
            for step in stage["log"]
        ]
        return {"log": log}

    def figures(self) -> Figures:
        return {"training": self._plot}

    def stage_rows(self) -> Rows:
        rows: Rows = [["stage", "examples or problems", "steps", "measure", "first tenth of the steps", "last tenth"]]
        for stage in self.results["stages"]:
            for name in _measures(stage):
                ends = ("-" if end is None else number(end, ".3f") for end in _ends(stage, name))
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
