"""The page of `solve`, after a vote."""

from functools import cached_property, partial
from pathlib import Path

import numpy as np

from probekit.core.files import read_json
from probekit.core.stats.intervals import Interval
from probekit.core.vocabulary import LOOP
from probekit.inference.solving.results import Performance, Rule, SolveResults, SolveTotals, StrategyComparison
from probekit.reports.page import Figures, Finding, Page, Tables, measurement
from probekit.reports.style import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY, error_line, explain, legend_below, panels
from probekit.reports.viewer import TraceViewer, sample_viewer
from probekit.reports.wording import (
    MORE_PROBLEMS,
    Rows,
    bracketed,
    counted,
    listed,
    number,
    signed,
    with_unjudged,
)
from probekit.store.results import VIEWER

_ORACLE = "pass@N"
_TIE = 1e-9
_CERTAINTY_NAMES = {"assurance": "agreement weighted by the probe", "agreement": "agreement alone"}
_MARKS = {
    "pass@1": ("black", "*"),
    "majority": (GREY, "o"),
    "best-of-n": (SKY, "^"),
    "probe-weighted": (BLUE, "s"),
    "confidence-weighted": (ORANGE, "v"),
    "confidence-filtered": (PINK, "D"),
    _ORACLE: ("black", "."),
    "abandon": (RED, "X"),
    "settle": (GREEN, "P"),
    "fixed": (GREEN, "d"),
    "think": (RED, "h"),
}


class SolvePage(Page[SolveResults]):
    template = Path(__file__).with_name("solve.html")

    def finding(self) -> Finding:
        results, details = self.results, totals(self.results)
        comparison, stop = results["comparison"], results["options"].get("stop")
        if not results["answered"] and stop not in ("abstain", "abandon"):
            return unanswered(details)
        if stop != "abstain" and any(
            each["name"] == stop and each["threshold"] is not None for each in results["rules"]
        ):
            return self._stopped(details)
        if not comparison:
            headline = f"{results['answered']:,} of {counted(results['problems'], 'problem')} got an answer"
            advice = "To compare strategies, give new problems with references, and no `--stop`."
            return Finding(headline, details, f"read `solutions.jsonl`. {advice}")
        last = {each["name"]: each["points"][-1] for each in comparison["strategies"]}
        if last.pop(_ORACLE)["accuracy"] == 0:
            return none_right(details)
        # Each accuracy leaves out its own unjudged answers, so the paired difference must agree.
        ahead = [name for name, point in last.items() if name == "majority" or (point.get("difference") or 0) > _TIE]
        name = max(ahead, key=lambda each: (last[each]["accuracy"] or 0, each in ("pass@1", "majority")))
        accuracy, gap = Interval.read(last[name], "accuracy"), Interval.read(last[name], "difference")
        if accuracy.value is None:
            return Finding("No answer could be judged", details, "check the references, or give `--judge`.")
        tied = [each for each, point in last.items() if abs((point["accuracy"] or 0) - accuracy.value) <= _TIE]
        others = [each for each in tied if each != name]
        cost = f"It takes {last[name]['tokens']:,.0f} tokens a problem"
        if name != "pass@1":
            single = bracketed(Interval.read(last["pass@1"], "accuracy"))
            cost += f"; one sample takes {last['pass@1']['tokens']:,.0f}, for an accuracy of {single}"
        elsewhere = [f"That is on the {comparison['problems']:,} calibration problems."] * (
            comparison["on"] != "problems"
        )
        details = [f"{cost}.", *elsewhere, *details]
        advice = "sample once, with `--samples 1`." if "pass@1" in tied else f"use `--strategy {name}`."
        if name == "majority":
            ties = [f"It ties with {listed(others, 6)}."] if others else []
            headline = f"No strategy beat a majority vote, whose accuracy is {bracketed(accuracy)}"
            return Finding(headline, [*ties, *details], advice)
        claim = f"{listed(tied)} tie as the most accurate" if others else f"{name} is the most accurate strategy"
        headline = f"{claim}, at {bracketed(accuracy)}"
        lead = f"{name if others else 'It'} leads a majority vote by {signed(gap)}"
        if gap.sign(among=len(last) - 1) <= 0:
            details = [f"{lead}, which may be chance.", *details]
            return Finding(f"{headline}, though not clearly", details, MORE_PROBLEMS, "more problems")
        return Finding(headline, [f"{lead}, which is clear.", *details], advice)

    def _stopped(self, details: list[str]) -> Finding:
        """Samples that were stopped do not show what whole ones would cost. Those of other problems give an idea."""
        results = self.results
        options, comparison = results["options"], results["comparison"]
        tokens = results["tokens"] / results["problems"]
        headline = f"With `--stop {options['stop']}`, a problem took {tokens:,.0f} tokens"
        if comparison:
            whole = next(each["points"][-1] for each in comparison["strategies"] if each["name"] == options["strategy"])
            others = counted(comparison["problems"], "calibration problem")
            headline += f", where whole samples of {others} took {whole['tokens']:,.0f}"
            details = [
                *details,
                f"The accuracy of those whole samples is {bracketed(Interval.read(whole, 'accuracy'))}.",
            ]
        return Finding(headline, details, "read `solutions.jsonl`. To compare on the same problems, drop `--stop`.")

    def tables(self) -> Tables:
        comparison = self.results["comparison"]
        strategies = [
            measurement(point, strategy=each["name"], samples=point["samples"])
            for each in (comparison["strategies"] if comparison else ())
            for point in each["points"]
        ]
        rules = [
            measurement(rule["measured"], "coverage", rule=rule["name"], threshold=rule["threshold"])
            for rule in _with_rivals(self.results)
            if rule["measured"]
        ]
        return {"strategies": strategies, "rules": rules}

    def figures(self) -> Figures:
        comparison = self.results["comparison"]
        plots = {"accuracy_by_tokens": _plot_accuracy_by_tokens, "risk_by_coverage": _plot_risk_by_coverage}
        return {name: partial(plot, self.results, comparison) if comparison else None for name, plot in plots.items()}

    def strategy_rows(self, comparison: StrategyComparison) -> Rows:
        rows: Rows = [["strategy", "samples", *self._performance_header()]]
        for each in comparison["strategies"]:
            point = each["points"][-1]
            rows.append([_strategy_name(each["name"]), point["samples"], *_performance_cells(point)])
        return rows

    def rule_rows(self) -> Rows:
        header = ["rule", "threshold", "losses in calibration", "losses here", "answered"]
        rows: Rows = [[*header, *self._performance_header()]]
        for rule in _with_rivals(self.results):
            threshold, here = rule["threshold"], rule["measured"]
            losses = [
                "-" if not each or each["losses"] is None else f"{each['losses']} of {each['trials']}"
                for each in (rule["calibration"], here)
            ]
            cells = [number(here["coverage"], ".0%"), *_performance_cells(here)] if here else ["-"] * 4
            rows.append([rule["name"], "none" if threshold is None else number(threshold, "g"), *losses, *cells])
        return rows

    def _performance_header(self) -> list[str]:
        return ["tokens", "accuracy", f"minus majority of {self.results['options']['samples']}"]

    @cached_property
    def viewer(self) -> TraceViewer:
        return sample_viewer(read_json(self.folder / VIEWER)["traces"])


