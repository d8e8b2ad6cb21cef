"""What a trace says of the parts of its response: the steps that it lists, and cells that may label steps or spans."""

from contextlib import suppress
from typing import Any, TypedDict

from probekit.data.columns import parse_literal
from probekit.data.context import cell_text
from probekit.data.problems import ALIASES
from probekit.data.records import follow
from probekit.data.steps import BLANK_LINE
from probekit.data.traces import Trace

_MOST_ITEMS, _SPARE_CHARACTERS = 2000, 500  # of a list that a store keeps; quotes may also be twice the response
_NEVER_LABELS = ("steps", ALIASES)


class PartFacts(TypedDict, total=False):
    """As a store keeps them."""

    steps: int  # how many it lists
    step_ends: list[int]  # their characters in the stored response, if it is made of them
    start: int  # of its own response in the stored one, if that is not 0; -1 if it is not in there
    cells: dict[str, list[Any] | None]  # its lists, and its nulls, which may say that no step is wrong


def step_texts(steps: list[Any]) -> list[str]:
    """One that is an object may hold its label beside its text."""
    return [cell_text(follow(step, "step") if isinstance(follow(step, "step"), str) else step) for step in steps]


def listed_step_ends(trace: Trace, text: str) -> list[int]:
    """Where in `text` each step ends, with any blank line after it. Empty if they are not its own."""
    steps, place, ends = trace.extra.get("steps"), text.rfind(trace.response), []
    for step in step_texts(steps) if isinstance(steps, list) and place >= 0 else ():
        start = text.find(step, place)
        if start < 0 or text[place:start].strip():
            return []
        place = start + len(step)
        ends.append(blank.end() if place and (blank := BLANK_LINE.match(text, place - 1)) else place)
    return [] if text[place:].strip() else ends


def part_facts(trace: Trace, text: str) -> PartFacts | None:
    """`text` is its response as it is stored."""
    facts, steps, cells = PartFacts(), trace.extra.get("steps"), dict(trace.extra)
    if isinstance(steps, list):
        facts |= {"steps": len(steps), "step_ends": listed_step_ends(trace, text)}
        keys = dict.fromkeys(key for step in steps if isinstance(step, dict) for key in step)
        cells |= {f"steps.{key}": [follow(step, key) for step in steps] for key in keys if key not in ("step", "text")}
    if start := text.rfind(trace.response) if trace.response else 0:
        facts["start"] = start
    found = {name: part_label(cell) for name, cell in cells.items() if name not in _NEVER_LABELS}
    room = 2 * len(text) + _SPARE_CHARACTERS
    if kept := {name: cell for name, cell in found.items() if cell is None or _could_label_parts(cell, room)}:
        facts["cells"] = kept
    return facts or None


def part_label(cell: Any) -> Any:
    """Any cell, with a list that a CSV file holds as text read, a span as [start, end], and an empty cell as None."""
    if isinstance(cell, str) and cell.strip()[:1] + cell.strip()[-1:] == "[]":
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            cell = parse_literal(cell.strip())
    if isinstance(cell, list):
        return [[follow(x, "start"), follow(x, "end")] if isinstance(x, dict) else _or_none(x) for x in cell]
    return _or_none(cell)


def _or_none(cell: Any) -> Any:
    return None if cell != cell or (isinstance(cell, str) and not cell.strip()) else cell


def is_span(item: Any) -> bool:
    return isinstance(item, list) and list(map(type, item)) == [int, int]


def _could_label_parts(cell: Any, room: int) -> bool:
    if not isinstance(cell, list) or len(cell) > _MOST_ITEMS:
        return False
    fits = all(isinstance(item, str | None) or item in (-1, 0, 1) or is_span(item) for item in cell)
    return fits and sum(len(item) for item in cell if isinstance(item, str)) <= room
