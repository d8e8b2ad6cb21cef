"""The files that a folder or a glob stands for."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

from probekit.core.errors import ProbekitError
from probekit.data.adapters import ADAPTERS
from probekit.data.text import COMPRESSIONS

TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".xlsx", *(adapter.suffix for adapter in ADAPTERS if adapter.suffix))


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def is_readable(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES or uncompressed(path).suffix.lower() in TEXT_SUFFIXES


def is_glob(path: Path) -> bool:
    return bool(re.search(r"[*?[]", str(path))) and not path.exists()


def files_of(path: Path) -> list[Path]:
    """A folder's own files, or if it has none, those of the folders in it. Shard 2 comes before shard 10."""
    if is_glob(path):
        found = _shards(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (the pattern may be absolute)
    elif path.is_dir():
        below = (each for each in path.rglob("*") if not any(p.startswith(".") for p in each.relative_to(path).parts))
        found = _shards(path.iterdir()) or _shards(below)
    else:
        return [path]
    if not found:
        raise ProbekitError(f"{path}: file not found. It must hold or match one of: {', '.join(SUFFIXES)}.")
    return found


def would_include(source: Path, file: Path) -> bool:
    """Whether this folder or glob would stand for the file too, once that is written."""
    if source.is_dir():
        return file.resolve().parent in {source.resolve(), *(each.resolve().parent for each in files_of(source))}
    return is_glob(source) and file.absolute().match(str(source.absolute()))


def _shards(paths: Iterable[Path]) -> list[Path]:
    visible = (path for path in paths if not path.name.startswith((".", "~$")))  # the second is Excel's lock
    readable = (path for path in visible if is_readable(path) and path.is_file())
    files = (path for path in readable if not any(adapter.skips(path) for adapter in ADAPTERS))
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), str(path)))
