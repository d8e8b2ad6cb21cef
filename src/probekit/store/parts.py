"""A part: an immutable group of arrays for some traces, committed by writing its `zarr.json` last."""

import uuid
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec
from zarr.storage import MemoryStore

from probekit.errors import ProbekitError
from probekit.files import write_bytes
from probekit.store.layout import Entry, Grid, Plan, Record, features_of, has_layers, read_group, write_group

_CHUNK_BYTES = 2**22  # of a sequence array, so that one trace can be read without the rest


def write_part(root: Path, plan: Plan, records: Sequence[Record], settings: Mapping[str, Any]) -> None:
    folder = root / "parts" / uuid.uuid4().hex
    text = np.array([record.text for record in records], dtype=np.dtypes.StringDType())
    shards = {"text": _write_array(folder / "text", text, (len(text), 1), ("trace", "field"))}
    for signal in records[0].vectors:
        values = np.stack([record.vectors[signal] for record in records], axis=2)
        chunks = (1, 1, *values.shape[2:])
        shards[signal] = _write_array(folder / signal, values, chunks, ("pool", "layer", "trace", "column"))
    offsets = {}
    for name in records[0].sequences:
        axis = int(has_layers(name))
        pieces = [record.sequences[name] for record in records]
        offsets[name] = np.cumsum([0, *(piece.shape[axis] for piece in pieces)]).tolist()
        values = np.concatenate(pieces, axis)
        rows, columns = values.shape[axis], values.shape[axis + 1 :]
        count = -(-rows * values.itemsize * int(np.prod(columns)) // _CHUNK_BYTES)
        chunks = (*(1,) * axis, -(-rows // count) if rows else 1, *columns)
        shards[name] = _write_array(folder / name, values, chunks, ("layer", "row", "column")[1 - axis :])
    attributes = {
        "settings": settings,
        "signals": {signal: asdict(grid) for signal, grid in plan.items()},
        "traces": dict(zip(Entry._fields, zip(*(record.entry for record in records), strict=True), strict=True)),
        "offsets": offsets,
        "shards": shards,
    }
    write_group(folder, attributes)


def _write_array(
    folder: Path, values: np.ndarray, chunks: tuple[int, ...], axes: tuple[str, ...]
) -> dict[str, Any] | None:
    """Encode in memory, because zarr's own writes are not synced to disk. Describes the array's one shard."""
    encoded: dict[str, Any] = {}
    array = zarr.create_array(
        MemoryStore(encoded),
        shape=values.shape,
        dtype=values.dtype,
        chunks=chunks,
        shards=tuple(max(1, -(-size // chunk)) * chunk for size, chunk in zip(values.shape, chunks, strict=True)),
        compressors=Crc32cCodec(),
        chunk_key_encoding={"name": "default", "separator": "."},
        dimension_names=axes[: values.ndim],
        config={"write_empty_chunks": True},
    )
    if values.size:
        array[...] = values
    shard = None
    for key, buffer in encoded.items():
        content = buffer.as_numpy_array().data
        write_bytes(folder / key, content)
        if key != "zarr.json":
            shard = {"key": key, "bytes": content.nbytes, "crc32": zlib.crc32(content)}
    return shard


class Part:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        attributes = read_group(folder)
        self.settings: dict[str, Any] = attributes["settings"]
        self.traces: dict[str, list[Any]] = attributes["traces"]
        self.offsets: dict[str, list[int]] = attributes["offsets"]
        self.shards: dict[str, dict[str, Any] | None] = attributes["shards"]
        self.plan = {
            signal: Grid(tuple(grid["pools"]), tuple(grid["layers"])) for signal, grid in attributes["signals"].items()
        }
        self.features = frozenset(features_of(self.plan))

    def read(self, name: str, index: Any) -> np.ndarray:
        """zarr reads a missing shard as zeros, so that is checked here. Each chunk's checksum does the rest."""
        shard = self.shards[name]
        try:
            if shard and (self.folder / name / shard["key"]).stat().st_size != shard["bytes"]:
                raise ValueError("its size has changed")
            return np.asarray(zarr.open_array(self.folder / name, mode="r", zarr_format=3)[index])
        except (OSError, ValueError) as error:
            raise ProbekitError(
                f"{self.folder / name} is missing or damaged ({error}). "
                f"Delete {self.folder}, and run `probekit extract` again to replace it."
            ) from error


def read_parts(root: Path) -> list[Part]:
    return [Part(path.parent) for path in sorted(root.glob("parts/*/zarr.json"))]
