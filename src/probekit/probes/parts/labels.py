"""From a user's column to each trace's wrong step, or its spans. What does not fit is refused, or counted."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

from probekit.core.errors import ProbekitError
from probekit.data.labels import class_of, read_part_labels
from probekit.data.parts import PartFacts, is_span, part_label
from probekit.data.quotes import Span, find_quote, trimmed
from probekit.probes.labels import find_column
from probekit.probes.options import StudyOptions
from probekit.probes.results import ProbedLabel

Cells = Mapping[str, Any]  # of one trace, by column
Key = tuple[str, str]  # a trace's set, and its id
Cause = Literal["unlabelled", "mismatched", "unquoted"]  # for which a trace is left out
_SAYS_WRONG = re.compile("err|wrong|mistake|incorrect|invalid|halluc|fault|flaw|bad", re.IGNORECASE)
_RIGHT, _WRONG = {"true", "+1", "+", "correct", "right", "good"}, {"false", "-1", "-", "incorrect", "wrong", "bad"}
_FOUND = {
    "repeated": "occur more than once, and are marked each time",
    "loose": "match only in their letters and digits",
    "by_line": "match only line by line",
    "absent": "are not in their response",
}


def cells_of(columns: Cells, facts: PartFacts | None) -> Cells:
    return {**{name: cell for name, cell in columns.items() if cell is not None}, **(facts or {}).get("cells", {})}


class PartLabels(ABC):
    """Making one checks all that can be told from the cells alone."""

    usual_columns: ClassVar[tuple[str, ...]]
    expected: ClassVar[str]  # what a cell must be
    positive: tuple[str, ...] = ()

    def __init__(self, options: StudyOptions, traces: Mapping[Key, Cells]) -> None:
        self._unit = options.unit
        wanted = [options.label_column] if options.label_column else self.usual_columns
        if options.labels:
            self.column, by_id = read_part_labels(options.labels, wanted)
            if shared := [
                name for name, count in Counter(key[1] for key in traces).items() if count > 1 and name in by_id
            ]:
                raise ProbekitError(
                    f"The id {shared[0]!r} is in several sets, so its label is ambiguous. Make it unique."
                )
            self.cells = {key: by_id[key[1]] for key in traces if key[1] in by_id}
            if not self.cells:
                raise ProbekitError("No id in --labels is one of the traces'. Take them from store.traces.")
        else:
            names = list(dict.fromkeys(name for cells in traces.values() for name in cells))
            found = next(filter(None, (find_column(each, names) for each in wanted)), None)
            if found is None:
                raise ProbekitError(
                    f"No trace has {self.expected} in {wanted[0]!r}. Give --label-column one of: "
                    f"{', '.join(names) or 'none'}; or give --labels. To add a column to a store, extract again."
                )
            self.column = found
            self.cells = {key: part_label(cells[found]) for key, cells in traces.items() if found in cells}
        for (_, name), cell in self.cells.items():
            if cell is not None and not self.fits(cell):
                raise ProbekitError(
                    f"With --unit {options.unit}, a label is {self.expected}, but {self.column!r} of trace {name} is "
                    f"{cell!r:.60}. Name another column with --label-column."
                )

    @property
    def label(self) -> ProbedLabel:
        return {"column": self.column, "positive": list(self.positive), "unit": self._unit}

    @abstractmethod
    def fits(self, cell: Any) -> bool: ...

    @abstractmethod
    def notes(self) -> Iterator[str]:
        """How the cells were read, once they all have been."""


class StepLabels(PartLabels):
    usual_columns = ("label", "labels", "step_labels", "mistake_index")
    expected = "a list with a value for each step, or the first wrong step's number"

    def __init__(self, options: StudyOptions, traces: Mapping[Key, Cells]) -> None:
        super().__init__(options, traces)
        lists = [cell for cell in self.cells.values() if isinstance(cell, list)]
        values = {class_of(str(item)) for cell in lists for item in cell if item is not None}
        self._has_lists, self._wrong = bool(lists), set(map(class_of, options.positive or ()))
        is_plain = values <= _RIGHT | _WRONG and len(values & _WRONG) < 2 and not _SAYS_WRONG.search(self.column)
        if self._wrong - values or (lists and not self._wrong and not is_plain):
            raise ProbekitError(
                f"The lists in {self.column!r} hold {', '.join(sorted(values)[:8]) or 'nothing'}. Name the values that "
                "mark a wrong step with --positive, which a step's number does not take."
            )
        self._wrong = self._wrong or values & _WRONG
        self.positive = tuple(sorted(self._wrong))

    def fits(self, cell: Any) -> bool:
        if isinstance(cell, list):
            return not any(isinstance(item, list) for item in cell)
        return bool(re.fullmatch(r"(-1|\d+)(\.0)?", str(cell).strip()))

    def first_wrong(self, key: Key, steps: int, facts: PartFacts) -> int | Cause:
        """Of a trace with this many stored steps; -1 if none is wrong."""
        cell = self.cells.get(key)
        if key not in self.cells or (cell is None and self._has_lists):
            return "unlabelled"
        if facts.get("steps", steps) != steps:
            return "mismatched"
        if not isinstance(cell, list):
            first = -1 if cell is None else int(float(cell))
            is_unclear = first >= 0 and facts.get("start") and "steps" not in facts  # whether its thinking counts
            return first if first < steps and not is_unclear else "mismatched"
        first = next((step for step, item in enumerate(cell) if class_of(str(item)) in self._wrong), -1)
        # Labels may stop at a wrong step. But only their number can show that they are of the paragraphs.
        if len(cell) != steps and not (len(cell) < steps and first >= 0 and "steps" in facts):
            return "mismatched"
        return "unlabelled" if None in (cell if first < 0 else cell[:first]) else first

    @property
    def may_count_from_one(self) -> bool:
        return not self._has_lists and all(cell is None or float(cell) for cell in self.cells.values())

    def notes(self) -> Iterator[str]:
        if self._has_lists:
            yield f"A step is wrong where {self.column!r} has {' or '.join(self.positive)}; --positive changes that."


class SpanLabels(PartLabels):
    usual_columns = ("hallucination_spans", "labels", "label")
    expected = "a list of quotes or of [start, end] characters"

    def __init__(self, options: StudyOptions, traces: Mapping[Key, Cells]) -> None:
        super().__init__(options, traces)
        self.quotes = Counter[str]()  # by how they were found
        if options.positive:
            raise ProbekitError("With --unit token, the tokens in a span are the positive ones. Leave --positive out.")

    def fits(self, cell: Any) -> bool:
        return isinstance(cell, list) and all(isinstance(item, str | None) or is_span(item) for item in cell)

    def spans(self, key: Key, text: str, facts: PartFacts, turns: int = 0) -> list[Span] | Cause:
        """In the stored response. With several `turns`, nothing says whose characters are counted."""
        cell, start = self.cells.get(key), facts.get("start", 0)
        if cell is None:
            return "unlabelled"
        response, given = text[start:], [(item[0], item[1]) for item in cell if is_span(item)]
        if start < 0 or (given and turns > 1) or not all(0 <= first < end <= len(response) for first, end in given):
            return "mismatched"
        found = [find_quote(item, response) for item in cell if isinstance(item, str)]
        self.quotes.update(each.how for each in found)
        if not all(each.spans for each in found):
            return "unquoted"
        spans = (trimmed(span, response) for span in (*given, *(span for each in found for span in each.spans)))
        return [(first + start, end + start) for first, end in spans if first < end]

    def notes(self) -> Iterator[str]:
        if odd := [f"{self.quotes[how]} {what}" for how, what in _FOUND.items() if self.quotes[how]]:
            yield f"Of {self.quotes.total()} quoted spans, {'; '.join(odd)}."


LABELS: dict[str, type[StepLabels | SpanLabels]] = {"step": StepLabels, "token": SpanLabels}
