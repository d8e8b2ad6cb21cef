"""The sentences and tables of `solve` and its reasoning loop, for the page and the terminal alike."""

from probekit.core.vocabulary import LOOP
from probekit.reporting.eval_tables import metric_cell, parsed_rows
from probekit.reporting.wording import Parts, Rows, bracketed, number, signed
from probekit.solving.results import (
    LoopResults,
    Performance,
    SolveResults,
    SolveTotals,
    StrategyComparison,
    performance_of,
)


def strategy_name(name: str) -> str:
    return "pass@N (oracle)" if name == "pass@N" else name


def totals(results: SolveTotals) -> list[str]:
    options = results["options"]
    how = options["strategy"] + (f" with {options['stop']}" if options.get("stop") else "")
    how = "The loop" if how == LOOP else how
    cost = f"{results['tokens'] / results['problems']:,.0f} tokens a problem"
    lines = [f"{how} answered {results['answered']} of {results['problems']} problems, at {cost}."]
    if chosen := results["chosen"]:
        lines.append(f"Its accuracy on {results['graded']} is {bracketed(performance_of(chosen)[0])}.")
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
        cells = [f"{here['coverage']:.0%}", *_performance_cells(here)] if here else ["-"] * 4
        rows.append([rule["name"], "none" if threshold is None else f"{threshold:g}", *losses, *cells])
    return rows


def _performance_header(results: SolveResults) -> list[str]:
    return ["tokens", "accuracy", f"minus majority of {results['options']['samples']}"]


def _performance_cells(point: Performance) -> list[str]:
    accuracy, tokens, gap = performance_of(point)
    return [number(tokens.value, ",.0f"), bracketed(accuracy), "-" if gap.value is None else signed(gap)]


def solve_summary(results: SolveResults) -> Parts:
    parts: Parts = [*totals(results)]
    if comparison := results["comparison"]:
        kind = "calibration problems" if comparison["on"] == "calibration" else "problems"
        parts += ["", f"On the {comparison['problems']} {kind}:", strategy_rows(results, comparison)]
    return parts + (["", rule_rows(results)] if results["rules"] else [])


def loop_rows(results: LoopResults) -> Rows:
    compared = results["loop"]["rows"]
    rows: Rows = [["strategy", "tokens", "accuracy", f"minus the {compared[0]['name']}"]]
    for place, row in enumerate(compared):
        cells = (
            metric_cell(each, with_count=False) for each in (row["accuracy"], row["difference"] if place else None)
        )
        rows.append([row["name"], number(row["tokens"]["value"], ",.0f"), *cells])
    return rows


def variant_rows(results: LoopResults) -> Rows:
    variants = results["loop"]["variants"]

    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{count} {name}" for name, count in counts.items()) or "-"

    return [
        ["", *variants],
        ["Outcomes", *(listed(each["outcomes"]) for each in variants.values())],
        ["Accuracy when accepted", *(metric_cell(each["accepted"]) for each in variants.values())],
        ["Verdicts", *(listed(each["verdicts"]) for each in variants.values())],
        *parsed_rows([each["replies"] for each in variants.values()]),
    ]


def loop_summary(results: LoopResults) -> Parts:
    compared: Parts = ["", loop_rows(results)] if results["graded"] else []
    return [*totals(results), *compared, "", variant_rows(results)]
