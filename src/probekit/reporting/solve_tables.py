"""The sentences and tables of `solve`, for the page and the terminal alike."""

from probekit.reporting.wording import Figures, Parts, difference, number


def strategy_name(name: str) -> str:
    return "pass@N (oracle)" if name == "pass@N" else name


def solve_summary(results: Figures) -> list[str]:
    options, chosen = results["options"], results["chosen"]
    how = options["strategy"] + (f" with {options['stop']}" if options["stop"] else "")
    cost = f"{results['tokens'] / results['problems']:,.0f} tokens a problem"
    lines = [f"{how} answered {results['answered']} of {results['problems']} problems, at {cost}."]
    if chosen:
        lines.append(f"Its accuracy on {results['graded']} is {number(chosen['accuracy'], chosen['accuracy_ci'])}.")
    return lines


def strategy_rows(results: Figures) -> list[list[str]]:
    rows = [["strategy", "samples", "tokens", "accuracy", f"minus majority of {results['options']['samples']}"]]
    for each in results["comparison"]["strategies"]:
        point = each["points"][-1]
        rows.append([strategy_name(each["name"]), str(point["samples"]), *_trade_cells(point)])
    return rows


def rule_rows(results: Figures) -> list[list[str]]:
    majority = f"minus majority of {results['options']['samples']}"
    rows = [["rule", "threshold", "losses in calibration", "losses here", "answered", "tokens", "accuracy", majority]]
    for rule in results["rules"]:
        threshold, here = rule["threshold"], rule["measured"]
        losses = [
            "-" if not each or each["losses"] is None else f"{each['losses']} of {each['trials']}"
            for each in (rule["calibration"], here)
        ]
        cells = [f"{here['coverage']:.0%}", *_trade_cells(here)] if here else ["-"] * 4
        rows.append([rule["name"], "none" if threshold is None else f"{threshold:g}", *losses, *cells])
    return rows


def _trade_cells(point: Figures) -> list[str]:
    gap = "-" if point["difference"] is None else difference(point)
    return [f"{point['tokens']:,.0f}", number(point["accuracy"], point["accuracy_ci"]), gap]


def view_title(trace: Figures) -> str:
    outcome = {True: "Right", False: "Wrong", None: "Not graded"}[trace["right"]]
    facts = {"answer": trace["answer"] or "none", "reference": trace["reference"]}
    facts["score"] = None if trace["score"] is None else number(trace["score"])
    listed = ", ".join(f"{name} {value[:80]}" for name, value in facts.items() if value)
    return f"{'Cut off' if trace['cut_off'] else outcome}: {listed}"


def solve_brief(results: Figures) -> Parts:
    parts: Parts = [*solve_summary(results)]
    if comparison := results["comparison"]:
        kind = "calibration problems" if comparison["on"] == "calibration" else "problems"
        parts += ["", f"On the {comparison['problems']} {kind}:", strategy_rows(results)]
    return parts + (["", rule_rows(results)] if results["rules"] else [])
