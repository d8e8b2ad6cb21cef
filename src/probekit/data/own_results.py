"""Files in which `answer` is the model's own result, and the reference is in another column."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import NamedTuple

from probekit.data.columns import ANSWER, Columns
from probekit.data.context import cell_text
from probekit.data.records import Record, fold
from probekit.data.references import final_reference
from probekit.data.responses import PREDICTION, RESPONSE, steps_column

_EITHER = ("answer", "final_answer")  # the names that sets and models' results share
_REFERENCE = tuple(name for name in ANSWER if name not in (*_EITHER, "solution"))
_ROWS_LOOKED_AT = 500
_MANY = 20
_LONGEST = 100  # characters of an answer, in a column whose name may also mean a passage


class _Comparison(NamedTuple):
    column: str
    reference: str  # the other column
    agrees: bool
    is_in_response: bool


def without_own_results(rows: Iterable[Record], response_column: str | None = None) -> Iterator[Record]:
    """A column of the model's own results gets the prefix `source_`, so that it is not taken for the reference."""
    for _, rest in groupby(rows, lambda row: row.path):
        compared = ((row, _compare(row, response_column)) for row in rest)
        first = next(compared)
        start = [first, *islice(compared, _ROWS_LOOKED_AT if _both(first[0]) else 0)]
        is_own = _is_own(first[0], [each for _, each in start if each])
        for row, comparison in chain(start, compared):
            if comparison and (is_own or (is_own is None and not comparison.agrees and comparison.is_in_response)):
                own = {each for name in _EITHER if (each := Columns(row).find(name))}
                yield replace(row, cells={f"source_{k}" if k in own else k: cell for k, cell in row.cells.items()})
            else:
                yield row


def _is_own(row: Record, comparisons: Sequence[_Comparison]) -> bool | None:
    """It is, if it follows the response where the two columns differ. None if they do not differ."""
    differing = [each for each in comparisons if not each.agrees]
    if not differing:
        return None
    share = sum(each.is_in_response for each in differing) / len(differing)
    if len(differing) < len(comparisons):  # so the other column holds answers too
        return share >= 0.5
    if share >= 0.8 and len(differing) >= _MANY:
        raise row.error(
            f"{differing[0].column!r} nearly always repeats the response, and never equals {differing[0].reference!r}, "
            "so either may be the reference. Name it with --answer-column."
        )
    return share >= 0.8


def _both(row: Record) -> tuple[str, str] | None:
    columns = Columns(row)
    column = None if "format_version" in row.cells else columns.find(*_EITHER)
    reference = column and columns.find(*_REFERENCE)
    return (column, reference) if column and reference else None


def _compare(row: Record, response_column: str | None) -> _Comparison | None:
    columns = Columns(row)
    column, reference = _both(row) or ("", "")
    if not (column and cell_text(row.cells[reference])):
        return None
    steps = steps_column(columns)
    name = columns.find(response_column) if response_column else columns.find(*RESPONSE) or steps
    if (name := name or columns.find(*PREDICTION)) in (None, column):
        return None
    result, response = row.cells[column], row.cells[name or ""]
    if isinstance(response, list) and response[1:] and name != steps:
        if not isinstance(result, list) or len(result) != len(response):
            return None  # several responses would each have their own
        result, response = result[0], response[0]
    result = _plain(final_reference(cell_text(result)))
    other = _plain(final_reference(cell_text(row.cells[reference])))
    is_an_index = other.isdigit() and result.replace(" ", "").isalpha() and len(other) == 1
    is_a_source = fold(reference).startswith(("reference", "target")) and ("://" in other or len(other) > _LONGEST)
    if is_an_index or is_a_source:
        return None
    ending = _plain(cell_text(response)[-1000:])
    is_in_response = not result or bool(re.search(rf"(?<!\w){re.escape(result)}(?!\w)", ending))
    return _Comparison(column, reference, result == other, is_in_response)


def _plain(text: str) -> str:
    return " ".join(re.sub(r"(?<=\d),(?=\d{3})|[$()*]", "", text).casefold().split()).rstrip(".")
