"""The page of `solve --strategy loop`."""

import re
from pathlib import Path

import numpy as np

from probekit.core.stats.intervals import Interval
from probekit.papers.loop.results import PLAIN_LOOP, LoopResults
from probekit.papers.replies import parsed_rows
from probekit.reports.page import Figures, Finding, Page, Tables, measurement
from probekit.reports.pages.solve import none_right, totals, unanswered
from probekit.reports.style import BLUE, GREY, ORANGE, panels, short
from probekit.reports.wording import MORE_PROBLEMS, Rows, bracketed, metric_cell, number, signed

_MARKS = {"loop": (BLUE, "o"), "sampling": (ORANGE, "s"), "oracle": (GREY, "D")}


class LoopPage(Page[LoopResults]):
    template = Path(__file__).with_name("loop.html")

    def finding(self) -> Finding:
        details, rows = totals(self.results), self.results["loop"]["rows"]
        if not self.results["answered"] and not any(row["accuracy"]["value"] for row in rows):
            return unanswered(details)
        if not self.results["graded"]:
            advice = "read `solutions.jsonl`. To compare the loop with a vote, give new problems with references."
            return Finding(
                f"The loop answered {self.results['answered']:,} of {self.results['problems']:,}", details, advice
            )
        if all(row["accuracy"]["value"] == 0 for row in rows):
            return none_right(details)
        if rows[0]["accuracy"]["value"] is None:
            return Finding("No answer of the loop could be judged", details, "check the references, or give `--judge`.")
        votes = [row for row in reversed(rows) if row["name"].startswith("majority")]
        cost = rows[0]["tokens"]["value"] or 0
        vote = min(votes, key=lambda row: abs((row["tokens"]["value"] or 0) - cost))
        spent = vote["tokens"]["value"] or 0
        at = "at equal tokens" if abs(spent - cost) <= cost / 10 else f"at {spent:,.0f} tokens to its {cost:,.0f}"
        gap = Interval.read(vote["difference"])
        name, accuracy = vote["name"].partition(",")[0], bracketed(Interval.read(vote["accuracy"]))
        details.append(f"The {name} scores {accuracy}, which is {signed(gap)} against the {rows[0]['name']}.")
        details += [] if gap.ci else ["There are too few problems for an interval of that difference."]
        if gap.sign() > 0:
            return Finding(f"A majority vote beats the loop, {at}", details, "use `--strategy majority`.")
        if gap.sign() < 0:
            advice = "find which of its roles earn their tokens, with `--ablations`."
            return Finding(f"The loop beats a majority vote, {at}", details, advice)
        claim = "The loop ties with" if gap.value == 0 else "This run can't tell the loop from"
        return Finding(f"{claim} a majority vote, {at}", details, MORE_PROBLEMS, "more problems")

    def fractional_votes(self) -> str:
        """What a row such as "majority of 3.4" means, if there is one."""
        for row in self.results["loop"]["rows"]:
            if found := re.match(r"majority of (\d+)\.([1-9])", row["name"]):
                whole, tenths = map(int, found.groups())
                return f"A {found[0]} is an average: {tenths} in 10 problems get {whole + 1} samples, and not {whole}."
        return ""

    def tables(self) -> Tables:
        return {"strategies": [measurement(row, strategy=row["name"]) for row in self.results["loop"]["rows"]]}

    def figures(self) -> Figures:
        return {"accuracy_by_tokens": self._plot if self.results["graded"] else None, "risk_by_coverage": None}

    def loop_rows(self) -> Rows:
        compared = self.results["loop"]["rows"]
        gated = "from_plain_loop" in compared[0]
        rows: Rows = [
            ["strategy", "tokens", "accuracy", f"minus the {compared[0]['name']}", *["minus the loop"] * gated]
        ]
        for place, row in enumerate(compared):
            metrics = [row["accuracy"], row["difference"] if place else None]
            metrics += [None if row["name"] == PLAIN_LOOP else row["from_plain_loop"]] if gated else []
            cells = (metric_cell(each, with_count=False) for each in metrics)
            rows.append([row["name"], number(row["tokens"]["value"], ",.0f"), *cells])
        return rows

    def variant_rows(self) -> Rows:
        variants = self.results["loop"]["variants"]

        def listed(counts: dict[str, int]) -> str:
            return ", ".join(f"{count} {name}" for name, count in counts.items()) or "-"

        return [
            ["", *variants],
            ["Outcomes", *(listed(each["outcomes"]) for each in variants.values())],
            ["Accuracy when accepted", *(metric_cell(each["accepted"]) for each in variants.values())],
            ["Verdicts", *(listed(each["verdicts"]) for each in variants.values())],
            *parsed_rows([each["replies"] for each in variants.values()]),
        ]

    def checker_rows(self) -> Rows:
        """Empty if no verdict could be read."""
        rows: Rows = [
            [
                each["name"],
                *(metric_cell(metric, with_count=False) for metric in (each["precision"], each["recall"], each["auc"])),
            ]
            for each in self.results["loop"].get("checkers", ())
        ]
        return rows and [["checker", "precision", "recall", "AUC"], *rows]

    def _plot(self) -> np.ndarray:
        rows = self.results["loop"]["rows"]
        axes = panels(1, 2, 4, 0.34 * len(rows) + 0.3, sharey=True, width_ratios=(3, 2))
        for place, row in enumerate(rows):
            colour, marker = _MARKS[row["kind"]]
            value, *bounds = Interval.read(row["accuracy"]).numbers()
            axes[0, 0].plot(value, place, marker, color=colour, clip_on=False)
            axes[0, 0].plot(bounds, [place] * 2, color=colour, linewidth=1.2)
            axes[0, 1].barh(place, row["tokens"]["value"], 0.5, color=colour)
        axes[0, 0].set_yticks(range(len(rows)), [short(row["name"], 34) for row in rows])
        axes[0, 0].set(xlabel="accuracy, with its 95% interval", xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
        axes[0, 1].set_xlabel("tokens sampled for a problem")
        return axes
