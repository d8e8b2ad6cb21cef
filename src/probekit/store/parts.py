"""A part: an immutable group of arrays for some traces, committed by writing its `zarr.json` last."""

import math
import uuid
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec
from zarr.storage import MemoryStore

from probekit.store.groups import PARTS, Damage, commit, discard
from probekit.store.layout import (
    SPAN_RULES,
    STEP_RULE,
    Entry,
    Feature,
    Grid,
    Grids,
    TraceValues,
    features_of,
    has_layers,
    pool_of,
    span_rule,
)
from probekit.store.location import Location, open_array, put
from probekit.store.precision import COMPRESSOR

_CHUNK_BYTES = 2**22  # of a sequence array, so that one trace can be read without the rest
_READ_BYTES = 2**20


def write_part(root: Location, grids: Grids, records: Sequence[TraceValues], settings: Mapping[str, Any]) -> None:
    name = uuid.uuid4().hex
    try:
        arrays = _write_arrays(root / PARTS / name, grids, records)
    except OSError:
        with suppress(OSError):
            discard(root, f"{PARTS}/{name}")  # a full disk gets its space back
        raise
    signals = {signal: asdict(grid) for signal, grid in grids.items()}
    traces = dict(zip(Entry._fields, zip(*(record.entry for record in records), strict=True), strict=True))
    attributes = {"settings": settings, "signals": signals, "traces": traces} | arrays
    commit(
        root, PARTS, name, attributes, {"signals": signals, "traces": {name: traces[name] for name in ("id", "digest")}}
    )


def _write_arrays(folder: Location, grids: Grids, records: Sequence[TraceValues]) -> dict[str, Any]:
    text = np.array([record.text for record in records], dtype=np.dtypes.StringDType())
    files = {"text": _write_array(folder / "text", text, (len(text), 1), ("trace", "field"))}
    for signal in records[0].vectors:
        values = np.stack([record.vectors[signal] for record in records], axis=2)
        chunks = (1, 1, *values.shape[2:])
        axes = ("pool", "layer", "trace", "column")
        files[signal] = _write_array(folder / signal, values, chunks, axes, signal in records[0].rounded)
    offsets = {}
    for name in records[0].sequences:
        axis = int(has_layers(name, grids))
        pieces = [record.sequences[name] for record in records]
        offsets[name] = np.cumsum([0, *(piece.shape[axis] for piece in pieces)]).tolist()
        values = np.concatenate(pieces, axis)
        rows, columns = values.shape[axis], values.shape[axis + 1 :]
        count = math.ceil(rows * values.itemsize * math.prod(columns) / _CHUNK_BYTES)
        chunks = (*(1,) * axis, math.ceil(rows / count) if rows else 1, *columns)
        compressed = name.partition(".")[0] in records[0].rounded
        files[name] = _write_array(folder / name, values, chunks, ("layer", "row", "column")[1 - axis :], compressed)
    return {"offsets": offsets, "files": files}


def _write_array(
    folder: Location, values: np.ndarray, chunks: tuple[int, ...], axes: tuple[str, ...], compressed: bool = False
) -> dict[str, list[int]]:
    """Encode in memory, because zarr's own writes are not synced to disk. Returns each file's size and CRC-32."""
    encoded: dict[str, Any] = {}
    array = zarr.create_array(
        MemoryStore(encoded),
        shape=values.shape,
        dtype=values.dtype,
        chunks=chunks,
        shards=tuple(max(1, math.ceil(size / chunk)) * chunk for size, chunk in zip(values.shape, chunks, strict=True)),
        compressors=[COMPRESSOR] * compressed + [Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
        dimension_names=axes[: values.ndim],
        config={"write_empty_chunks": True},
    )
    if values.size:
        array[...] = values
    contents = {key: buffer.as_numpy_array().data for key, buffer in encoded.items()}
    for key, content in contents.items():
        put(folder / key, content)
    return {key: [content.nbytes, zlib.crc32(content)] for key, content in contents.items()}


class Contents:
    """Which features of which traces a part holds. Its receipt says this much."""

    def __init__(self, name: str, attributes: Mapping[str, Any]) -> None:
        self.name = name
        self.traces: dict[str, list[Any]] = attributes["traces"]
        self.grids = {
            signal: Grid(tuple(grid["pools"]), tuple(grid["layers"])) for signal, grid in attributes["signals"].items()
        }
        self.features = self._written = frozenset(features_of(self.grids))

    def rows_of(self, digests: Mapping[str, str]) -> list[int]:
        """Its rows of the traces that have these digests, by id. Not every receipt has digests."""
        ids = self.traces["id"]
        own = self.traces.get("digest") or [digests.get(name) for name in ids]
        return [row for row, name in enumerate(ids) if name in digests and digests[name] == own[row]]


class Part(Contents):
    def __init__(self, root: Location, name: str, attributes: Mapping[str, Any]) -> None:
        super().__init__(name, attributes)
        self._root = root
        self.settings: dict[str, Any] = attributes["settings"]
        self.offsets: dict[str, list[int]] = attributes["offsets"]
        self.files: dict[str, dict[str, list[int]]] = attributes["files"]  # by array and file: size and CRC-32
        self._outdated = set[str]()

    def keep_spans_of(self, rules: Mapping[str, Any]) -> None:
        """Leave out of `features` those whose tokens were chosen by other `SPAN_RULES` than these."""
        self._outdated = {name for name in SPAN_RULES if self.settings.get(name) != rules.get(name)}
        self.features = frozenset(
            each for each in self._written if span_rule(each, self.settings) not in self._outdated
        )

    def holds(self, what: Feature | str) -> bool:
        """A feature, or an array."""
        if isinstance(what, Feature):
            return what in self.features
        if STEP_RULE in self._outdated and pool_of(what) == "steps":
            return False
        whole = Feature(what.partition(".")[0], None, None)  # a signal with no pools counts with all its arrays, or not
        return what in self.files and (whole in self.features or whole not in self._written)

    @property
    def nbytes(self) -> int:
        return sum(map(self.array_bytes, self.files))

    def array_bytes(self, array: str) -> int:
        return sum(size for size, _ in self.files[array].values())

    def read(self, array: str, index: Any) -> np.ndarray:
        """zarr reads a missing shard as zeros, so that is checked here. Each chunk's checksum does the rest."""
        folder = self._root / PARTS / self.name / array
        self._require(array, shards_in_full=False)
        try:
            return np.asarray(open_array(folder)[index])
        except ValueError:
            self._require(array, shards_in_full=True)
            raise

    def damage(self, in_full: bool) -> list[Damage]:
        """From the files' sizes, or from every byte."""
        found = (self._check(array, key, in_full) for array, files in self.files.items() for key in files)
        return list(filter(None, found))

    def _require(self, array: str, shards_in_full: bool) -> None:
        for key in self.files[array]:
            if damage := self._check(array, key, shards_in_full or key == "zarr.json"):
                raise damage.error(self._root)

    def _check(self, array: str, key: str, in_full: bool) -> Damage | None:
        (size, expected), name = self.files[array][key], f"{PARTS}/{self.name}/{array}/{key}"
        try:
            found = (self._root / name).stat().st_size
            if found != size:
                return Damage(name, f"has {found:,} bytes, not {size:,}")
            if in_full and _checksum(self._root / name) != expected:
                return Damage(name, "fails its checksum")
        except (FileNotFoundError, NotADirectoryError):
            return Damage(name, "is missing")
        return None


def _checksum(path: Location) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
