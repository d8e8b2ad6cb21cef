"""The page of `compare`."""

from functools import partial
from pathlib import Path

from probekit.core.stats.results import differences_of
from probekit.probes.analysis.results import ComparisonResults
from probekit.reports import layer_figures, probe_tables
from probekit.reports.page import Figures, Finding, Page, Tables, measurement
from probekit.reports.wording import Parts, listed, signed

_MOST_DETAILS = 8


class ComparisonPage(Page[ComparisonResults]):
    template = Path(__file__).with_name("comparison.html")
    helpers = (probe_tables,)

    def finding(self) -> Finding:
        reference, pairs = self.results["runs"][0]["name"], self.results["comparisons"]
        gaps = [
            (each, kind, gap)
            for each in pairs
            for kind, gap in zip(("pooled", "within-problem"), differences_of(each["selected"]), strict=True)
            if gap.value is not None
        ]
        details = [
            f"{each['run']} minus {reference}, on {each['set']}: {signed(gap)} in {kind} AUC."
            for each, kind, gap in gaps
        ]
        clear = [
            f"{'better' if sign > 0 else 'worse'} in {each['run']} ({each['set']}, {kind})"
            for each, kind, gap in gaps
            if (sign := gap.sign(among=len(gaps)))
        ]
        if not clear:
            advice = "run both on more of the same problems, and compare them again."
            return Finding(f"No run's probe clearly differs from that of {reference}", details[:_MOST_DETAILS], advice)
        advice = "see at which layers the runs differ, and check whether their accuracy changed too."
        return Finding(f"Against {reference}, the probe does {listed(clear, 3)}", details[:_MOST_DETAILS], advice)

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
