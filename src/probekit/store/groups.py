"""The Zarr groups that make up a store: its root, and the immutable ones that writers commit.

A group exists once its `zarr.json` does. A receipt is written after that, so that a committed group which has
gone missing can be told from one that a killed job never finished, and so that what it held is known.
"""

import json
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.core.files import check_version
from probekit.store.location import Location, names_in, put, put_new, remove

FORMAT_VERSION = 3
PARTS, LABELS, _RECEIPTS = "parts", "labels", "receipts"
_KIND = "probekit-store"


@dataclass(frozen=True)
class Damage:
    path: str  # from the store's root
    problem: str

    def __str__(self) -> str:
        return f"{self.path} {self.problem}"

    def error(self, root: Location) -> ProbekitError:
        return ProbekitError(
            f"Part of {root} is missing or damaged: {self}. `probekit verify` lists all damage, and running "
            "`probekit extract` again, on each file that went into the store, mends it."
        )


def is_unused(root: Location) -> bool:
    return not root.is_file() and not names_in(root)


def read_root(root: Location) -> dict[str, Any] | None:
    """The root's attributes, or None if the folder is a store that has lost them."""
    if not root.exists():
        raise ProbekitError(f"The store {root} does not exist. Check the path, or make it with `probekit extract`.")
    attributes = _attributes(root) or {}
    if attributes.get("format") == _KIND:
        check_version(attributes, FORMAT_VERSION, root)
        return attributes if _is_sound(attributes) else None
    if (_attributes(root / _RECEIPTS) or {}).get("format") == _KIND:
        return None
    raise ProbekitError(f"{root} is not a probekit store. Give a store's folder, or a new path for a new one.")


def start_store(root: Location, recipe: Mapping[str, Any], replace_root: bool = False) -> dict[str, Any]:
    """Make the store if no one has yet. Returns its recipe, which is another job's if that one came first."""
    content = _encode({"format": _KIND, "format_version": FORMAT_VERSION, "recipe": recipe})
    if replace_root:
        put(root / "zarr.json", content)
    elif not (root / "zarr.json").exists():
        put_new(root / "zarr.json", content)
    for name in (_RECEIPTS, PARTS, LABELS):
        if _attributes(root / name) is None:
            put(root / name / "zarr.json", _encode({"format": _KIND}))
    attributes = read_root(root)
    if attributes is None:
        raise Damage("zarr.json", "is unreadable").error(root)
    return attributes["recipe"]


def upgrade(root: Location) -> None:
    """Call it before adding a table, which is of today's version."""
    attributes = read_root(root)
    if attributes and attributes["format_version"] < FORMAT_VERSION:
        put(root / "zarr.json", _encode(attributes | {"format_version": FORMAT_VERSION}))


def commit(root: Location, kind: str, name: str, attributes: Mapping[str, Any], receipt: Mapping[str, Any]) -> bool:
    """Add a group, unless another job has taken its name."""
    created = put_new(root / kind / name / "zarr.json", _encode(attributes))
    if created:
        put(root / _RECEIPTS / f"{kind}-{name}" / "zarr.json", _encode(receipt))
    return created


def discard(root: Location, group: str) -> None:
    """Remove a group such as `parts/<name>`, in an order that is safe to interrupt."""
    remove(root / _RECEIPTS / group.replace("/", "-"))
    (root / group / "zarr.json").unlink(missing_ok=True)
    remove(root / group)


class Groups:
    """The groups of one kind, as they are now."""

    def __init__(self, root: Location, kind: str) -> None:
        # Receipts are listed first, so that a group which is committed meanwhile does not look lost.
        receipts = {name.partition("-")[2] for name in names_in(root / _RECEIPTS) if name.startswith(f"{kind}-")}
        names = sorted(receipts.union(name for name in names_in(root / kind) if "." not in name))
        self.sound: dict[str, dict[str, Any]] = {}
        self.damaged: dict[str, Damage] = {}
        self.receipts: dict[str, dict[str, Any]] = {}  # of the damaged ones, where they can be read
        self.unfinished: list[str] = []
        folders = [root / kind / name for name in names]
        with ThreadPoolExecutor(16) as threads:  # over a network, many at once
            contents = map(_content, folders) if isinstance(root, Path) else threads.map(_content, folders)
        for name, content in zip(names, contents, strict=True):
            attributes = _decode(content)
            if attributes and _is_sound(attributes):
                self.sound[name] = attributes
            elif content is None and name not in receipts:
                self.unfinished.append(name)
            else:
                problem = "is missing" if content is None else "fails its checksum"
                self.damaged[name] = Damage(f"{kind}/{name}/zarr.json", problem)
                receipt = _attributes(root / _RECEIPTS / f"{kind}-{name}")
                if receipt and _is_sound(receipt):
                    self.receipts[name] = receipt


def _encode(attributes: Mapping[str, Any]) -> bytes:
    group = {"zarr_format": 3, "node_type": "group", "attributes": {**attributes, "crc32": _checksum(attributes)}}
    return json.dumps(group, allow_nan=False).encode() + b"\n"


def _is_sound(attributes: Mapping[str, Any]) -> bool:
    return attributes.get("crc32") == _checksum(attributes)


def _checksum(attributes: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: value for key, value in attributes.items() if key != "crc32"}).encode())


def _attributes(folder: Location) -> dict[str, Any] | None:
    return _decode(_content(folder))


def _content(folder: Location) -> bytes | None:
    try:
        return (folder / "zarr.json").read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def _decode(content: bytes | None) -> dict[str, Any] | None:
    try:
        return dict(json.loads(content or b"")["attributes"])
    except (ValueError, KeyError, TypeError):
        return None
