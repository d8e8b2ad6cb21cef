"""The folder that a command writes into. It may hold the user's own files too."""

from collections.abc import Collection, Iterable
from pathlib import Path

from probekit.core.errors import ProbekitError
from probekit.core.files import read_json, write_json

_CLAIMS = ".probekit.json"


def require_free(folder: Path, names: Iterable[str]) -> None:
    """Refuse if any of these names is taken by something that probekit did not make."""
    if folder.exists() and not folder.is_dir():
        raise ProbekitError(f"{folder} is a file. Give a folder as --out.")
    own = _claims(folder)
    for path in (folder / name for name in names if name not in own):
        if path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise ProbekitError(f"{path} exists, and probekit did not make it. Move it, or give a new --out.")


def claim(folder: Path, names: Collection[str]) -> None:
    """Note the names before writing under them, so that a killed command can still be run again."""
    if not (own := _claims(folder)).issuperset(names):
        write_json(folder / _CLAIMS, {"format_version": 1, "names": sorted(own.union(names))})


def _claims(folder: Path) -> set[str]:
    return set(read_json(folder / _CLAIMS)["names"]) if (folder / _CLAIMS).exists() else set()
