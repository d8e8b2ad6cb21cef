"""Rows that are given in place of a file: a DataFrame, or a list."""

from collections.abc import Iterable, Mapping
from typing import Any

from probekit.core.errors import ProbekitError


class MemoryTable:
    def __init__(self, name: str, rows: Any) -> None:
        if hasattr(rows, "reset_index"):  # pandas; an index with a name, such as `id`, is a column
            frame = rows.to_frame(rows.name or "label") if rows.ndim == 1 else rows
            named = [each for each in frame.index.names if each is not None and each not in frame.columns]
            rows = (frame.reset_index(named) if named else frame).to_dict("records")
        elif isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable):
            raise ProbekitError(f"{name} takes a path, a DataFrame or a list of dicts, not {rows!r:.60}.")
        self.name, self.rows = name, list(rows)

    def __str__(self) -> str:
        return self.name
