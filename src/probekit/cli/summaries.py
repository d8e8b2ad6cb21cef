"""What each command prints when it ends."""

from collections.abc import Sequence
from typing import Any

from probekit.console import printable
from probekit.reporting.paper_tables import eval_lines, loop_lines
from probekit.reporting.training import train_lines
from probekit.reporting.wording import comparison_lines, results_lines, solve_lines


def summarise(command: str, result: Any) -> str:
    if command == "extract":
        lines = [str(result.path), *_store_lines(result.describe())]
    elif command == "info":
        lines = _store_lines(result)
    elif command == "verify":
        lines = _health_lines(result)
    elif command == "compare":
        lines = comparison_lines(result)
    elif command == "solve":
        lines = loop_lines(result) if "loop" in result else solve_lines(result)
    elif command == "train":
        lines = train_lines(result)
    elif command == "eval":
        lines = eval_lines(result)
    elif command in ("probe", "run", "demo"):
        lines = results_lines(result)
    else:
        lines = [str(result)]
    return printable("\n".join(lines))


def _store_lines(store: dict[str, Any]) -> list[str]:
    rows = {
        "model": f"{store['model']} ({store['dtype']}, weights {store['weights']})",
        "traces": f"{store['traces']:,} of {store['problems']:,} problems, {store['response_tokens']:,} tokens",
        "labels": ", ".join(
            f"{store[key]:,} {key.replace('_', ' ')}" for key in ("right", "wrong", "cut_off", "unlabelled")
        ),
        "size": f"{store['bytes'] / 1e6:,.1f} MB, format version {store['format_version']}",
    }
    if store["pending_traces"]:
        rows["traces"] += f" ({store['pending_traces']:,} more are not extracted yet)"
    lines = [f"{name:<10} {text}" for name, text in rows.items()]
    for key, remark in (("signals", ""), ("unfinished_signals", " (unfinished: run extract again)")):
        grids = [(signal, grid) for signal, first in store[key].items() for grid in (first, *first.get("also", ()))]
        for signal, grid in grids:
            layers = f"layers {_ranges(grid['layers'])}; " if grid["layers"] else ""
            held = (
                f"pools {' '.join(grid['pools'])}"
                if grid["pools"]
                else "{target} span, {steps} steps".format(**store["ig"])
            )
            lines.append(f"{signal:<10} {layers}{held}{remark}")
    return lines


def _health_lines(health: dict[str, Any]) -> list[str]:
    lines = []
    for damage in health["damage"]:
        ids = damage["traces"]
        lines.append(
            f"{damage['path']} {damage['problem']}" + (f" ({len(ids)} traces, such as {ids[0]})" if ids else "")
        )
    if health["ok"]:
        lines.append(f"{health['store']} is sound: {health['traces']:,} traces in {health['parts']:,} part(s).")
        if health["pending_traces"]:
            lines.append(f"{health['pending_traces']:,} more traces are not extracted yet.")
    else:
        lines.append(f"{health['store']} is damaged. Run `probekit extract` again to mend it.")
    if unfinished := health["unfinished_parts"]:
        lines.append(f"Unfinished, and safe to delete if no job is running: {' '.join(unfinished)}")
    return lines


def _ranges(layers: Sequence[int]) -> str:
    contiguous = len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1
    return f"{layers[0]}-{layers[-1]}" if contiguous else " ".join(map(str, layers))
