"""The tables of labels in a store of version 1, which listed only what had changed, and not its source.

Up to version 2, the `steps` pool had at most 16 paragraphs' last tokens, and no `step_rule` was recorded. The others
cannot be made up, so such values are read as they are until `extract` replaces them.
"""

from collections.abc import Mapping
from typing import Any

_ADDED_LATER: dict[str, Any] = {"sampling": [], "source": {}, "left_out": [], "standard": [], "settings": {}}


def upgraded_tables(tables: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """By name and in order, the tables' attributes, where `rows` holds their rows by id.

    One that names no `current` tables corrects the rows of earlier ones, and its other rows come after theirs.
    """
    result: dict[str, dict[str, Any]] = {}
    current: list[str] = []
    for name in sorted(tables):
        table = result[name] = _ADDED_LATER | dict(tables[name])
        if "current" not in table:
            for earlier in (result[each] for each in current if each in result):
                corrected = earlier["rows"].keys() & table["rows"].keys()
                earlier["rows"] |= {trace: table["rows"].pop(trace) for trace in corrected}
                earlier["sampling"] = earlier["sampling"] + (table["sampling"] if corrected else [])
            table["current"] = [*current, name] if table["rows"] else current
        current = table["current"]
    return result
