"""The table of labels, which can be replaced without touching the signals.

Each change adds a numbered group under `labels/`, and a later one overrides an earlier one, so writers need no
lock. The table also fixes the order of the traces: that in which they first appeared.
"""

import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from probekit.store.layout import read_group, write_group


class Label(NamedTuple):
    problem_id: str
    correct: bool | None
    cut_off: bool
    grade_reason: str | None


class Labels:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._tables = sorted(path.parent for path in root.glob("labels/*/zarr.json"))
        self.by_id: dict[str, Label] = {}
        self.sampling: list[dict[str, Any]] = []  # each distinct setting that the traces were generated with
        for folder in self._tables:
            table = read_group(folder)
            rows = zip(*(table[name] for name in Label._fields), strict=True)
            self.by_id.update(zip(table["id"], map(Label._make, rows), strict=True))
            self.sampling += [settings for settings in table["sampling"] if settings not in self.sampling]

    def update(self, labels: Mapping[str, Label], sampling: Iterable[dict[str, Any]]) -> None:
        """Record what has changed. A trace that was never graded does not erase a stored label."""
        changed = {
            name: label
            for name, label in labels.items()
            if name not in self.by_id
            or (label != self.by_id[name] and (label.correct is not None or label.grade_reason is not None))
        }
        if changed:
            number = int(self._tables[-1].name.partition("-")[0]) + 1 if self._tables else 0
            columns = dict(zip(Label._fields, zip(*changed.values(), strict=True), strict=True))
            folder = self._root / "labels" / f"{number:06}-{uuid.uuid4().hex[:8]}"
            write_group(folder, {"id": list(changed), **columns, "sampling": list(sampling)})
