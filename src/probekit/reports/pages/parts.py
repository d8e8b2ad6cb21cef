"""The page of `probe` and `run` with `--unit step` or `token`."""

from functools import cached_property
from pathlib import Path

import numpy as np

from probekit.core.files import read_if_current
from probekit.core.stats.intervals import Interval
from probekit.probes.parts.results import PartResults
from probekit.probes.results import COMBINED, Metrics
from probekit.probes.targets.base import Metric
from probekit.probes.targets.parts import FLAGGING, Flagging
from probekit.reports.page import Figures, Finding, Page, Tables, measurement
from probekit.reports.style import BLUE, GREY, MARKS, dot_plot, error_line, legend_below, panels, short
from probekit.reports.viewer import TraceViewer, error_viewer
from probekit.reports.wording import Rows, bracketed, counted, listed, signed
from probekit.store.results import VIEWER

_BASELINES = {
    "position": "position",
    "length": "length",
    "text": "the tokens themselves",
    "min_logprob": "lowest token probability",
    COMBINED: "cheap features combined",
}
_OUTCOMES = {
    "better": "beats every {measured}baseline",
    "worse": "loses to a baseline",
    "can't tell": "is not clearly better than the baselines",
    "undefined": "cannot be compared with the baselines",
}
_SHARES = {
    "step": "It names the first wrong step in {} of the traces that have one, and passes {} of the others.",
    "token": "It flags {} of the tokens in a span, and {} of those that it flags are in one.",
}


