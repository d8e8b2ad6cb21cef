"""The file of traces that jobs append to. Several shards may share one: each append happens under a lock."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from probekit.core.errors import ProbekitError
from probekit.core.files import check_version, lock_of, read_json, replacing, write_json
from probekit.data.traces import FORMAT_VERSION, LINE_START, Trace


class TraceFile:
    def __init__(self, path: Path, check: Callable[[dict[str, Any], str], None]) -> None:
        """`check` sees each trace that this job did not write, and where it is. Nothing is changed yet."""
        self._path, self._check = path, check
        self.done: dict[str, tuple[int, int]] = {}  # by id: where its line starts, and its length
        self._size = self._lines = self._inode = 0
        self._marker = path.with_name(f".{path.name}.unsorted")
        if path.exists():
            with path.open("rb") as file:
                self._catch_up(file)

    def append(self, lines: Mapping[str, bytes]) -> None:
        """Add those that the file lacks, in place of any last line that a kill cut short."""
        with lock_of(self._path, ".append"), self._path.open("a+b") as file:
            self._catch_up(file)
            file.truncate(self._size)
            new = {name: line for name, line in lines.items() if name not in self.done}
            file.write(b"".join(new.values()))
            file.flush()
            os.fsync(file.fileno())
            for name, line in new.items():
                self._note(name, line)

    def read(self, ids: Iterable[str]) -> list[Trace]:
        with self._path.open("rb") as file:
            places = map(self.done.__getitem__, ids)
            return [Trace.from_record(json.loads(os.pread(file.fileno(), size, start))) for start, size in places]

    def mark(self) -> None:
        """Traces are added as they finish. Note where those start, unless a job that was killed already has."""
        if not (self._marker.exists() and self._size):
            write_json(self._marker, self._lines)

    def sort_latest(self, ids: Iterable[str]) -> None:
        """Put the traces since the mark in this order. Earlier ones stay where they are."""
        if self._marker.exists():
            earlier = list(self.done)[: read_json(self._marker)]
            self.sort(dict.fromkeys([*earlier, *filter(self.done.__contains__, ids)]))
            self._marker.unlink()

    def sort(self, ids: Iterable[str]) -> None:
        """If the file holds just these traces, put them in this order, whichever finished first."""
        with lock_of(self._path, ".append"), self._path.open("rb") as file:
            self._catch_up(file)
            order = list(ids)
            if len(order) == len(self.done) and order != list(self.done):
                places = list(map(self.done.__getitem__, order))
                with replacing(self._path.resolve()) as ordered:
                    self.done, self._size, self._lines = {}, 0, 0
                    for name, (start, length) in zip(order, places, strict=True):
                        ordered.write(line := os.pread(file.fileno(), length, start))
                        self._note(name, line)
                self._inode = self._path.stat().st_ino

    def _catch_up(self, file: BinaryIO) -> None:
        status = os.fstat(file.fileno())
        if status.st_ino != self._inode or status.st_size < self._size:
            self.done, self._size, self._lines, self._inode = {}, 0, 0, status.st_ino
        file.seek(self._size)
        for line in file:
            if not line.endswith(b"\n") and LINE_START.startswith(line[: len(LINE_START)]):
                break
            self._note(self._own_id(line) if line.strip() else None, line)

    def _note(self, name: str | None, line: bytes) -> None:
        if name is not None:
            self.done[name] = self._size, len(line)
        self._size, self._lines = self._size + len(line), self._lines + 1

    def _own_id(self, line: bytes) -> str:
        where = f"{self._path}, line {self._lines + 1}"
        try:
            record = json.loads(line)
            name, _, _ = record["id"], record["question"], dict(record["sampling"])
        except (ValueError, KeyError, TypeError):
            raise ProbekitError(f"{where} is not a trace that `generate` wrote. Give a new --out.") from None
        check_version(record, FORMAT_VERSION, where)
        self._check(record, where)
        return name
