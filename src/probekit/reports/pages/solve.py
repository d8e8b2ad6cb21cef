"""The totals, tables and figures of `solve`."""

from functools import cached_property, partial
from pathlib import Path

import numpy as np

from probekit.core.files import read_json
from probekit.core.results import VIEWER
from probekit.core.vocabulary import LOOP
from probekit.inference.solving.results import (
    Performance,
    SolveResults,
    SolveTotals,
    StrategyComparison,
    performance_of,
)
from probekit.reports import style, viewer
from probekit.reports.page import Figures, Finding, Page, Tables, measurement
from probekit.reports.style import BLUE, GREY, RED, error_line, explain, legend_below, panels
from probekit.reports.wording import MORE_PROBLEMS, Parts, Rows, bracketed, counted, number, signed, with_unjudged

_CERTAINTY_NAMES = {"assurance": "agreement weighted by the probe", "agreement": "agreement alone"}


def strategy_name(name: str) -> str:
    return "pass@N (oracle)" if name == "pass@N" else name


def totals(results: SolveTotals) -> list[str]:
    options = results["options"]
    how = options["strategy"] + (f" with {options['stop']}" if options.get("stop") else "")
    how = "The loop" if how == LOOP else how
    cost = f"{results['tokens'] / results['problems']:,.0f} tokens a problem"
    lines = [f"{how} answered {results['answered']} of {results['problems']} problems, at {cost}."]
    if chosen := results["chosen"]:
        judged, unjudged = results["graded"] - chosen.get("unjudged", 0), chosen.get("unjudged")
        besides = f", leaving out {unjudged} whose answer could not be judged" if unjudged else ""
        lines.append(f"Its accuracy on {judged} is {bracketed(performance_of(chosen)[0])}{besides}.")
    if seen := results.get("trained_on"):
        lines.append(f"The {seen} that trained the probe are left out of every figure.")
    return lines


def strategy_rows(results: SolveResults, comparison: StrategyComparison) -> Rows:
    rows: Rows = [["strategy", "samples", *_performance_header(results)]]
    for each in comparison["strategies"]:
        point = each["points"][-1]
        rows.append([strategy_name(each["name"]), point["samples"], *_performance_cells(point)])
    return rows


def rule_rows(results: SolveResults) -> Rows:
    rows: Rows = [
        ["rule", "threshold", "losses in calibration", "losses here", "answered", *_performance_header(results)]
    ]
    for rule in results["rules"]:
        threshold, here = rule["threshold"], rule["measured"]
        losses = [
            "-" if not each or each["losses"] is None else f"{each['losses']} of {each['trials']}"
            for each in (rule["calibration"], here)
        ]
        cells = [number(here["coverage"], ".0%"), *_performance_cells(here)] if here else ["-"] * 4
        rows.append([rule["name"], "none" if threshold is None else number(threshold, "g"), *losses, *cells])
    return rows


def _performance_header(results: SolveResults) -> list[str]:
    return ["tokens", "accuracy", f"minus majority of {results['options']['samples']}"]


def _performance_cells(point: Performance) -> list[str]:
    accuracy, tokens, gap = performance_of(point)
    difference = "-" if gap.value is None else signed(gap)
    return [number(tokens.value, ",.0f"), with_unjudged(bracketed(accuracy), point), difference]


def plot_accuracy_by_tokens(results: SolveResults, comparison: StrategyComparison) -> np.ndarray:
    axes = panels(1, 1, 7, 4.2)
    curves = [(strategy_name(each["name"]), each["name"], each["points"]) for each in comparison["strategies"]]
    elsewhere = "" if comparison["on"] == "problems" else " (on the other problems)"
    for rule in results["rules"]:
        if rule["name"] in style.STRATEGIES and rule["threshold"] is not None and rule["measured"]:
            label = f"{results['options']['strategy']} + {rule['name']}{elsewhere}"
            curves.append((label, rule["name"], [rule["measured"]]))
    for place, (label, name, points) in enumerate(curves):
        # Strategies share their token counts, so each is moved a little aside.
        aside = 1.012 ** (place - len(comparison["strategies"]) / 2) if place < len(comparison["strategies"]) else 1
        options = {"label": label, "linestyle": "--" if name == "pass@N" else "-" if len(points) > 1 else ""}
        line = [(tokens.numbers()[0] * aside, accuracy) for accuracy, tokens, _ in map(performance_of, points)]
        error_line(axes[0, 0], line, *style.STRATEGIES[name], **options)
    axes[0, 0].set(xlabel="tokens sampled for a problem", ylabel="accuracy, with its 95% interval", xlim=(0, None))
    axes[0, 0].figure.legend(loc="outside lower center", ncols=3)
    return axes


