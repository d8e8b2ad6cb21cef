"""The one place that turns files into rows."""

import csv
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from probekit.core.errors import ProbekitError
from probekit.data.memory import MemoryTable

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_LINE = 32 * 2**20  # characters; a trace of a million tokens with its ids takes about a third
MAX_JSON = 2**30  # bytes; a JSON document is read whole
_TITLE_LINES = 20
# Python writes NaN for a missing value, though JSON has no such word.
_JSON = json.JSONDecoder(parse_constant=lambda _: None)


@dataclass(frozen=True)
class Row:
    where: str  # for messages: "problems.csv, line 3"
    cells: dict[str, Any]
    semicolons: bool = False  # spreadsheets write them where the comma is the decimal mark

    def error(self, message: str) -> ProbekitError:
        return ProbekitError(f"{self.where}: {message}")


@lru_cache(4096)
def fold(name: str) -> str:
    """A column name without its style: `Problem ID`, `problemId` and `problem_id` are one."""
    return re.sub(r"[\s_-]", "", name).casefold()


def read_rows(path: Path | MemoryTable, headings: Collection[str]) -> Iterator[Row]:
    """The rows of a file, less the empty ones. A CSV header is the first line with one of `headings`."""
    if isinstance(path, MemoryTable):
        yield from _memory_rows(path)
        return
    suffix = path.suffix.lower()
    if not path.exists():
        raise ProbekitError(f"{path}: file not found. Check the path.")
    if suffix not in SUFFIXES or path.is_dir():
        raise ProbekitError(f"{path} is not a file that probekit reads. Give one of: {', '.join(SUFFIXES)}.")
    with _explained(path):
        if suffix == ".parquet":
            yield from _parquet_rows(path)
            return
        with path.open(encoding="utf-8-sig") as file:
            if suffix in (".csv", ".tsv"):
                yield from _csv_rows(path, _lines(path, file), {fold(name) for name in headings})
            elif _is_one_document(suffix, file):
                yield from _json_rows(path, file)
            else:
                yield from _jsonl_rows(path, file)


def text_rows(path: Path) -> Iterator[Row]:
    """A question for each line that is not blank."""
    with _explained(path), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(_lines(path, file), 1):
            if line.strip():
                yield Row(f"{path}, line {number}", {"question": line.strip()})


def read_text(path: Path) -> str:
    with _explained(path):
        return path.read_text(encoding="utf-8-sig")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise ProbekitError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from None
    except OSError as error:
        raise ProbekitError(f"{path} cannot be read ({error.strerror or error}). Check the file.") from None


def json_cells(cells: Mapping[str, Any]) -> dict[str, Any]:
    """A row from Arrow or from memory, with JSON's types alone."""
    return _JSON.decode(json.dumps(dict(cells), default=_plain))


