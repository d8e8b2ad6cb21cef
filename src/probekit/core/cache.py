"""Reuse of finished work. It is kept under a digest of all its inputs, so work from other inputs is never found."""

import hashlib
import json
import os
import threading
import zlib
from collections.abc import Mapping, Set
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[1]
_HEADER_BYTES = 60  # a key, the value's length and its CRC-32, in hexadecimal


def cache_key(**inputs: object) -> str:
    """A digest of JSON values, dataclasses, sets, bytes, paths (by name) and NumPy arrays.

    Anything else is a TypeError, since its `repr` may leave something out. The order of a dict's keys does not count.
    """
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=_plain).encode()).hexdigest()[:32]


def _plain(value: Any) -> object:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return sorted(cache_key(member=member) for member in value)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tobytes"):
        return value.tolist() if value.dtype.kind in "OT" else [value.dtype.str, value.shape, value.tobytes()]
    raise TypeError(f"A {type(value).__name__} cannot be part of a cache key.")


@cache
def code_digest(*parts: str) -> str:
    """Of the source of these packages or files, such as `probes` or `data/overlap.py`. Code is an input too."""
    paths = [_PACKAGE / part for part in parts]
    files = [file for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    return cache_key(source=[file.read_text(encoding="utf-8") for file in files])


class Cache:
    """Values by `cache_key`, in one file that is only appended to. The last value of a key counts.

    Threads may share it. Other processes are kept off by the lock of the job that uses it. The file is first read at
    the first use, since a job is made before it has its lock. A value that a kill cut short, or that is damaged,
    counts as absent.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._places: dict[str, tuple[int, int, int]] = {}  # each value's start, length and checksum
        self._end, self._is_read = 0, False

    def __len__(self) -> int:
        self._read_once()
        return len(self._places)

    def get(self, key: str) -> Any:
        """A JSON value, or None."""
        return json.loads(self.get_bytes(key) or b"null")

    def put(self, key: str, value: object) -> None:
        self.put_bytes(key, json.dumps(value).encode())

    def get_bytes(self, key: str) -> bytes | None:
        self._read_once()
        if key not in self._places:
            return None
        start, length, checksum = self._places[key]
        with self._path.open("rb") as file:
            file.seek(start)
            value = file.read(length)
        return value if zlib.crc32(value) == checksum else None

    def put_bytes(self, key: str, value: bytes) -> None:
        checksum = zlib.crc32(value)
        header = f"{key} {len(value):016x} {checksum:08x}\n".encode()
        assert len(header) == _HEADER_BYTES - 1, "keys come from cache_key"
        self._read_once()
        with self._lock:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                if file.tell() != self._end:
                    file.truncate(self._end)
                file.write(b"\n" + header + value)
            self._note(key, len(value), checksum)

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)
        self._places, self._end = {}, 0

    def _note(self, key: str, length: int, checksum: int) -> None:
        self._places[key] = self._end + _HEADER_BYTES, length, checksum
        self._end += _HEADER_BYTES + length

    def _read_once(self) -> None:
        with self._lock:
            if not self._is_read and self._path.is_file():
                self._read_headers()
            self._is_read = True

    def _read_headers(self) -> None:
        size = self._path.stat().st_size
        with self._path.open("rb") as file:
            while True:
                file.seek(self._end)
                try:
                    key, length, checksum = file.read(_HEADER_BYTES).decode().split()
                    if self._end + _HEADER_BYTES + int(length, 16) > size:
                        return
                    self._note(key, int(length, 16), int(checksum, 16))
                except ValueError:
                    return
