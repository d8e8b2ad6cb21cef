"""A store as one HDF5 file, written a part's layer at a time. `docs/formats.md` describes its layout."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from probekit.core.console import progress, warn
from probekit.core.errors import ProbekitError, missing_extra
from probekit.core.files import exclusive, replacing
from probekit.core.vocabulary import VECTOR_POOLS
from probekit.store.index import Index
from probekit.store.layout import Feature, pool_of

try:
    import h5py
except ImportError:
    raise missing_extra("`export`", "export") from None

FORMAT_VERSION = 1
_KIND = "probekit-export"


def export_store(index: Index, out: Path) -> None:
    if out.exists() and not _is_export(out):
        raise ProbekitError(f"{out} exists, and `probekit export` did not write it. Give a new --out.")
    if unfinished := sorted(index.coverage.keys() - index.complete):
        warn(f"left out {len(unfinished)} feature(s) that only some traces have, such as {unfinished[0]}.")
    layers: dict[tuple[str, str | None], list[Any]] = defaultdict(list)
    for signal, layer, pool in sorted(index.complete):
        layers[signal, pool].append(layer)
    pooled = {key: held for key, held in layers.items() if key[1] in (None, *VECTOR_POOLS)}
    sequences: dict[str, list[Any]] = {}
    for name in filter(index.all_have, index.sequences):
        held = layers.get((name.partition(".")[0], pool_of(name))) if index.has_layers(name) else [None]
        sequences |= {name: held} if held else {}

    with exclusive(out), replacing(out) as raw, h5py.File(raw, "w") as file:
        file.attrs.update(
            format=_KIND,
            format_version=FORMAT_VERSION,
            recipe=json.dumps(index.settings),
            sampling=json.dumps(index.sampling),
        )
        _write_traces(file.create_group("traces"), index)
        with progress("export", len(pooled) + len(sequences), "array") as bar:
            for (signal, pool), held in pooled.items():
                _write_pooled(file, index, signal, pool, held)
                bar.update()
            for name, held in sequences.items():
                _write_sequence(file.create_group(f"sequences/{name}"), index, name, held)
                bar.update()


def _is_export(path: Path) -> bool:
    if not path.is_file() or not h5py.is_hdf5(path):
        return False
    with h5py.File(path) as file:
        return file.attrs.get("format") == _KIND


def _write_traces(group: Any, index: Index) -> None:
    traces = index.traces
    for name in ("id", "problem_id", "grade_reason", "digest"):
        group[name] = _strings(traces[name].fillna(""))
    group["correct"] = traces["correct"].astype("Int8").to_numpy(np.int8, na_value=-1)
    group["correct"].attrs["meaning"] = "1 right, 0 wrong, -1 no label"
    group["cut_off"] = traces["cut_off"].to_numpy(bool)
    for name in ("prompt_tokens", "response_tokens"):
        group[name] = traces[name].to_numpy(np.int64)
    columns = [group.create_dataset(name, (len(traces),), h5py.string_dtype()) for name in ("question", "response")]
    for part, rows, places in index.holdings("text"):
        order = places.argsort()
        for column, texts in zip(columns, part.read("text", ...)[rows[order]].T, strict=True):
            column[places[order]] = _strings(texts)


def _strings(texts: Any) -> np.ndarray:
    """HDF5 cannot hold a NUL in a string, so that becomes its symbol."""
    return np.array([text.replace("\0", "\u2400") for text in texts], dtype=h5py.string_dtype())


def _write_pooled(file: Any, index: Index, signal: str, pool: str | None, layers: list[Any]) -> None:
    name = f"features/{signal}/{pool}" if pool else f"features/{signal}"
    dataset = _layered(file, name, layers, (len(index.traces), index.width(signal)), np.dtype("f4"))
    for place, layer in enumerate(layers):
        dataset[... if layer is None else place] = index.read(Feature(signal, layer, pool))


def _write_sequence(group: Any, index: Index, name: str, layers: list[Any]) -> None:
    lengths = np.zeros(len(index.traces), np.int64)
    for part, rows, places in index.holdings(name):
        lengths[places] = np.diff(part.offsets[name])[rows]
    group["offsets"] = offsets = np.concatenate([[0], lengths.cumsum()])
    dataset = None
    for place, layer in enumerate(layers):
        for row, values in index.pieces(name, layer):
            if dataset is None:
                dataset = _layered(group, "values", layers, (offsets[-1], *values.shape[1:]), values.dtype)
            dataset[*(() if layer is None else (place,)), offsets[row] : offsets[row + 1]] = values


def _layered(group: Any, name: str, layers: list[Any], shape: tuple[int, ...], dtype: np.dtype) -> Any:
    if layers == [None]:
        return group.create_dataset(name, shape, dtype)
    dataset = group.create_dataset(name, (len(layers), *shape), dtype)
    dataset.attrs["layers"] = layers
    return dataset
