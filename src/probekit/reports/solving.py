"""The totals, tables and figures of `solve`."""

import numpy as np

from probekit.core.stats.results import interval_of
from probekit.core.vocabulary import LOOP
from probekit.inference.solving.results import (
    PLAIN_LOOP,
    LoopResults,
    Performance,
    SolveResults,
    StrategyComparison,
    performance_of,
)
from probekit.reports import style
from probekit.reports.evals import metric_cell, parsed_rows, with_unjudged
from probekit.reports.style import BLUE, GREY, RED, error_line, explain, legend_below, panels
from probekit.reports.wording import Parts, Rows, bracketed, number, signed

_CERTAINTY_NAMES = {"assurance": "agreement weighted by the probe", "agreement": "agreement alone"}


def strategy_name(name: str) -> str:
    return "pass@N (oracle)" if name == "pass@N" else name


def totals(results: SolveResults | LoopResults) -> list[str]:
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


def solve_summary(results: SolveResults) -> Parts:
    parts: Parts = [*totals(results)]
    if comparison := results["comparison"]:
        kind = "calibration problems" if comparison["on"] == "calibration" else "problems"
        parts += ["", f"On the {comparison['problems']} {kind}:", strategy_rows(results, comparison)]
    return parts + (["", rule_rows(results)] if results["rules"] else [])


def loop_rows(results: LoopResults, with_matched: bool = True) -> Rows:
    compared = results["loop"]["rows"] + (results["loop"].get("matched", []) if with_matched else [])
    gated = "from_plain_loop" in compared[0]
    rows: Rows = [["strategy", "tokens", "accuracy", f"minus the {compared[0]['name']}", *["minus the loop"] * gated]]
    for place, row in enumerate(compared):
        metrics = [row["accuracy"], row["difference"] if place else None]
        metrics += [None if row["name"] == PLAIN_LOOP else row["from_plain_loop"]] if gated else []
        cells = (metric_cell(each, with_count=False) for each in metrics)
        rows.append([row["name"], number(row["tokens"]["value"], ",.0f"), *cells])
    return rows


def variant_rows(results: LoopResults, with_plans: bool = True) -> Rows:
    variants = results["loop"]["variants"]
    plans = [{"plan": each["plans"]} if with_plans and "plans" in each else {} for each in variants.values()]

    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{count} {name}" for name, count in counts.items()) or "-"

    return [
        ["", *variants],
        ["Outcomes", *(listed(each["outcomes"]) for each in variants.values())],
        ["Accuracy when accepted", *(metric_cell(each["accepted"]) for each in variants.values())],
        ["Verdicts", *(listed(each["verdicts"]) for each in variants.values())],
        *parsed_rows([own | each["replies"] for own, each in zip(plans, variants.values(), strict=True)]),
    ]


def checker_rows(results: LoopResults) -> Rows:
    """Empty if no verdict could be read."""
    rows: Rows = [
        [
            each["name"],
            *(metric_cell(metric, with_count=False) for metric in (each["precision"], each["recall"], each["auc"])),
        ]
        for each in results["loop"].get("checkers", ())
    ]
    return rows and [["checker", "precision", "recall", "AUC"], *rows]


def loop_summary(results: LoopResults) -> Parts:
    compared: Parts = ["", loop_rows(results, with_matched=bool(results["probe"]))] if results["graded"] else []
    checked: Parts = ["", rows] if results["probe"] and (rows := checker_rows(results)) else []
    return [*totals(results), *compared, *checked, "", variant_rows(results, with_plans=False)]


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


def plot_loop(results: LoopResults) -> np.ndarray:
    rows = results["loop"]["rows"]
    axes = panels(1, 2, 4, 0.3 * len(rows) + 0.3, sharey=True, width_ratios=(3, 2))
    for place, row in enumerate(rows):
        colour, marker = style.LOOP_ROWS[row["kind"]]
        value, *bounds = interval_of(row["accuracy"]).numbers()
        axes[0, 0].plot(value, place, marker, color=colour, clip_on=False)
        axes[0, 0].plot(bounds, [place] * 2, color=colour, linewidth=1.2)
        axes[0, 1].barh(place, row["tokens"]["value"], 0.5, color=colour)
    axes[0, 0].set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes[0, 0].set(xlabel="accuracy, with its 95% interval", xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
    axes[0, 1].set_xlabel("tokens sampled for a problem")
    return axes