def _plain(value: Any) -> Any:
    """NumPy's values become Python's, bytes and pandas' missing values null, and dates and decimals text."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return None if isinstance(value, bytes) or str(value) in ("<NA>", "NaT") else str(value)


def _memory_rows(table: MemoryTable) -> Iterator[Row]:
    for number, cells in enumerate(table.rows):
        if not isinstance(cells, Mapping):
            raise ProbekitError(f"{table}[{number}] is {cells!r:.40}. Give each row as a dict of its columns.")
        yield from _record(f"{table}[{number}]", json_cells(cells))


def _is_one_document(suffix: str, file: TextIO) -> bool:
    """Or else JSON lines. Either suffix may hold either: `datasets` saves lines as .json."""
    start = file.read(2**22)
    file.seek(0)
    if suffix != ".json" and not re.match(r"\s*(\[|\{\s*\n)", start[:200]):
        return False
    return not re.match(r"\s*\{[^\n]*\}\s*\n\s*\{", start)


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise ProbekitError(
                f"{path}, line {number}: longer than the limit of {MAX_LINE:,} characters. Put one record on each line."
            )
        if "\0" in line:
            raise ProbekitError(f"{path}, line {number}: holds a NUL byte. Save the file as UTF-8 text.")
        yield line


def _record(where: str, value: Any) -> Iterator[Row]:
    if not isinstance(value, dict):
        raise ProbekitError(f'{where}: expected an object such as {{"question": ...}}, not {value!r:.40}.')
    if any(cell not in (None, "") for cell in value.values()):
        yield Row(where, value)


def _decode(path: Path, text: str, line: int | None = None) -> Any:
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        line, cause = line or getattr(error, "lineno", 1), getattr(error, "msg", error)
        raise ProbekitError(
            f"{path}, line {line}: not valid JSON ({cause}). Mend that line or the one before."
        ) from None


def _jsonl_rows(path: Path, file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(_lines(path, file), 1):
        # Joining files with `cat` leaves their byte-order marks inside.
        if text := line.lstrip("\ufeff").strip():
            yield from _record(f"{path}, line {number}", _decode(path, text, number))


def _json_rows(path: Path, file: TextIO) -> Iterator[Row]:
    if path.stat().st_size > MAX_JSON:
        raise ProbekitError(f"{path} is over the limit of 1 GiB for one JSON document. Save it as JSONL.")
    text = file.read()
    records = _decode(path, text) if text.strip() else []
    if isinstance(records, dict):
        records = _unwrap(path, records)
    for number, record in enumerate(records if isinstance(records, list) else [records], 1):
        yield from _record(f"{path}, record {number}", record)


def _unwrap(path: Path, document: dict[str, Any]) -> list[Any]:
    """The records of {"data": [...]} or of a table saved by column, or else the object as the only record."""
    cells = list(document.values())
    lists = [k for k, v in document.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if cells and all(isinstance(cell, dict) and "0" in cell for cell in cells):  # pandas' default
        return [{name: cell.get(index) for name, cell in document.items()} for index in cells[0]]
    if cells and all(isinstance(cell, list) and len(cell) == len(cells[0]) for cell in cells) and not lists:
        return [dict(zip(document, values, strict=True)) for values in zip(*cells, strict=True)]
    if not lists or any(fold(name) in ("question", "problem", "messages") for name in document):
        return [document]
    if len(lists) > 1:
        raise ProbekitError(f"{path} holds several lists ({', '.join(lists)}). Save each as its own file.")
    return document[lists[0]]


def _find_header(lines: list[str], delimiters: str, headings: set[str]) -> tuple[int, str]:
    """The header's index and delimiter. A title may be a heading too, so the widest candidate wins."""
    candidates = []
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            cells = [cell for cell in next(csv.reader([line], delimiter=delimiter), []) if cell.strip()]
            if any(fold(cell.strip(' "')) in headings for cell in cells):
                candidates.append((len(cells), index, delimiter))
        if any(width > 1 for width, _, _ in candidates):
            break
    if candidates:
        return max(candidates, key=lambda candidate: candidate[0])[1:]
    index = next((index for index, line in enumerate(lines) if line.strip()), 0)
    return index, max(delimiters, key="".join(lines[index : index + 1]).count)


def _csv_rows(path: Path, lines: Iterator[str], headings: set[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    top = list(islice(lines, _TITLE_LINES))
    skipped, delimiter = _find_header(top, "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", headings)
    padded = any(f"{delimiter} " in line for line in top[skipped : skipped + 1])
    reader = csv.reader(chain(top[skipped:], lines), delimiter=delimiter, strict=True, skipinitialspace=padded)
    where = f"{path}, line {skipped + 1}"
    try:
        header = [name.strip() for name in next(reader, [])]
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise ProbekitError(f"{where}: two columns are named {twice[0]!r}. Rename one.")
        while True:
            where = f"{path}, line {skipped + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ProbekitError(
                    f"{where}: {len(cells)} cells under {len(header)} column names. "
                    f"Put double quotes around a cell that holds {delimiter!r}."
                )
            if "".join(cells).strip(" \t\n`") and [cell.strip("\ufeff ") for cell in cells] != header:
                named = {name: cell for name, cell in zip(header, cells, strict=False) if name}
                yield Row(where, named, semicolons=delimiter == ";")
    except csv.Error as error:
        raise ProbekitError(
            f"{where}: bad quoting ({error}). Put the cell in double quotes, and double those inside it."
        ) from None


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            records = (record for batch in file.iter_batches(256) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield from _record(f"{path}, row {number}", json_cells(record))
    except pyarrow.ArrowException as error:
        raise ProbekitError(f"{path} is not a whole Parquet file ({error}). Save it again.") from None
