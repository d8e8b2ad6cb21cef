"""Rows under a header line: CSV, TSV and Excel."""

import csv
import zipfile
from collections.abc import Iterable, Iterator
from datetime import date, time, timedelta
from itertools import chain, islice
from pathlib import Path
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.data.adapters import ADAPTERS
from probekit.data.columns import DateCell
from probekit.data.records import Record, fold

MAX_WORKBOOK = 2**30  # bytes, once unzipped; a sheet is read whole
_TITLE_LINES = 20
_Lines = Iterable[tuple[str, list[Any]]]  # where each is, and its cells


def csv_records(path: Path, lines: Iterator[str], headings: set[str], tabs: bool) -> Iterator[Record]:
    top = list(islice(lines, _TITLE_LINES))
    skipped, delimiter = _find_header(top, "\t,;|" if tabs else ",;\t|", headings)
    padded = any(f"{delimiter} " in line for line in top[skipped : skipped + 1])
    reader = csv.reader(chain(top[skipped:], lines), delimiter=delimiter, strict=True, skipinitialspace=padded)

    def located() -> _Lines:
        start = skipped + 1  # of the next record, which may span several lines
        try:
            for cells in reader:
                yield f"{path}, line {start}", cells
                start = skipped + reader.line_num + 1
        except csv.Error as error:
            raise ProbekitError(
                f"{path}, line {start}: bad quoting ({error}). "
                "Put the cell in double quotes, and double those inside it."
            ) from None

    return _under_header(located(), headings, delimiter)


def excel_records(path: Path, headings: set[str]) -> Iterator[Record]:
    """Of the one sheet that has such a header."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK:
                raise ProbekitError(f"{path} is over the limit of 1 GiB for a workbook, unzipped. Save it as CSV.")
        with CalamineWorkbook.from_path(path) as book:
            sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except (zipfile.BadZipFile, CalamineError) as error:
        raise ProbekitError(f"{path} is not a whole Excel workbook ({error}). Save it again.") from None
    headers = {name: _header_index(rows[:_TITLE_LINES], headings) for name, rows in sheets.items() if rows}
    names = [name for name, index in headers.items() if index is not None] or list(headers)[:1]
    if len(names) > 1:
        raise ProbekitError(f"{path} has several such sheets ({', '.join(names)}). Save each as its own file.")
    for name in names:
        rows = islice(enumerate(sheets[name], 1), headers[name], None)
        lines = ((f"{path}, row {number}", list(map(_cell, cells))) for number, cells in rows if any(map(str, cells)))
        yield from _under_header(lines, headings, "")


def _cell(value: Any) -> Any:
    if isinstance(value, date | time | timedelta):
        return DateCell(value)
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _is_header(cells: list[Any], headings: set[str]) -> bool:
    return any(fold(str(cell).strip(' "')) in headings for cell in cells)


def _header_index(lines: list[list[Any]], headings: set[str]) -> int | None:
    """A title may be a heading too, so the first with several cells wins."""
    found = [index for index, cells in enumerate(lines) if _is_header(cells, headings)]
    return max(found, key=lambda index: sum(cell != "" for cell in lines[index]) > 1, default=None)


def _find_header(lines: list[str], delimiters: str, headings: set[str]) -> tuple[int, str]:
    """The header's index and delimiter. A title may be a heading too, so the widest candidate wins."""
    candidates = []
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            cells = [cell for cell in next(csv.reader([line], delimiter=delimiter), []) if cell.strip()]
            if _is_header(cells, headings):
                candidates.append((len(cells), index, delimiter))
        if any(width > 1 for width, _, _ in candidates):
            break
    if candidates:
        return max(candidates, key=lambda candidate: candidate[0])[1:]
    index = next((index for index, line in enumerate(lines) if line.strip()), 0)
    return index, max(delimiters, key="".join(lines[index : index + 1]).count)


def _under_header(lines: _Lines, headings: set[str], delimiter: str) -> Iterator[Record]:
    lines = iter(lines)
    where, first = next(lines, ("", []))
    header = [str(name).strip() for name in first]
    if not _is_header(header, headings):
        known = next(filter(None, (adapter.header_for(header) for adapter in ADAPTERS)), None)
        if known:
            header, lines = known, chain([(where, first)], lines)
        elif any(len(name.split()) > 3 or name.endswith("?") or name.isdigit() for name in header):
            raise ProbekitError(
                f"{where} looks like data, and not like column names: {', '.join(header):.80}. Add a header line "
                "above it, such as question and answer; or name an unusual column with --question-column."
            )
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise ProbekitError(f"{where}: two columns are named {twice[0]!r}. Rename one.")
    for where, cells in lines:
        texts = list(map(str, cells))
        if any(text.strip() for text in texts[len(header) :]):
            raise ProbekitError(
                f"{where}: {len(cells)} cells under {len(header)} column names. "
                f"Put double quotes around a cell that holds {delimiter!r}."
            )
        if "".join(texts).strip(" \t\n`") and [text.strip("\ufeff ") for text in texts] != header:
            named = {name: cell for name, cell in zip(header, cells, strict=False) if name}
            yield Record(where, named, semicolons=delimiter == ";")
