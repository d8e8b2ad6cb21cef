"""A user's own labels of traces, such as whether each is faithful or refuses."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from probekit.data.columns import Columns
from probekit.data.tables import read_rows
from probekit.errors import ProbekitError

TRUTH = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)
_KEYS = ("id", "trace_id", "problem_id")


@dataclass(frozen=True)
class OwnLabels:
    column: str
    positive: tuple[str, ...]  # the classes that count as positive
    key: str  # the column of a store's traces that `values` is keyed by
    values: dict[str, bool]


def read_labels(path: Path, column: str, positive: Sequence[str] | None) -> OwnLabels:
    """Classes match in any letter case. A row whose label is empty is left out."""
    classes: dict[str, str] = {}
    keys = set()
    for row in read_rows(path, (*_KEYS, column)):
        columns = Columns(row)
        if columns.find(column) is None and not classes and not keys:
            raise columns.missing(f"column {column!r}", "Give one of them to --label-column.")
        keys.add(next((key for key in _KEYS if columns.find(key)), None))
        label, name = (columns.text(column) or "").strip().casefold(), (columns.text(*_KEYS) or "").strip()
        if not name:
            raise columns.missing("id", "Give each row the id of a trace, or a problem_id.")
        if label and TRUTH.get(earlier := classes.setdefault(name, label), earlier) != TRUTH.get(label, label):
            raise row.error(f"{name!r} is labelled both {earlier!r} and {label!r}. Keep one.")
    counts = Counter(classes.values())
    listed = ", ".join(f"{name[:40]} ({count})" for name, count in counts.most_common(8)) + ", ..." * (len(counts) > 8)
    if not counts or len(keys) > 1:
        raise ProbekitError(f"{path} needs labels in {column!r}, and the same id column in every row.")
    if positive:
        chosen = {name.strip().casefold() for name in positive}
        chosen |= {
            word
            for word in TRUTH
            for name in chosen
            if TRUTH[word] is TRUTH.get(name) and counts.keys() <= TRUTH.keys()
        }
        if unknown := [
            name
            for name in positive
            if name.strip().casefold() not in counts and not chosen & counts.keys() & TRUTH.keys()
        ]:
            raise ProbekitError(f"{column} has no class {unknown[0]!r} for --positive. Its classes are: {listed}.")
    elif counts.keys() <= TRUTH.keys():
        chosen = {word for word, true in TRUTH.items() if true}
    else:
        raise ProbekitError(
            f"{column} in {path} has {len(counts)} class(es) that are not all true/false, 1/0 or yes/no: {listed}. "
            "A probe tells two apart, so name those that count as positive with --positive. The others are then "
            "negative; for each class against the rest, run once for each."
        )
    key = "problem_id" if keys == {"problem_id"} else "id"
    return OwnLabels(column, tuple(positive or ["true"]), key, {name: each in chosen for name, each in classes.items()})
