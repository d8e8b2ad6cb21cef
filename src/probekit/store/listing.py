"""The traces that one source has listed in a store, and which earlier listings a new one takes the place of."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.data.parts import PartFacts
from probekit.store.location import Location


class Grading(TypedDict):
    """What a trace's forced answers are compared with."""

    final_answer: str | None
    accepted: list[str]
    choices: list[str]
    unit: str
    question: NotRequired[str]  # if the stored one has a chat's earlier turns too
    rules: NotRequired[tuple[str, float | None] | None]  # a name and a tolerance, unless `auto`. None if no rules fit


class LabelRow(NamedTuple):
    problem_id: str
    correct: bool | None
    cut_off: bool
    grade_reason: str | None
    digest: str
    answer: str | None = None  # a digest of the final answer, "" if it gave none; not every table has these
    columns: dict[str, Any] | None = None  # the trace's other short cells, any of which may be probed; likewise
    grading: Grading | None = None  # in a store with forced answers
    parts: PartFacts | None = None
    turns: list[list[int]] | None = None  # of a transcript: the [start, end) of each of the assistant's, in `token_ids`


@dataclass
class Listing:
    rows: dict[str, LabelRow]  # by id, in the source's order
    sampling: list[dict[str, Any]] = field(default_factory=list)  # each setting that the traces were generated with
    source: dict[str, str] = field(default_factory=dict)  # see `source_of`; empty for rows that came from no file
    too_long: int = 0  # traces of the source that were left out, since the model's context cannot hold them


LOST = LabelRow("", None, False, None, "")  # stands for a row of a damaged table


def source_of(paths: Iterable[Path], root: Location) -> dict[str, str]:
    """File names, by digests of their paths: absolute, and from the store, so that a moved folder still matches."""
    found = {}
    for path in map(Path.resolve, paths):
        found[digest(path)] = path.name
        if isinstance(root, Path):
            found[digest(os.path.relpath(path, root.resolve()))] = path.name
    return found


def replaced_by(new: Listing, earlier: Mapping[str, Listing], root: Location) -> list[str]:
    """The earlier listings that `new` is a later state of. It stands beside those that it shares no id with."""
    replaced = []
    for name, old in earlier.items():
        shared = [trace for trace in old.rows if trace in new.rows]
        origin = min(old.source.values(), default="another source")
        if old.source.keys() & new.source.keys():
            replaced.append(name)
        elif not shared:
            continue
        elif not any(old.rows[trace].digest in (new.rows[trace].digest, LOST.digest) for trace in shared):
            raise ProbekitError(
                f"Trace {shared[0]} has changed since {origin} listed it in {root}: its text or its prompt differs. "
                "Give it a new id, or extract into a new store."
            )
        elif len(shared) == len(old.rows) or not old.source:
            replaced.append(name)
        else:
            raise ProbekitError(
                f"{root} has {len(old.rows)} traces from {origin}, and these are only {len(shared)} of them, so the "
                f"others may or may not be meant to stay. To keep them, extract {origin} itself, or give it with the "
                f"new traces in one call. To drop them, save these traces as {origin}, or give a new --out."
            )
    return replaced


def is_ungraded_copy(new: Listing, old: Listing) -> bool:
    """Whether `new` is the file that `old` was graded from, and so has nothing to add to it."""
    if new.source.keys() & old.source.keys() or not new.source or list(new.rows) != list(old.rows):
        return False
    return all(
        (row.correct, row.grade_reason, row.digest, row.problem_id) == (None, None, other.digest, other.problem_id)
        and other.grade_reason is not None
        and (row.columns or {}).items() <= (other.columns or {}).items()
        for row, other in zip(new.rows.values(), old.rows.values(), strict=True)
    )
