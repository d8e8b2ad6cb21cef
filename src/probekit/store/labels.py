"""The table of traces and their labels, which can be corrected without touching the signals.

Each change adds a numbered group under `labels/`, and a later one overrides an earlier one. A job lists its
traces here before it writes any value, and only one job can take a number. So jobs need no lock to agree on
which text an id stands for, and on the settings that the root's recipe leaves open. The table also fixes the
order of the traces: that in which they first appeared.
"""

from collections.abc import Iterable, Mapping
from itertools import starmap
from typing import Any, NamedTuple

from probekit.core.errors import ProbekitError
from probekit.store.groups import LABELS, Groups, commit, discard
from probekit.store.layout import Feature, refuse_differences
from probekit.store.location import Location


class LabelRow(NamedTuple):
    problem_id: str
    correct: bool | None
    cut_off: bool
    grade_reason: str | None
    digest: str
    answer: str | None = None  # a digest of the final answer, "" if it gave none; not every table has these
    columns: dict[str, Any] | None = None  # the trace's other short cells, any of which may be probed; likewise


def refuse_other_texts(root: Location, digests: Mapping[str, str], labels: Mapping[str, LabelRow]) -> None:
    for name, label in labels.items():
        if digests.get(name, label.digest) != label.digest:
            raise ProbekitError(
                f"Trace {name} has changed since a job listed it in {root}: its text or its prompt differs. "
                "Give it a new id, or extract into a new store."
            )


class LabelTable:
    def __init__(self, root: Location) -> None:
        self._root = root
        self._read()

    @property
    def digests(self) -> dict[str, str]:
        return {name: label.digest for name, label in self.by_id.items()}

    def update(
        self,
        labels: Mapping[str, LabelRow],
        sampling: Iterable[dict[str, Any]],
        settings: Mapping[str, Any],
        standard: Iterable[Feature] = (),
    ) -> None:
        """Record what has changed, and then drop any damaged table whose traces have all been listed again.

        `standard` is what new traces are to get, so that a job which is resumed halfway still knows it.
        """
        while True:
            refuse_differences(self._root, self.settings, settings)
            refuse_other_texts(self._root, self.digests, labels)
            merged = ((name, self._merged(name, label)) for name, label in labels.items())
            changed = {name: label for name, label in merged if name in self._lost or label != self.by_id.get(name)}
            if not changed and settings.keys() <= self.settings.keys():
                break
            columns = {field: [label[i] for label in changed.values()] for i, field in enumerate(LabelRow._fields)}
            table = {"id": list(changed), **columns, "sampling": list(sampling), "settings": settings}
            table["standard"] = sorted(standard)
            if commit(self._root, LABELS, f"{self._next:06}", table, {"id": table["id"]}):
                break
            self._read()
        for table_name in self.damaged:
            if not any(lost_in == table_name and name not in labels for name, lost_in in self._lost.items()):
                discard(self._root, f"{LABELS}/{table_name}")

    def _merged(self, name: str, label: LabelRow) -> LabelRow:
        """A trace that was never graded does not erase a stored label. An empty cell erases, and an absent one not."""
        stored = label if name in self._lost else self.by_id.get(name, label)
        graded = label.correct is not None or label.grade_reason is not None
        cells = (stored.columns or {}) | (label.columns or {})
        kept = {column: cell for column, cell in cells.items() if cell is not None}
        return (label if graded else stored)._replace(columns=kept or None)

    def _read(self) -> None:
        tables = Groups(self._root, LABELS)
        self.damaged = tables.damaged
        self._next = max((int(name) for name in (*tables.sound, *tables.damaged) if name.isdigit()), default=-1) + 1
        self.by_id: dict[str, LabelRow] = {}
        self.sampling: list[dict[str, Any]] = []  # each distinct setting that the traces were generated with
        self.settings: dict[str, Any] = {}
        self.standard: set[Feature] = set()
        self._lost: dict[str, str] = {}  # by trace: the damaged table that had its latest label
        if tables.receipts:
            latest = {i: name for name, each in sorted((tables.sound | tables.receipts).items()) for i in each["id"]}
            self._lost = {name: table for name, table in latest.items() if table in tables.damaged}
        for table in tables.sound.values():
            self.standard.update(map(Feature._make, table["standard"]))
            rows = zip(*(table[name] for name in LabelRow._fields if name in table), strict=True)
            self.by_id.update(zip(table["id"], starmap(LabelRow, rows), strict=True))
            self.sampling += [settings for settings in table["sampling"] if settings not in self.sampling]
            self.settings |= table["settings"]
