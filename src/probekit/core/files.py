"""Files that appear whole or not at all, and the version check that every stored format shares."""

import errno
import glob
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from probekit.core.errors import ProbekitError


def create(path: Path, content: bytes) -> bool:
    """Write `path` unless it exists. Of several processes that try at once, one succeeds."""
    try:
        with replacing(path, _link) as file:
            file.write(content)
    except FileExistsError:
        return False
    return True


@contextmanager
def replacing(path: Path, place: Callable[[Path, Path], None] = os.replace) -> Iterator[BinaryIO]:
    """Write beside `path`, and move the file into place once it is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        place(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _link(partial: Path, path: Path) -> None:
    try:
        os.link(partial, path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        if path.exists():  # a mounted drive or bucket has no hard links, and so no way to settle a tie
            raise FileExistsError(path) from None
        partial.replace(path)


def lock_of(path: Path, part: str = "") -> FileLock:
    """The system lets go of a lock if its process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}{part}.lock"))


@contextmanager
def exclusive(path: Path, part: str = "") -> Iterator[None]:
    """Hold `path`, or one part of the work on it, against other probekit commands."""
    try:
        held = lock_of(path, part).acquire(blocking=False)
    except Timeout:
        raise ProbekitError(f"Another command is writing {path}. Wait for it, or give a new --out.") from None
    with held:
        if not part:  # no one else is writing, so these are from a command that was killed
            for partial in path.parent.glob(f".{glob.escape(path.name)}.????????.partial"):
                partial.unlink(missing_ok=True)
        yield


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(content)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    write_bytes(path, json.dumps(value, indent=indent, allow_nan=False).encode() + b"\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ProbekitError(f"{path} is damaged ({error}). Make it again, or restore it from a copy.") from None


def read_if_current(path: Path, **inputs: Any) -> dict[str, Any] | None:
    """The record that earlier work left at `path`, if that work had these inputs."""
    record = read_json(path) if path.is_file() else {}
    return record if all(record.get(name) == value for name, value in inputs.items()) else None


def check_version(record: Mapping[str, Any], newest: int, source: object) -> None:
    """Refuse a record that a later probekit wrote, rather than misread it."""
    version = record.get("format_version")
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise ProbekitError(
            f"{source} has format version {version!r}, and this probekit reads up to version {newest}. "
            "Upgrade probekit, or check that probekit wrote it."
        )
