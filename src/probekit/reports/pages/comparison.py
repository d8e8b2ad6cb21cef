"""The page of `compare`."""

from functools import partial
from itertools import product
from pathlib import Path

from probekit.core.stats.intervals import Interval
from probekit.probes.analysis.results import ComparisonResults
from probekit.reports import layer_figures, probe_tables
from probekit.reports.page import Figures, Finding, Page, Tables, measurement
from probekit.reports.verdicts import relabelled
from probekit.reports.wording import Parts, listed, signed

_MOST_DETAILS = 8
_KINDS = {"pooled": "difference", "within-problem": "within_problem_difference"}


class ComparisonPage(Page[ComparisonResults]):
    template = Path(__file__).with_name("comparison.html")
    helpers = (probe_tables,)

    def finding(self) -> Finding:
        reference = self.results["runs"][0]["name"]
        gaps = [
            (each, kind, Interval.read(each["selected"], key))
            for each, (kind, key) in product(self.results["comparisons"], _KINDS.items())
        ]
        looks = sum(gap.value is not None for *_, gap in gaps)
        clear, unclear, places = list[str](), list[str](), {1: list[str](), -1: list[str]()}
        for each, kind, gap in gaps:
            if gap.value is None:
                continue
            sentence = f"{each['run']} minus {reference}, on {each['set']}: {signed(gap)} in {kind} AUC"
            if sign := gap.sign(among=looks):
                places[sign].append(f"{each['run']} ({each['set']}, {kind})")
                clear.append(f"{sentence}.")
            else:
                unclear.append(sentence + (f", which among {looks} differences may be chance." if gap.sign() else "."))
        details = [*clear, *unclear][:_MOST_DETAILS]
        if clear:
            claims = [
                f"{how} in {listed(places[sign], 3)}" for sign, how in ((1, "better"), (-1, "worse")) if places[sign]
            ]
            advice = "see at which layers the runs differ, and check whether their accuracy changed too."
            return Finding(f"Against {reference}, the probe does {', but '.join(claims)}", details, advice)
        advice = "run both on more of the same problems, and compare them again."
        if any(gap.ci for *_, gap in gaps):
            return Finding(f"No run's probe clearly differs from that of {reference}", details, advice)
        why = relabelled(self.results, f"No difference has an interval: {gaps[0][2].reason}.")
        return Finding(
            f"This comparison can't tell whether any probe differs from that of {reference}", [why, *details], advice
        )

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
        return {"difference_by_layer": partial(layer_figures.plot_differences, self.results)}

    def summary(self) -> Parts:
        return probe_tables.comparison_summary(self.results)