def plot_risk_by_coverage(results: SolveResults, comparison: StrategyComparison) -> np.ndarray:
    axes = panels(1, 1, 6, 3.4)
    panel = axes[0, 0]
    for curve, colour in zip(comparison["risk_by_coverage"][::-1], (GREY, BLUE), strict=False):
        if points := curve["points"]:
            coverage, risk, low, high = np.transpose([(p["coverage"], p["risk"], *p["risk_ci"]) for p in points])
            panel.plot(coverage, risk, "o-", color=colour, markersize=3, label=_CERTAINTY_NAMES[curve["name"]])
            panel.fill_between(coverage, low, high, color=colour, alpha=0.13, lw=0)
    if not panel.lines:
        explain(panel, "Undefined: no problem has an answer.")
    elif any(rule["name"] == "abstain" for rule in results["rules"]):
        panel.axhline(results["options"]["risk"], color=RED, linewidth=0.8, linestyle=":", label="tolerated by abstain")
    panel.set(xlim=(0, 1.01), ylim=(-0.02, 1.02), xlabel="coverage: share of problems answered")
    panel.set_ylabel("risk: share of those answered wrong")
    legend_below(axes)
    return axes


class SolvePage(Page[SolveResults]):
    template = Path(__file__).with_name("solve.html")

    def finding(self) -> Finding:
        details, comparison = totals(self.results), self.results["comparison"]
        if not comparison:
            advice = (
                "read `solutions.jsonl`. To compare strategies, give new problems with references, and no `--stop`."
            )
            return Finding(
                f"{self.results['answered']:,} of {counted(self.results['problems'], 'problem')} got an answer",
                details,
                advice,
            )
        last = {each["name"]: performance_of(each["points"][-1]) for each in comparison["strategies"]}
        last.pop("pass@N", None)
        # Each accuracy leaves out its own unjudged answers, so the paired difference must agree.
        ahead = [each for each in last if each == "majority" or (last[each][2].value or 0) > 0]
        name = max(ahead, key=lambda each: (last[each][0].value or 0, each == "majority"))
        accuracy, _, gap = last[name]
        if accuracy.value is None:
            return Finding("No answer could be judged", details, "check the references, or give `--judge`.")
        if name == "majority":
            headline = f"No strategy beat a majority vote, whose accuracy is {bracketed(accuracy)}"
            return Finding(headline, details, "use `--strategy majority`, which needs no probe.")
        clear = gap.sign(among=len(last) - 1) > 0
        lead = f"It leads a majority vote by {signed(gap)}, which {'is clear' if clear else 'may be chance'}."
        use = "sample once, with `--samples 1`." if name == "pass@1" else f"use `--strategy {name}`."
        headline = f"{name} is the most accurate strategy, at {bracketed(accuracy)}"
        return Finding(headline, [lead, *details], use if clear else MORE_PROBLEMS)

    def tables(self) -> Tables:
        comparison = self.results["comparison"]
        strategies = [
            measurement(point, strategy=each["name"], samples=point["samples"])
            for each in (comparison["strategies"] if comparison else ())
            for point in each["points"]
        ]
        rules = [
            measurement(rule["measured"], "coverage", rule=rule["name"], threshold=rule["threshold"])
            for rule in self.results["rules"]
            if rule["measured"]
        ]
        return {"strategies": strategies, "rules": rules}

    def figures(self) -> Figures:
        comparison = self.results["comparison"]
        plots = {"accuracy_by_tokens": plot_accuracy_by_tokens, "risk_by_coverage": plot_risk_by_coverage}
        return {name: partial(plot, self.results, comparison) if comparison else None for name, plot in plots.items()}

    def summary(self) -> Parts:
        parts: Parts = [*totals(self.results)]
        if comparison := self.results["comparison"]:
            kind = "calibration problems" if comparison["on"] == "calibration" else "problems"
            parts += ["", f"On the {comparison['problems']} {kind}:", strategy_rows(self.results, comparison)]
        return parts + (["", rule_rows(self.results)] if self.results["rules"] else [])

    @cached_property
    def traces(self) -> list[viewer.TracePanel]:
        return viewer.sample_panels(read_json(self.folder / VIEWER)["traces"])

    strategy_rows, rule_rows = staticmethod(strategy_rows), staticmethod(rule_rows)