class PartsPage(Page[PartResults]):
    template = Path(__file__).with_name("flagged.html")

    @property
    def target(self) -> type[Flagging]:
        return FLAGGING[self.results["unit"]]

    @property
    def sets(self) -> list[Metrics]:
        """With each training set by itself too, if there are several."""
        (own, *tests), apart = self.results["evaluations"], self.results.get("training_sets", [])
        return [own, *(apart if len(apart) > 1 else []), *tests]

    def finding(self) -> Finding:
        """The headline is of the first test set, if there is one. No set is chosen for how well it did."""
        (own, *tests), main = self.results["evaluations"], self.target.metrics[0]
        first = (tests or [own])[0]
        headline = (
            f"{_where(first, own)}, the probe's {main} is {bracketed(main.of(first))}, and it {_outcome(main, first)}"
        )
        details = [f"{_where(each, own)}: {' '.join(self._sentences(each))}" for each in (own, *tests)]
        if (
            own[f"{main.prefix}verdict"]["outcome"] != "better"
            and first[f"{main.prefix}verdict"]["outcome"] != "better"
        ):
            return Finding(headline, details, "add labelled traces, or other signals and layers, and probe again.")
        return Finding(headline, details, "give its `probe` folder as `--probe` to `score`, `monitor` or `serve`.")

    def _sentences(self, found: Metrics) -> list[str]:
        shares = [Interval.read(found, name) for name in self.target.shares]
        sentences = []
        for metric in self.target.metrics:
            verdict, score = found[f"{metric.prefix}verdict"], metric.of(found)
            if verdict["best_baseline"] is None:
                return [f"The {metric} is undefined, since {score.reason}."]
            best = found["baselines"][verdict["best_baseline"]]
            rival = f"{_BASELINES[verdict['best_baseline']]} has {metric.of(best).value:.2f}"
            sentences.append(
                f"By {metric}, {bracketed(score)}, it {_outcome(metric, found)}: {rival}, a difference of "
                f"{signed(metric.lead(best))}."
            )
        sentences.append(_SHARES[self.results["unit"]].format(*(bracketed(each, ".0%") for each in shares)))
        if found["reason"]:
            sentences.append(f"There are {found['reason']}.")
        if missing := {name: row["reason"] for name, row in found["baselines"].items() if not row["traces"]}:
            sentences.append(
                f"Not measured, since {min(missing.values())}: {listed([*map(_BASELINES.__getitem__, missing)])}."
            )
        return sentences

    def tables(self) -> Tables:
        evaluations = self.results["evaluations"]
        return {
            "evaluations": [measurement(each, "ece", "brier", set=each["name"]) for each in self.sets],
            "baselines": [
                measurement(row, set=each["name"], baseline=name)
                for each in self.sets
                for name, row in each["baselines"].items()
            ],
            "features": [
                measurement(each["sets"][name], set=name, signal=each["signal"], layer=each["layer"], pool=each["pool"])
                for each in self.results["features"]
                for name in (evaluation["name"] for evaluation in evaluations)
            ],
        }

    @cached_property
    def viewer(self) -> TraceViewer:
        return error_viewer(self.results, read_if_current(self.folder / VIEWER, inputs=self.results["inputs"]) or {})

    def counts(self, found: Metrics) -> str:
        unit = self.results["unit"]
        marked = f"{found['positive_traces']:,} with {'a wrong step' if unit == 'step' else 'a span'}"
        return f"{counted(found[f'{unit}s'], unit)} of {counted(found['traces'], 'trace')}, {marked}"

    def rows(self, found: Metrics) -> Rows:
        metrics = self.target.metrics
        rows: Rows = [["predictor", *(cell for each in metrics for cell in (each.title, f"probe's lead in {each}"))]]
        rows.append(["probe", *(cell for each in metrics for cell in (bracketed(each.of(found)), "-"))])
        for name, row in found["baselines"].items():
            cells = (cell for each in metrics for cell in (bracketed(each.of(row)), signed(each.lead(row))))
            rows.append([_BASELINES[name], *cells])
        return rows

    def figures(self) -> Figures:
        return {"baselines": self._plot_baselines, "by_layer": self._plot_layers}

    def _plot_baselines(self) -> np.ndarray:
        evaluations = self.results["evaluations"]
        axes = panels(len(evaluations), 2, 3.8, 2, sharey=True)
        for row, found in zip(axes, evaluations, strict=True):
            predictors = {"probe": found} | {_BASELINES[name]: each for name, each in found["baselines"].items()}
            for panel, metric in zip(row, self.target.metrics, strict=True):
                values = list(map(metric.of, predictors.values()))
                dot_plot(panel, values, [BLUE] + [GREY] * (len(values) - 1), metric.chance or 0)
                panel.set_yticks(range(len(values)), list(predictors))
                panel.set(
                    title=short(found["name"], 40), xlabel=metric.title, xlim=(0, 1), ylim=(len(values) - 0.5, -0.5)
                )
        return axes

    def _plot_layers(self) -> np.ndarray:
        evaluations, features = self.results["evaluations"], self.results["features"]
        lines = list(dict.fromkeys((each["signal"], each["pool"]) for each in features))
        axes = panels(len(evaluations), 2, 3.8, 2.4, sharex=True)
        for row, found in zip(axes, evaluations, strict=True):
            for panel, metric in zip(row, self.target.metrics, strict=True):
                for place, (signal, pool) in enumerate(lines):
                    own = [each for each in features if (each["signal"], each["pool"]) == (signal, pool)]
                    points = [(each["layer"] or 0, metric.of(each["sets"][found["name"]])) for each in own]
                    error_line(panel, points, *MARKS[place % len(MARKS)], label=f"{signal}, {pool}".replace("_", " "))
                panel.set(title=short(found["name"], 40), xlabel="layer", ylabel=metric.title)
                panel.locator_params("x", integer=True)
        legend_below(axes, 2)
        return axes


def _where(found: Metrics, training: Metrics) -> str:
    return "On held-out training problems" if found is training else f"On {found['name']}"


def _outcome(metric: Metric, found: Metrics) -> str:
    verdict = found[f"{metric.prefix}verdict"]
    return _OUTCOMES[verdict["outcome"]].format(measured="measured " if verdict["unmeasured"] else "")
