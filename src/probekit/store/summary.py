"""A store's description in a few lines, for a terminal or a notebook."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict, cast


class SignalInfo(TypedDict):
    layers: list[int]
    pools: list[str]
    also: NotRequired[list["SignalInfo"]]  # the pools that are held at other layers


class StoreInfo(TypedDict):
    """It holds the rest of the store's recipe too."""

    format_version: int
    model: str
    dtype: str
    weights: str
    traces: int
    pending_traces: int
    too_long: NotRequired[int]  # traces that were left out
    problems: int
    right: int
    wrong: int
    cut_off: int
    unlabelled: int
    response_tokens: int
    signals: dict[str, SignalInfo]
    unfinished_signals: dict[str, SignalInfo]
    ig: Any
    sampling: list[dict[str, Any]]
    bytes: int


def store_facts(store: StoreInfo) -> list[tuple[str, str]]:
    rows = {
        "model": f"{store['model']} ({store['dtype']}, weights {store['weights']})",
        "traces": f"{store['traces']:,} of {store['problems']:,} problems, {store['response_tokens']:,} tokens",
        "labels": "{right:,} right, {wrong:,} wrong, {cut_off:,} cut off, {unlabelled:,} unlabelled".format(**store),
        "size": f"{store['bytes'] / 1e6:,.1f} MB, format version {store['format_version']}",
    }
    if store["pending_traces"]:
        rows["traces"] += f" ({store['pending_traces']:,} more are not extracted yet)"
    if too_long := store.get("too_long"):
        rows["traces"] += f" ({too_long:,} more were too long for the model)"
    lines = list(rows.items())
    for signals, remark in ((store["signals"], ""), (store["unfinished_signals"], " (unfinished: run extract again)")):
        grids = [(signal, grid) for signal, first in signals.items() for grid in (first, *first.get("also", ()))]
        for signal, grid in grids:
            parts = {"layers": _ranges(grid["layers"]), "pools": " ".join(grid["pools"])}
            parts |= {} if grid["pools"] else cast(dict[str, Any], store.get(signal) or {})  # its options
            lines.append((signal, "; ".join(f"{name} {value}" for name, value in parts.items() if value) + remark))
    return lines


def _ranges(layers: Sequence[int]) -> str:
    contiguous = len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1
    return f"{layers[0]}-{layers[-1]}" if contiguous else " ".join(map(str, layers))
