"""From the bytes of a file to text, and from JSON text to values that can be stored again."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from probekit.core.errors import ProbekitError

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
MAX_LINE = 32 * 2**20  # characters; a trace of a million tokens with its ids takes about a third
MAX_JSON = 2**30  # bytes; a JSON document is read whole
# Python writes NaN for a missing value, though JSON has no such word.
_JSON = json.JSONDecoder(parse_constant=lambda _: None)
_ESCAPE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.I)  # the last is a lone surrogate
_NOT_UTF8 = re.compile("[\udc80-\udcff]+")


@contextmanager
def explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise ProbekitError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from None
    except OSError as error:
        raise ProbekitError(f"{path} cannot be read ({error.strerror or error}). Check the file.") from None


def read_text(path: Path) -> str:
    with explaining_errors(path):
        return path.read_text(encoding="utf-8-sig")


def open_text(path: Path) -> TextIO:
    """Bytes that are not UTF-8 are let through, so that `_require_utf8` can name their line."""
    if compression := COMPRESSIONS.get(path.suffix.lower()):
        import pyarrow

        return io.TextIOWrapper(pyarrow.input_stream(path, compression), "utf-8-sig", "surrogateescape")
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def read_lines(path: Path) -> Iterator[str]:
    with explaining_errors(path), open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise ProbekitError(
                    f"{path}, line {number}: longer than the limit of {MAX_LINE:,} characters. "
                    "Put one record on each line."
                )
            _require_utf8(path, line, number)
            if "\0" in line:
                raise ProbekitError(f"{path}, line {number}: holds a NUL byte. Save the file as UTF-8 text.")
            yield line


def read_document(path: Path) -> str:
    """The text of a file that is one JSON value."""
    with open_text(path) as file:
        text = file.read(MAX_JSON + 1) if path.stat().st_size <= MAX_JSON else None
    if text is None or len(text) > MAX_JSON:
        raise ProbekitError(f"{path} is over the limit of 1 GiB for one JSON document. Save it as JSONL.")
    _require_utf8(path, text, 1)
    return text


def _require_utf8(path: Path, text: str, first_line: int) -> None:
    found = None if text.isascii() else _NOT_UTF8.search(text)
    if not found:
        return
    line = first_line + text.count("\n", 0, found.start())
    if found.end() == len(text) and len(found[0]) < 4:
        raise ProbekitError(
            f"{path}, line {line}: the file ends inside a character, so it was cut short or is not UTF-8 text. "
            "Remove that line, or copy the file again."
        )
    raise ProbekitError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).")


def parse_json(text: str) -> Any:
    """Half of a character, as when a reply is cut inside an emoji, becomes U+FFFD: no tokenizer or file takes it."""
    if "\\ud" in text or "\\uD" in text:
        text = _ESCAPE.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], text)
    return _JSON.decode(text)


def json_cells(cells: Mapping[str, Any]) -> dict[str, Any]:
    """A row from Arrow or from memory, with JSON's types alone."""
    return parse_json(json.dumps({str(name): cell for name, cell in cells.items()}, default=_plain, skipkeys=True))


def _plain(value: Any) -> Any:
    """NumPy's values become Python's, bytes and pandas' missing values null, and dates and decimals text."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return None if isinstance(value, bytes) or str(value) in ("<NA>", "NaT") else str(value)
