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
from probekit.reports.layers import label_layers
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
    "step": "There it names the first wrong step in {} of the traces that have one, and passes {} of the others.",
    "token": "There it flags {} of the tokens in a span, and {} of those that it flags are in one.",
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
        """The headline's figure is the first test set's, if there is one. No set is chosen for how well it did."""
        (own, *tests), main = self.results["evaluations"], self.target.metrics[0]
        first, places = (tests or [own])[0], ["held-out training problems", *(each["name"] for each in tests)]
        outcomes = {place: self._outcome(main, each) for place, each in zip(places, (own, *tests), strict=True)}
        place = places[bool(tests)]
        headline = f"On {place}, the probe's {main} is {bracketed(main.of(first))}, and it {outcomes[place]}"
        for other in dict.fromkeys(each for each in outcomes.values() if each != outcomes[place]):
            headline += f"; it {other} on {listed([name for name in outcomes if outcomes[name] == other], 3)}"
        details = [line for each in zip(places, (own, *tests), strict=True) for line in self._sentences(*each)]
        if missing := {name: row["reason"] for name, row in own["baselines"].items() if not row["traces"]}:
            names = listed([*map(_BASELINES.__getitem__, missing)])
            details.append(f"Not measured, since {min(missing.values())}: {names}.")
        wins = [name for name, outcome in outcomes.items() if outcome.startswith("beats")]
        if not wins:
            return Finding(headline, details, "add labelled traces, or other signals and layers, and probe again.")
        only = "" if len(wins) == len(places) else f", but only for traces like those of {listed(wins)}"
        advice = f"give its `probe` folder as `--probe` to `score`, `monitor` or `serve`{only}."
        return Finding(headline, details, advice)

    def _outcome(self, metric: Metric, found: Metrics) -> str:
        verdict, auc = found[f"{metric.prefix}verdict"], self.target.metrics[1].of(found)
        if verdict["outcome"] == "can't tell" and auc.ci and auc.sign(about=0.5) <= 0:
            return "is not clearly better than chance"
        if verdict.get("tied"):
            return "ties with a baseline"
        return _OUTCOMES[verdict["outcome"]].format(measured="measured " if verdict["unmeasured"] else "")

    def _sentences(self, place: str, found: Metrics) -> list[str]:
        (main, auc), scores = self.target.metrics, []
        for metric in (main, auc):
            best, score = found[f"{metric.prefix}verdict"]["best_baseline"], metric.of(found)
            if best is None:
                return [f"On {place}, the {metric} is undefined, since {score.reason}."]
            rival = f"{metric.of(found['baselines'][best]).value:.2f} ({_BASELINES[best]})"
            scores.append(f"{metric} is {bracketed(score)}, against the best baseline's {rival}")
        by_auc = self._outcome(auc, found)
        differs = "" if by_auc == self._outcome(main, found) else f" By that, it {by_auc}."
        shares = (bracketed(Interval.read(found, name), ".0%") for name in self.target.shares)
        few = f" There are {found['reason']}." if found["reason"] else ""
        return [
            f"On {place}, its {'. Its '.join(scores)}.{differs}",
            _SHARES[self.results["unit"]].format(*shares) + few,
        ]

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
        return {
            "baselines": self._plot_baselines,
            "by_layer": self._plot_layers if self.results["features"][1:] else None,
        }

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
                label_layers(panel, [each["layer"] or 0 for each in features])
        legend_below(axes, 2)
        return axes
