"""A store's description in a few lines, for a terminal or a notebook."""

from collections.abc import Sequence
from typing import Any


def store_facts(store: dict[str, Any]) -> list[tuple[str, str]]:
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
    lines = list(rows.items())
    for key, remark in (("signals", ""), ("unfinished_signals", " (unfinished: run extract again)")):
        grids = [(signal, grid) for signal, first in store[key].items() for grid in (first, *first.get("also", ()))]
        for signal, grid in grids:
            layers = f"layers {_ranges(grid['layers'])}; " if grid["layers"] else ""
            held = (
                f"pools {' '.join(grid['pools'])}"
                if grid["pools"]
                else "{target} span, {steps} steps".format(**store["ig"])
            )
            lines.append((signal, f"{layers}{held}{remark}"))
    return lines


def _ranges(layers: Sequence[int]) -> str:
    contiguous = len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1
    return f"{layers[0]}-{layers[-1]}" if contiguous else " ".join(map(str, layers))
