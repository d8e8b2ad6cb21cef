"""The steps that problems and traces share: from records in any layout to records with the usual columns."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from probekit.data.adapters import ADAPTERS
from probekit.data.adapters.base import Adapter, ReadSettings
from probekit.data.chats import unpack_chat
from probekit.data.columns import ANSWER, QUESTION, RESPONSE
from probekit.data.model_answers import set_aside_model_answers
from probekit.data.options import ColumnOptions
from probekit.data.records import Record, fold, follow

_USUAL_PATHS = [name for name in ANSWER if "." in name]


def headings(options: ColumnOptions) -> tuple[str, ...]:
    """The names by which a header line is told from a title."""
    return (*QUESTION, *ANSWER, "messages", options.question_column or "question")


def plain_records(records: Iterable[Record], settings: ReadSettings) -> Iterator[Record]:
    """Convert outside layouts, give the parts of a chat their columns, and tell the reference from a model's answer."""
    columns, response = settings.columns, settings.response_column
    adapters, named = [kind(settings) for kind in ADAPTERS], (*columns.named, response, settings.text_column)
    plain = (each for record in records for each in _adapted(record, adapters, named))
    if settings.text_column:
        return plain
    replies = [response] if response else [name for name in RESPONSE if name != columns.answer_column]
    plain = (unpack_chat(each, columns.question_column, None if settings.as_problems else replies) for each in plain)
    return plain if columns.answer_column else set_aside_model_answers(plain, response)


def _adapted(record: Record, adapters: Sequence[Adapter], named: Sequence[str | None]) -> list[Record]:
    """Each column or dotted path that the user `named` is a column of the result, whatever an adapter leaves out."""
    chosen = _followed(record, named)
    if record.is_native:
        return [replace(record, cells=record.cells | chosen)]
    records = [replace(record, cells=record.cells | _followed(record, _USUAL_PATHS) | chosen)]
    for adapter in adapters:
        records = [new for old in records for new in (adapter.convert(old) if adapter.matches(old) else [old])]
    return [_with_cells(each, chosen) for each in records] if chosen else records


def _with_cells(record: Record, chosen: dict[str, Any]) -> Record:
    """They take the place of an adapter's, unless it has unpacked that very cell."""
    cells = {name: cell for name, cell in chosen.items() if not (isinstance(cell, dict) and name in record.cells)}
    origins = {name: origin for name, origin in record.origins.items() if name not in cells}
    return replace(record, cells=record.cells | cells, origins=origins)


def _followed(record: Record, paths: Iterable[str | None]) -> dict[str, Any]:
    """A path whose last step is empty in some records is empty there, like a column."""
    cells, found = record.cells, {}
    for path in filter(None, paths):
        parent, _, last = path.rpartition(".")
        holder = follow(cells, parent) if parent else None
        value = follow(holder, last)
        if path in cells:
            found[path] = cells[path]
        elif value is not None:
            found[path] = value
            # As of choices.0.text, and of choices.0.message.content.
            ending = follow(holder, "finish_reason") or follow(cells, f"{path.rsplit('.', 2)[0]}.finish_reason")
            found |= {"finish_reason": ending} if ending else {}
        elif isinstance(holder, dict) and fold(last) in map(fold, holder):
            found[path] = None
    return found
