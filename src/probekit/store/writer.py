"""Gathering records into parts, and writing them while the model goes on."""

import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from probekit.store.layout import Plan, Record
from probekit.store.parts import write_part

PART_TRACES = 256
PART_BYTES = 2**30


class Writer:
    """At most one part is being written while the next one fills. Leaving the block keeps what was added."""

    def __init__(self, root: Path, plan: Plan, settings: Mapping[str, Any]) -> None:
        self._root, self._plan, self._settings = root, plan, settings
        self._pending: list[Record] = []
        self._bytes = 0
        self._started = self._flushed = time.monotonic()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self._flush()
            self._wait()

    def add(self, record: Record) -> None:
        self._pending.append(record)
        self._bytes += record.nbytes
        now = time.monotonic()
        # A kill loses what is pending: at most a fifth of the work so far, yet a long job makes few parts.
        patience = min(max(20, (now - self._started) / 5), 900)
        if len(self._pending) >= PART_TRACES or self._bytes >= PART_BYTES or now - self._flushed > patience:
            self._flush()

    def _flush(self) -> None:
        self._wait()
        if self._pending:
            self._writing = self._thread.submit(write_part, self._root, self._plan, self._pending, self._settings)
        self._pending, self._bytes, self._flushed = [], 0, time.monotonic()

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
