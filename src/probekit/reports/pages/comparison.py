"""The page of `compare`."""

from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np

from probekit.probes.analysis.results import ComparisonResults
from probekit.reports.layers import LayerCurves, plot_layers
from probekit.reports.page import MOST_DETAILS, Figures, Finding, Page, Tables, measurement
from probekit.reports.study.metrics import AUCS, relabelled
from probekit.reports.style import short
from probekit.reports.wording import Rows, bracketed, feature_name, listed, number, signed, without_blank_remarks


class ComparisonPage(Page[ComparisonResults]):
    template = Path(__file__).with_name("comparison.html")

    @property
    def reference(self) -> str:
        return self.results["runs"][0]["name"]

    def finding(self) -> Finding:
        pairs = product(self.results["comparisons"], AUCS)
        gaps = [(each, metric, metric.lead(each["selected"])) for each, metric in pairs]
        defined = [(each, metric, gap) for each, metric, gap in gaps if gap.value is not None]
        clear, unclear, places = [], [], defaultdict(list)
        for each, metric, gap in defined:
            sentence = f"{each['run']} minus {self.reference}, on {each['set']}: {signed(gap)} in {metric}"
            sign = gap.sign(among=len(defined))
            if sign:
                places["better" if sign > 0 else "worse"].append(f"{each['run']} ({each['set']}, {metric.short})")
                clear.append(f"{sentence}.")
            else:
                unclear.append(sentence + (", which among so many may be chance." if gap.sign() else "."))
        details = [*[*clear, *unclear][:MOST_DETAILS], *self._choices()]
        if clear:
            claims = ", but ".join(f"{how} in {listed(where, 3)}" for how, where in sorted(places.items()))
            advice = "see at which layers the runs differ, and check whether their accuracy changed too."
            return Finding(f"Against {self.reference}, the probe does {claims}", details, advice)
        advice = "run both on more of the same problems, and compare them again."
        sides = [
            metric.of(side)
            for each, metric, _ in defined
            for side in (each["selected"].get("reference", {}), each["selected"].get("other", {}))
        ]
        if sides and all(each.ci and each.sign(about=0.5) <= 0 for each in sides):
            advice = "find a probe that works in one run, with other signals or more problems, before you compare."
            return Finding("No run's probe is clearly better than chance", details, advice)
        if defined and not any(gap.value for *_, gap in defined):
            advice = "check that the runs differ in what you meant to compare."
            return Finding(f"Every run's probe ties with that of {self.reference}", details, advice)
        if any(gap.ci for *_, gap in gaps):
            headline = f"No run's probe clearly differs from that of {self.reference}"
            return Finding(headline, details, advice, "more problems")
        why = relabelled(self.results, f"There is no verdict: {gaps[0][2].reason}.")
        headline = f"This comparison can't tell whether any probe differs from that of {self.reference}"
        return Finding(headline, [why, *details], advice, "more problems")

    def _choices(self) -> list[str]:
        """Why the selected probes may differ where no one feature does."""
        chosen = {run["name"]: feature_name(run["selected"]) for run in self.results["runs"]}
        if len(set(chosen.values())) > 1:
            each = "; ".join(f"{name} reads {feature}" for name, feature in list(chosen.items())[:MOST_DETAILS])
            return [f"A difference may come from the choice of feature: {each}."]
        first, metric = self.results["comparisons"][0], AUCS[0]
        gaps = [metric.lead(row) for row in first["features"] if feature_name(row) == chosen[self.reference]]
        if not gaps or number(gaps[0].value) == number(metric.lead(first["selected"]).value):
            return []
        fixed = f"With {chosen[self.reference]} in every fold, {first['run']} differs by {signed(gaps[0])} in {metric}"
        return [f"Some folds chose another feature. {fixed}."]

    def tables(self) -> Tables:
        tables: Tables = {"selected": [], "features": []}
        for each in self.results["comparisons"]:
            of = {"run": each["run"], "set": each["set"]}
            tables["selected"].append(measurement(each["selected"], **of))
            for row in each["features"]:
                tables["features"].append(
                    measurement(row, **of, signal=row["signal"], layer=row["layer"], pool=row["pool"])
                )
        return tables

    def figures(self) -> Figures:
        shared = any(each["features"] for each in self.results["comparisons"])
        return {"difference_by_layer": self._plot_by_layer if shared else None}

    def runs_rows(self) -> Rows:
        runs = ([run["name"], run["model"], feature_name(run["selected"])] for run in self.results["runs"])
        return [["Run", "Model", "Selected probe"], *runs]

    def selected_rows(self) -> Rows:
        share = "Share positive" if self.results.get("label") else "Share right, of the traces used"
        rows: Rows = [["Run", "Set", "Shared problems", "Measure", self.reference, "This run", "Difference", "Remark"]]
        for each in self.results["comparisons"]:
            name = each["set"] + (f" against {each['reference_set']}" if each["set"] != each["reference_set"] else "")
            start, pair = [each["run"], name, each["problems"]], each["selected"]
            before, after = each["accuracy"]["reference"], each["accuracy"]["other"]
            rows.append([*start, share, number(before), number(after), number(after - before, "+.2f"), ""])
            for metric in AUCS:
                gap, sides = (
                    metric.lead(pair),
                    (bracketed(metric.of(pair["reference"])), bracketed(metric.of(pair["other"]))),
                )
                rows.append([*start, metric.title, *sides, signed(gap), relabelled(self.results, gap.reason or "")])
        return without_blank_remarks(rows)

    def _plot_by_layer(self) -> np.ndarray:
        rows = []
        for each, metric in product(self.results["comparisons"], AUCS):
            label = f"{short(each['run'] + ' minus ' + self.reference)}\n{short(each['set'])}\n{metric.title}"
            points = [(feature, metric.lead(feature)) for feature in each["features"]]
            rows.append(LayerCurves(label, points, metric.lead(each["selected"]).value, "selected probes"))
        return plot_layers(rows, neutral=0, neutral_name="no difference")
