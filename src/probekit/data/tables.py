"""The one place that turns files into records."""

import csv
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.data.adapters import ADAPTERS
from probekit.data.memory import MemoryTable
from probekit.data.paths import COMPRESSIONS, SUFFIXES, TEXT_SUFFIXES, files_of, is_readable, uncompressed
from probekit.data.records import Record, fold
from probekit.data.sheets import csv_records, excel_records
from probekit.data.text import (
    MAX_LINE,
    explaining_errors,
    json_cells,
    open_text,
    parse_json,
    read_document,
    read_lines,
)

Source = Path | MemoryTable


def read_records(sources: Source | Sequence[Source], headings: Collection[str]) -> Iterator[Record]:
    """The records of files, folders, globs or tables, less the empty ones. A header has one of `headings`."""
    names = {fold(name) for name in headings}
    for source in [sources] if isinstance(sources, Source) else sources:
        if isinstance(source, MemoryTable):
            yield from _memory_records(source)
            continue
        for path in files_of(source):
            yield from (replace(record, path=path) for record in _file_records(path, names))


def _file_records(path: Path, headings: set[str]) -> Iterator[Record]:
    suffix = uncompressed(path).suffix.lower()
    if not path.exists():
        raise ProbekitError(f"{path}: file not found. Check the path.")
    if not is_readable(path):
        raise ProbekitError(
            f"{path} is not a file that probekit reads. Give one of: {', '.join(SUFFIXES)}. "
            f"The first {len(TEXT_SUFFIXES)} may also end in {' or '.join(COMPRESSIONS)}."
        )
    with explaining_errors(path):
        if suffix == ".parquet":
            yield from _parquet_records(path)
        elif suffix == ".xlsx":
            yield from excel_records(path, headings)
        elif suffix not in TEXT_SUFFIXES:
            yield from next(adapter for adapter in ADAPTERS if adapter.suffix == suffix).read_file(path)
        elif suffix in (".csv", ".tsv"):
            csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
            yield from csv_records(path, read_lines(path), headings, tabs=suffix == ".tsv")
        elif _is_one_document(path, suffix):
            yield from _json_records(path, headings)
        else:
            yield from _jsonl_records(path)


def _memory_records(table: MemoryTable) -> Iterator[Record]:
    for number, cells in enumerate(table.rows):
        if not isinstance(cells, Mapping):
            raise ProbekitError(f"{table}[{number}] is {cells!r:.40}. Give each row as a dict of its columns.")
        yield from _record(f"{table}[{number}]", json_cells(cells))


def _is_one_document(path: Path, suffix: str) -> bool:
    """Or else JSON lines. Either suffix may hold either: `datasets` saves lines as .json."""
    with open_text(path) as file:
        start = file.read(2**22 if suffix == ".json" else 200)
    if suffix != ".json":
        return bool(re.match(r"\s*(\[|\{\s*\n)", start))
    return not re.match(r"\s*\{[^\n]*\}\s*\n\s*\{", start)


def _record(where: str, value: Any) -> Iterator[Record]:
    if not isinstance(value, dict):
        raise ProbekitError(f'{where}: expected an object such as {{"question": ...}}, not {value!r:.40}.')
    if any(cell not in (None, "") for cell in value.values()):
        yield Record(where, value)


def _decode(path: Path, text: str, line: int | None = None) -> Any:
    try:
        return parse_json(text)
    except (ValueError, RecursionError) as error:
        line, cause = line or getattr(error, "lineno", 1), getattr(error, "msg", error)
        raise ProbekitError(
            f"{path}, line {line}: not valid JSON ({cause}). Mend that line or the one before."
        ) from None


def _jsonl_records(path: Path) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path), 1):
        # Joining files with `cat` leaves their byte-order marks inside.
        if text := line.lstrip("\ufeff").strip():
            yield from _record(f"{path}, line {number}", _decode(path, text, number))


def _json_records(path: Path, headings: set[str]) -> Iterator[Record]:
    text = read_document(path)
    records = _decode(path, text) if text.strip() else []
    if isinstance(records, dict):
        records = _unwrap(path, records, headings)
    for number, record in enumerate(records if isinstance(records, list) else [records], 1):
        yield from _record(f"{path}, record {number}", record)


def _unwrap(path: Path, document: dict[str, Any], headings: set[str]) -> list[Any]:
    """The records of {"data": [...]}, of a table by column or of one by id, or else the object as the only record."""
    for adapter in ADAPTERS:
        records = adapter.records_in(document)
        if records is not None:
            return records
    cells, has_heading = list(document.values()), _is_record(document, headings)
    lists = [k for k, v in document.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    by_id = [] if has_heading else _by_id(document, headings)
    if by_id:
        return by_id
    is_by_column = cells and all(isinstance(cell, dict) for cell in cells)  # as pandas writes it
    has_one_index = is_by_column and has_heading and all(cell.keys() == cells[0].keys() for cell in cells)
    if has_one_index or (is_by_column and all("0" in cell for cell in cells)):  # then empty cells may be left out
        indices = dict.fromkeys(index for cell in cells for index in cell)
        return [{name: cell.get(index) for name, cell in document.items()} for index in indices]
    if cells and all(isinstance(cell, list) and len(cell) == len(cells[0]) for cell in cells) and not lists:
        return [dict(zip(document, values, strict=True)) for values in zip(*cells, strict=True)]
    if any(fold(name) in ("question", "problem", "messages") for name in document):
        return [document]
    tables = {name: document[name] for name in lists}
    if not lists and not has_heading:
        keyed = {name: _by_id(cell, headings) for name, cell in document.items()}
        tables = {name: table for name, table in keyed.items() if table}
    if len(tables) > 1:
        raise ProbekitError(f"{path} holds several lists ({', '.join(tables)}). Save each as its own file.")
    return next(iter(tables.values()), [document])


def _is_record(value: Any, headings: set[str]) -> bool:
    return isinstance(value, dict) and not headings.isdisjoint(map(fold, value))


def _by_id(value: Any, headings: set[str]) -> list[dict[str, Any]]:
    """The records of {"301": {"question": ...}, ...}, which may have a summary beside them."""
    items = value.items() if isinstance(value, dict) else ()
    records = {name: cell for name, cell in items if _is_record(cell, headings)}
    if any(isinstance(cell, list) and cell and _is_record(cell[0], headings) for _, cell in items):
        return []  # then they are a summary, beside the list of records
    return [cell if "id" in map(fold, cell) else {"id": name} | cell for name, cell in records.items()]


def _parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            records = (record for batch in file.iter_batches(256) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield from _record(f"{path}, row {number}", json_cells(record))
    except pyarrow.ArrowException as error:
        raise ProbekitError(f"{path} is not a whole Parquet file ({error}). Save it again.") from None