def unanswered(details: list[str]) -> Finding:
    advice = "see in `samples/` whether the responses were cut off, and if so raise `--max-new-tokens`."
    return Finding("No response gave an answer, so there is nothing to compare", details, advice, "more tokens")


def none_right(details: list[str]) -> Finding:
    advice = "check the references in `solutions.jsonl`, or give easier problems."
    return Finding("No answer was right, so no strategy can differ from another", details, advice)


def totals(results: SolveTotals) -> list[str]:
    options, chosen = results["options"], results["chosen"]
    how = options["strategy"] + (f" with {options['stop']}" if options.get("stop") else "")
    how = "The loop" if how == LOOP else how
    cost = f"{results['tokens'] / results['problems']:,.0f} tokens a problem"
    lines = [f"{how} answered {results['answered']} of {results['problems']} problems, at {cost}."]
    if chosen:
        unjudged, accuracy = chosen.get("unjudged", 0), bracketed(Interval.read(chosen, "accuracy"))
        besides = f", leaving out {unjudged} whose answer could not be judged" if unjudged else ""
        lines.append(f"Its accuracy on {results['graded'] - unjudged} is {accuracy}{besides}.")
    if results.get("trained_on"):
        lines.append(f"The {results['trained_on']} that trained the probe are left out of every figure.")
    return lines


def _with_rivals(results: SolveResults) -> list[Rule]:
    return [each for rule in results["rules"] for each in (rule, rule.get("rival")) if each]


def _strategy_name(name: str) -> str:
    return f"{name} (oracle)" if name == _ORACLE else name


def _performance_cells(point: Performance) -> list[str]:
    accuracy, gap = bracketed(Interval.read(point, "accuracy")), Interval.read(point, "difference")
    return [number(point["tokens"], ",.0f"), with_unjudged(accuracy, point), "-" if gap.value is None else signed(gap)]


def _plot_accuracy_by_tokens(results: SolveResults, comparison: StrategyComparison) -> np.ndarray:
    axes = panels(1, 1, 7, 4.2)
    curves = [(_strategy_name(each["name"]), each["name"], each["points"]) for each in comparison["strategies"]]
    elsewhere = "" if comparison["on"] == "problems" else " (on the other problems)"
    for rule in _with_rivals(results):
        if rule["name"] in _MARKS and rule["threshold"] is not None and rule["measured"]:
            label = f"{results['options']['strategy']} + {rule['name']}{elsewhere}"
            curves.append((label, rule["name"], [rule["measured"]]))
    for place, (label, name, points) in enumerate(curves):
        # Strategies share their token counts, so each is moved a little aside.
        aside = 1.012 ** (place - len(comparison["strategies"]) / 2) if place < len(comparison["strategies"]) else 1
        options = {"label": label, "linestyle": "--" if name == _ORACLE else "-" if len(points) > 1 else ""}
        line = [((each["tokens"] or 0) * aside, Interval.read(each, "accuracy")) for each in points]
        error_line(axes[0, 0], line, *_MARKS[name], **options)
    axes[0, 0].set(xlabel="tokens sampled for a problem", ylabel="accuracy, with its 95% interval", xlim=(0, None))
    axes[0, 0].figure.legend(loc="outside lower center", ncols=3)
    return axes


def _plot_risk_by_coverage(results: SolveResults, comparison: StrategyComparison) -> np.ndarray:
    axes = panels(1, 1, 6, 3.4)
    panel = axes[0, 0]
    for curve, colour in zip(comparison["risk_by_coverage"][::-1], (GREY, BLUE), strict=False):
        if curve["points"]:
            points = [(each["coverage"], *Interval.read(each, "risk").numbers()) for each in curve["points"]]
            coverage, risk, low, high = np.transpose(points)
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
