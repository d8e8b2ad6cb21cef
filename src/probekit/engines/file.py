"""The file of traces that jobs append to. Several shards may share one: each append happens under a lock."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from probekit.core.errors import ProbekitError
from probekit.core.files import check_version, lock_of, read_json, replacing, write_json
from probekit.data.traces import FORMAT_VERSION, LINE_START, Trace

Record = dict[str, Any]
Place = tuple[int, int]  # where a line starts, and its length


class TraceFile:
    def __init__(self, path: Path, present: Callable[[Record, str], Record | None]) -> None:
        """`present` sees each trace that this job did not write, and where it is. Nothing is changed yet.

        It gives the trace as this job would write it, or None if the job has no use for it.
        """
        self._path, self._present = path, present
        self.unused_path = path.with_name(f".{path.stem}.unused{path.suffix}")
        self._marker = path.with_name(f".{path.name}.unsorted")
        self._size = self._lines = 0  # of what has been read
        self._forget(inode=0)
        if path.exists():
            with path.open("rb") as file:
                self._catch_up(file)

    def append(self, lines: Mapping[str, bytes]) -> None:
        """Add those that the file lacks, in place of any last line that a kill cut short."""
        with lock_of(self._path, ".append"), self._path.open("a+b") as file:
            self._catch_up(file)
            new = {name: line for name, line in lines.items() if name not in self.done}
            self._write(file, new.values())
            for name, line in new.items():
                self._note(name, line)

    def read(self, ids: Iterable[str]) -> list[Trace]:
        with self._path.open("rb") as file:
            return [Trace.from_record(json.loads(self._line(file, name))) for name in ids]

    def take_back(self) -> None:
        """Add the traces that were once moved to `unused_path`, and that this job has a use for."""

        def usable(record: Record, where: str) -> Record | None:
            try:
                return None if record["id"] in self.done else self._present(record, where)
            except ProbekitError:  # they are of an earlier file of this name
                return None

        unused = TraceFile(self.unused_path, usable)
        for name in unused.done:
            with self.unused_path.open("rb") as file:
                self.append({name: unused._line(file, name)})

    def mark(self) -> None:
        """Traces are added as they finish. Note where those start, unless a job that was killed already has."""
        if not (self._marker.exists() and self._size):
            write_json(self._marker, len(self.done))

    def before_mark(self) -> list[str]:
        return list(self.done)[: read_json(self._marker) if self._marker.exists() else None]

    def unmark(self) -> None:
        self._marker.unlink(missing_ok=True)

    def rewrite(self, order: Iterable[str] = ()) -> None:
        """Leave each trace as this job would write it, these first and in this order. Unused ones go to their file."""
        with lock_of(self._path, ".append"), self._path.open("rb") as file:
            self._catch_up(file)
            names = list(dict.fromkeys([*filter(self.done.__contains__, order), *self.done]))
            if names == list(self.done) and not (self._outdated or self.unused):
                return
            if self.unused:
                self._set_aside(os.pread(file.fileno(), length, start) for start, length in self.unused)
            lengths = {}
            with replacing(self._path.resolve()) as ordered:
                for name in names:
                    lengths[name] = ordered.write(self._line(file, name))
            self._forget(self._path.stat().st_ino)
            for name, length in lengths.items():
                self.done[name] = self._size, length
                self._size, self._lines = self._size + length, self._lines + 1

    def _set_aside(self, lines: Iterable[bytes]) -> None:
        held = set[int]()
        unused = TraceFile(self.unused_path, lambda record, _: held.add(hash(json.dumps(record))))
        with self.unused_path.open("a+b") as file:
            unused._write(file, (line for line in lines if hash(json.dumps(json.loads(line))) not in held))

    def _write(self, file: BinaryIO, lines: Iterable[bytes]) -> None:
        file.truncate(self._size)
        file.writelines(lines)
        file.flush()
        os.fsync(file.fileno())

    def _line(self, file: BinaryIO, name: str) -> bytes:
        start, length = self.done[name]
        line = os.pread(file.fileno(), length, start)
        if name in self._outdated:
            return json.dumps(self._present(json.loads(line), str(self._path))).encode() + b"\n"
        return line

    def _forget(self, inode: int) -> None:
        self.done: dict[str, Place] = {}  # by id
        self.unused: list[Place] = []
        self._outdated: set[str] = set()
        self._size, self._lines, self._inode = 0, 0, inode

    def _catch_up(self, file: BinaryIO) -> None:
        status = os.fstat(file.fileno())
        if status.st_ino != self._inode or status.st_size < self._size:
            self._forget(status.st_ino)
        file.seek(self._size)
        for line in file:
            if not line.endswith(b"\n") and LINE_START.startswith(line[: len(LINE_START)]):
                break
            self._note(self._usable_id(line) if line.strip() else None, line)

    def _note(self, name: str | None, line: bytes) -> None:
        if name is not None:
            self.unused += [self.done[name]] if name in self.done else []
            self.done[name] = self._size, len(line)
        elif line.strip():
            self.unused.append((self._size, len(line)))
        self._size, self._lines = self._size + len(line), self._lines + 1

    def _usable_id(self, line: bytes) -> str | None:
        where = f"{self._path}, line {self._lines + 1}"
        try:
            record = json.loads(line)
            name, _, _ = record["id"], record["question"], dict(record["sampling"])
        except (ValueError, KeyError, TypeError):
            raise ProbekitError(f"{where} is not a trace that `generate` wrote. Give a new --out.") from None
        check_version(record, FORMAT_VERSION, where)
        present = self._present(record, where)
        if present is None:
            return None
        if present is not record and _as_json(present) != _as_json(record):
            self._outdated.add(name)
        return name


def _as_json(record: Record) -> str:
    """Unlike Python's equality, it tells 1 from true, and finds NaN equal to itself. Token ids are never edited."""
    ignored = ("format_version", "prompt_token_ids", "response_token_ids")
    return json.dumps({name: cell for name, cell in record.items() if name not in ignored}, sort_keys=True)
