"""Files in which `answer` is the model's own result, and the reference is in another column."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import NamedTuple

from probekit.data.columns import ANSWER, PREDICTION, RESPONSE, Columns
from probekit.data.context import cell_text
from probekit.data.records import Record, fold
from probekit.data.references import final_reference
from probekit.data.responses import steps_column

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


def set_aside_model_answers(records: Iterable[Record], response_column: str | None) -> Iterator[Record]:
    """A column of the model's own answers gets the prefix `source_`, so that it is not taken for the reference."""
    for _, of_one_file in groupby(records, lambda record: record.path):
        compared = ((record, _compare(record, response_column)) for record in of_one_file)
        first = next(compared)
        start = [first, *islice(compared, _ROWS_LOOKED_AT if _both(first[0]) else 0)]
        is_models = _is_models(first[0], [each for _, each in start if each])
        for record, comparison in chain(start, compared):
            follows_response = comparison and not comparison.agrees and comparison.is_in_response
            if comparison and (follows_response if is_models is None else is_models):
                names = set(map(record.find, _EITHER))
                cells = {f"source_{name}" if name in names else name: cell for name, cell in record.cells.items()}
                yield replace(record, cells=cells)
            else:
                yield record


def _is_models(record: Record, comparisons: Sequence[_Comparison]) -> bool | None:
    """It is, if it follows the response where the two columns differ. None if they do not differ."""
    differing = [each for each in comparisons if not each.agrees]
    if not differing:
        return None
    share = sum(each.is_in_response for each in differing) / len(differing)
    if len(differing) < len(comparisons):  # so the other column holds answers too
        return share >= 0.5
    if share >= 0.8 and len(differing) >= _MANY:
        raise record.error(
            f"{differing[0].column!r} nearly always repeats the response, and never equals {differing[0].reference!r}, "
            "so either may be the reference. Name it with --answer-column."
        )
    return share >= 0.8


def _both(record: Record) -> tuple[str, str] | None:
    column = None if record.is_native else record.find(*_EITHER)
    reference = column and record.find(*_REFERENCE)
    return (column, reference) if column and reference else None


def _compare(record: Record, response_column: str | None) -> _Comparison | None:
    column, reference = _both(record) or ("", "")
    if not (column and cell_text(record.cells[reference])):
        return None
    steps = steps_column(Columns(record))
    name = record.find(response_column) if response_column else record.find(*RESPONSE) or steps
    name = name or record.find(*PREDICTION)
    if name is None or name == column:
        return None
    result, response = record.cells[column], record.cells[name]
    if isinstance(response, list) and response[1:] and name != steps:
        if not isinstance(result, list) or len(result) != len(response):
            return None  # several responses would each have their own
        result, response = result[0], response[0]
    result = _plain(final_reference(cell_text(result)))
    other = _plain(final_reference(cell_text(record.cells[reference])))
    is_an_index = other.isdigit() and result.replace(" ", "").isalpha() and len(other) == 1
    is_a_source = fold(reference).startswith(("reference", "target")) and ("://" in other or len(other) > _LONGEST)
    if is_an_index or is_a_source:
        return None
    ending = _plain(cell_text(response)[-1000:])
    is_in_response = not result or bool(re.search(rf"(?<!\w){re.escape(result)}(?!\w)", ending))
    return _Comparison(column, reference, result == other, is_in_response)


def _plain(text: str) -> str:
    return " ".join(re.sub(r"(?<=\d),(?=\d{3})|[$()*]", "", text).casefold().split()).rstrip(".")
