"""Gathering records into parts, and writing them while the model goes on."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic
from typing import Any, Self

from probekit.core.memory import host_memory
from probekit.store.layout import Grids, TraceValues
from probekit.store.location import Location
from probekit.store.parts import write_part

_LONGEST_WAIT = 900  # seconds


def part_bytes() -> int:
    """Writing holds about four parts, and a laptop needs most of its memory for the model."""
    return min(2**31, host_memory().total // 32)


def part_traces(total: int) -> int:
    """Small parts cost little memory, but a large job must not make too many files."""
    return min(max(256, total // 200), 2048)


class Writer:
    """At most one part is being written while the next one fills. Leaving the block keeps what was added."""

    def __init__(self, root: Location, grids: Grids, settings: Mapping[str, Any], total: int) -> None:
        self._root, self._grids, self._settings, self._size = root, grids, settings, part_traces(total)
        self._least = total // 400  # `total` counts the traces of every shard
        self._pending: list[TraceValues] = []
        self._bytes, self._most_bytes = 0, part_bytes()
        self._started = self._flushed = monotonic()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self._flush()
            self._wait()

    def add(self, batch: Sequence[TraceValues]) -> None:
        """A batch stays in one part, so a resumed job finds it whole or not at all, and rounds the same way."""
        self._pending += batch
        self._bytes += sum(record.nbytes for record in batch)
        now = monotonic()
        # A kill loses what is pending: a fifth of the work so far, unless that would make too many parts.
        waited = now - self._flushed
        due = waited > max(10, (now - self._started) / 5) and len(self._pending) >= self._least
        if due or waited > _LONGEST_WAIT or len(self._pending) >= self._size or self._bytes >= self._most_bytes:
            self._flush()

    def _flush(self) -> None:
        self._wait()
        ready, self._pending, self._bytes, self._flushed = self._pending, [], 0, monotonic()
        if ready:
            self._writing = self._thread.submit(write_part, self._root, self._grids, ready, self._settings)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
