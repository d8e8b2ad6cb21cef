"""A user's own labels of traces, such as whether each is faithful or refuses, and their own scores."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from probekit.core.errors import ProbekitError
from probekit.data.columns import Columns
from probekit.data.memory import MemoryTable
from probekit.data.parts import part_label
from probekit.data.records import Record
from probekit.data.tables import read_records

TRUTH = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)
_TRACE_KEYS = ("id", "trace_id", "custom_id")
_KEYS = (*_TRACE_KEYS, "problem_id")
MOST_CLASSES = 20  # of one label
LabelKind = Literal["binary", "number", "classes"]
_NUMBER = re.compile(r"[-+]?(\d{1,99}\.?\d*|\.\d+)([eE](-\d+|\+?\d\d?))?")
_NUMERAL = re.compile(r"[-+]?\.?\d[\d.,%/eE+ -]*")  # or what was meant for a number, such as 0,5 or 25%
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none")


@dataclass(frozen=True)
class LabelColumn:
    column: str
    kind: LabelKind
    positive: tuple[str, ...]  # the classes that count as positive, if it is binary
    key: str  # the column of a table of traces that `values` is keyed by
    values: Mapping[str, bool | float | str]


def read_labels(path: Path | MemoryTable, column: str, positive: Sequence[str] | None) -> LabelColumn:
    """A row whose label is empty is left out."""
    texts: dict[str, str] = {}
    keys = set()
    for record, key, name, label in _cells_by_id(path, _KEYS, column, "--label-column"):
        keys.add(key)
        if label and class_of(texts.setdefault(name, label)) != class_of(label):
            raise record.error(f"{name!r} is labelled both {texts[name]!r} and {label!r}. Keep one.")
    if not texts or len(keys) > 1:
        raise ProbekitError(f"{path} needs labels in {column!r}, and the same id column in every row.")
    return interpret_labels(texts, "problem_id" if keys == {"problem_id"} else "id", column, positive)


def read_part_labels(path: Path | MemoryTable, columns: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The first of these columns that the file has, and its cells by trace id. They may be lists, or null."""
    records, cells = list(read_records(path, (*_TRACE_KEYS, *columns))), dict[str, Any]()
    column = next((name for name in columns if any(record.find(name) for record in records)), None)
    if column is None:
        raise ProbekitError(f"{path} has no column {columns[0]!r}. Name the labels' with --label-column.")
    for record in filter(lambda record: record.find(column), records):
        name, cell = _id_of(record, _TRACE_KEYS), part_label(Columns(record).peek(column))
        if cells.setdefault(name, cell) != cell:
            raise record.error(f"{name!r} is labelled both {cells[name]!r:.40} and {cell!r:.40}. Keep one.")
    return column, cells


def interpret_labels(texts: Mapping[str, str], key: str, column: str, positive: Sequence[str] | None) -> LabelColumn:
    """As two classes, as numbers, or as several classes. Classes match in any letter case."""
    chosen = list(map(class_of, positive or ["true"]))
    texts = _without_missing(texts, chosen)
    classes = {name: class_of(text) for name, text in texts.items()}
    counts = Counter(classes.values())
    listed = ", ".join(f"{name[:40]} ({count})" for name, count in counts.most_common(8)) + ", ..." * (len(counts) > 8)
    if not texts:
        raise ProbekitError(f"Every value of {column} stands for a missing one. Name another column.")
    if unknown := [name for name in positive or () if class_of(name) not in counts]:
        raise ProbekitError(f"{column} has no class {unknown[0]!r} for --positive. Its classes are: {listed}.")
    if positive or counts.keys() <= {"true", "false"}:
        values = {name: each in chosen for name, each in classes.items()}
        return LabelColumn(column, "binary", tuple(positive or chosen), key, values)
    numbers = _numbers(texts, column)
    if numbers and len(set(numbers.values())) > 2:
        return LabelColumn(column, "number", (), key, numbers)
    if numbers or not 2 < len(counts) <= MOST_CLASSES:
        raise ProbekitError(
            f"{column} has {len(counts)} class(es) that are not all true/false, 1/0 or yes/no: {listed}. Name those "
            f"that count as positive with --positive. Without it, a label needs numbers, or 3 to {MOST_CLASSES} names."
        )
    spelling = {classes[name]: text.strip() for name, text in reversed(list(texts.items()))}
    return LabelColumn(column, "classes", (), key, {name: spelling[each] for name, each in classes.items()})


def _without_missing(texts: Mapping[str, str], positive: Sequence[str]) -> dict[str, str]:
    """Among names, `NA` and `none` may be classes. So is whatever is named as positive."""
    others = {class_of(text) for text in set(texts.values())}.difference(_MISSING)
    named = not all(each in TRUTH or _NUMBER.fullmatch(each) for each in others)
    missing = set(_MISSING).difference(positive, ("na", "none") if named else ())
    return {name: text for name, text in texts.items() if class_of(text) not in missing}


def _numbers(texts: Mapping[str, str], column: str) -> dict[str, float] | None:
    words = [text for text in texts.values() if not _NUMBER.fullmatch(text.strip())]
    if not words:
        return {name: float(text) for name, text in texts.items()}
    numerals = Counter(class_of(text) for text in texts.values() if _NUMERAL.fullmatch(text.strip()))
    if len(numerals) > 2 and 2 * numerals.total() > len(texts):
        raise ProbekitError(
            f"{column} holds mostly numbers, but also {words[0][:40]!r}. Write each as 0.25 is, or leave it empty."
        )
    return None


def class_of(text: str) -> str:
    """One name for each class, however it is spelt: Yes, 1 and TRUE are one, as are 2 and 2.0."""
    name = re.sub(r"^(\d+)\.0+$", r"\1", text.strip().casefold())
    return str(TRUTH.get(name, name)).lower()


def read_scores(paths: Sequence[Path | MemoryTable], column: str) -> dict[str, float]:
    """A user's own score of each trace, by its id. A row whose score is empty is left out."""
    scores: dict[str, float] = {}
    for path in paths:
        for record, _, name, text in _cells_by_id(path, _TRACE_KEYS, column, "--score-column"):
            if text.casefold() in _MISSING:
                continue
            try:
                score = float(TRUTH.get(text.casefold(), text))
            except ValueError:
                remedy = "Give a number such as 0.25, or leave it empty."
                raise record.error(f"{column} is {text[:40]!r}. {remedy}") from None
            if scores.setdefault(name, score) != score:
                raise record.error(f"{name!r} has the {column} {scores[name]} and also {score}. Keep one.")
    if not scores:
        raise ProbekitError(f"--scores holds no numbers in {column!r}. Name another column with --score-column.")
    return scores


def _cells_by_id(
    path: Path | MemoryTable, keys: Sequence[str], column: str, option: str
) -> Iterator[tuple[Record, str, str, str]]:
    """Each record, with which of the `keys` it has, the id under that, and the text in `column`."""
    record, has_column = None, False
    for record in read_records(path, (*keys, column)):
        columns, has_column = Columns(record), has_column or record.find(column) is not None
        text, name = (columns.text(column) or "").strip(), _id_of(record, keys)
        yield record, next(filter(record.find, keys)), name, text
    if record and not has_column:
        raise record.missing(f"column {column!r}", f"Give one of them to {option}.")


def _id_of(record: Record, keys: Sequence[str]) -> str:
    if name := (Columns(record).text(*keys) or "").strip():
        return name
    raise record.missing("id", f"Give each row one, in any of: {', '.join(keys)}.")
