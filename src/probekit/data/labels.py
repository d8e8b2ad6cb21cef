"""A user's own labels of traces, such as whether each is faithful or refuses, and their own scores."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from probekit.core.errors import ProbekitError
from probekit.data.columns import Columns
from probekit.data.memory import MemoryTable
from probekit.data.tables import read_rows

TRUTH = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)
_TRACE_KEYS = ("id", "trace_id", "custom_id")
_KEYS = (*_TRACE_KEYS, "problem_id")
_NO_SCORE = ("", "nan", "na", "n/a", "#n/a", "null", "none")


@dataclass(frozen=True)
class OwnLabels:
    column: str
    positive: tuple[str, ...]  # the classes that count as positive
    key: str  # the column of a store's traces that `values` is keyed by
    values: dict[str, bool]


def read_labels(path: Path | MemoryTable, column: str, positive: Sequence[str] | None) -> OwnLabels:
    """Classes match in any letter case. A row whose label is empty is left out."""
    classes: dict[str, str] = {}
    keys, seen = set(), None
    for row in read_rows(path, (*_KEYS, column)):
        columns = Columns(row)
        seen = seen if seen and seen.find(column) else Columns(row)
        keys.add(next((key for key in _KEYS if columns.find(key)), None))
        label, name = _class(columns.text(column) or ""), (columns.text(*_KEYS) or "").strip()
        if not name:
            raise columns.missing("id", "Give each row the id of a trace, or a problem_id.")
        if label and (earlier := classes.setdefault(name, label)) != label:
            raise row.error(f"{name!r} is labelled both {earlier!r} and {label!r}. Keep one.")
    if seen and seen.find(column) is None:
        raise seen.missing(f"column {column!r}", "Give one of them to --label-column.")
    if not classes or len(keys) > 1:
        raise ProbekitError(f"{path} needs labels in {column!r}, and the same id column in every row.")
    counts, chosen = Counter(classes.values()), list(map(_class, positive or ["true"]))
    listed = ", ".join(f"{name[:40]} ({count})" for name, count in counts.most_common(8)) + ", ..." * (len(counts) > 8)
    if not positive and not counts.keys() <= {"true", "false"}:
        raise ProbekitError(
            f"{column} in {path} has {len(counts)} class(es) that are not all true/false, 1/0 or yes/no: {listed}. "
            "A probe tells two apart, so name those that count as positive with --positive. The others are then "
            "negative; for each class against the rest, run once for each."
        )
    if unknown := [name for name in positive or () if _class(name) not in counts]:
        raise ProbekitError(f"{column} has no class {unknown[0]!r} for --positive. Its classes are: {listed}.")
    key = "problem_id" if keys == {"problem_id"} else "id"
    return OwnLabels(column, tuple(positive or chosen), key, {name: each in chosen for name, each in classes.items()})


def _class(text: str) -> str:
    """One name for each class, however it is spelt: Yes, 1 and TRUE are one, as are 2 and 2.0."""
    name = re.sub(r"^(\d+)\.0+$", r"\1", text.strip().casefold())
    return str(TRUTH.get(name, name)).lower()


def read_scores(paths: Sequence[Path | MemoryTable], column: str) -> dict[str, float]:
    """A user's own score of each trace, by its id. A row whose score is empty is left out."""
    scores: dict[str, float] = {}
    for path in paths:
        seen = None
        for row in read_rows(path, (*_TRACE_KEYS, column)):
            columns = Columns(row)
            seen = seen if seen and seen.find(column) else Columns(row)
            text, name = (columns.text(column) or "").strip(), (columns.text(*_TRACE_KEYS) or "").strip()
            if not name:
                raise columns.missing("id", "Give each row the id of a trace.")
            if text.casefold() in _NO_SCORE:
                continue
            try:
                score = float(TRUTH.get(text.casefold(), text))
            except ValueError:
                raise row.error(f"{column} is {text[:40]!r}. Give a number such as 0.25, or leave it empty.") from None
            if (earlier := scores.setdefault(name, score)) != score:
                raise row.error(f"{name!r} has the {column} {earlier} and also {score}. Keep one.")
        if seen and seen.find(column) is None:
            raise seen.missing(f"column {column!r}", "Give one of them to --score-column.")
    if not scores:
        raise ProbekitError(f"--scores holds no numbers in {column!r}. Name another column with --score-column.")
    return scores
