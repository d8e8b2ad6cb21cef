"""Reading a store."""

from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from probekit.display import as_html
from probekit.errors import ProbekitError
from probekit.store import frames
from probekit.store.index import Index
from probekit.store.layout import Feature, has_layers, plans_for, resolve_layers
from probekit.store.location import Location, locate
from probekit.store.summary import store_facts

_Names = str | Sequence[str] | None
_Layers = int | Sequence[int] | None


class Store:
    """The traces that were complete when the store was opened.

    `traces` is a DataFrame with one row for each: id, problem_id, correct, cut_off, grade_reason, digest,
    prompt_tokens and response_tokens. `recipe` says how the values were made.
    """

    def __init__(self, path: str | PathLike[str] | Location) -> None:
        self.path = locate(path)
        self._index = Index(self.path)  # for the rest of probekit, but no part of its public interface
        if self._index.damage:
            raise self._index.damage[0].error(self.path)
        self.recipe = self._index.recipe
        self.traces = self._index.traces

    def __repr__(self) -> str:
        return f"<Store {self.path}: {len(self.traces)} traces of {self.recipe['model']}>"

    def _repr_html_(self) -> str:
        return as_html([[["Store", self.path], *store_facts(self.describe())]])

    def features(self, signal: str, layer: int | None = None, pool: str | None = None) -> np.ndarray:
        """A float32 array [trace, feature], with rows as in `traces`. A trace whose span is empty is NaN.

        `topk` takes no layer, and `ig` no layer or pool. The pool is `mean` unless another is named.
        """
        return self._index.read(Feature(signal, layer, pool or (None if signal == "ig" else "mean")))

    def sequences(
        self, name: str, layer: int | None = None, ids: Iterable[str] | None = None
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Each trace's id and per-token values, such as `topk.tokens` or `mlp.steps`, in the order on disk."""
        if name not in (names := self._index.sequences):
            raise ProbekitError(f"{self.path} has no sequence {name!r}. It has: {', '.join(names)}.")
        if layer is not None and not has_layers(name):
            raise ProbekitError(f"{name} has no layers. Leave the layer out.")
        traces = self.traces["id"].to_numpy()
        lengths = (self.traces["prompt_tokens"] + self.traces["response_tokens"]).to_numpy()
        for row, piece in self._index.pieces(name, layer, None if ids is None else self._mask(list(ids))):
            if name.endswith(".rows"):
                piece = piece.reshape(-1, lengths[row], piece.shape[1]).transpose(2, 0, 1)
            yield traces[row], piece

    def texts(self, responses: bool = True) -> Iterator[tuple[str, ...]]:
        """Each trace's id, question and (unless declined) response, in the order on disk."""
        for part, rows, _ in self._index.holdings_of("text"):
            text = part.read("text", np.s_[:, : 1 + responses])
            yield from ((part.traces["id"][row], *text[row]) for row in rows)

    def to_xarray(self, signals: _Names = None, layers: _Layers = None, pool: _Names = None) -> Any:
        """An `xarray.Dataset` in memory, with a variable for each signal and the labels as coordinates.

        By default it holds every pooled feature. Where a signal lacks a layer or pool that another has, it is NaN.
        """
        return frames.to_xarray(self._index, self._chosen(signals, layers, pool))

    def to_pandas(self, signals: _Names = None, layers: _Layers = None, pool: _Names = None) -> pd.DataFrame:
        """`traces`, with a column such as `mlp.3.mean.0` for each value. By default, of every pooled feature."""
        return frames.to_pandas(self._index, self._chosen(signals, layers, pool))

    def describe(self) -> dict[str, Any]:
        """What `probekit info` shows."""
        traces = self.traces
        finished = traces["correct"][~traces["cut_off"].astype(bool)]
        partial = {feature for feature, held in self._index.coverage.items() if not held.all()}
        return {
            "format_version": self._index.version,
            **self.recipe,
            "traces": len(traces),
            "pending_traces": self._index.pending,
            "problems": traces["problem_id"].nunique(),
            "right": int(finished.sum()),
            "wrong": int((~finished).sum()),
            "cut_off": len(traces) - len(finished),
            "unlabelled": int(finished.isna().sum()),
            "response_tokens": int(traces["response_tokens"].sum()),
            "signals": _grids(self._index.complete),
            "unfinished_signals": _grids(partial),
            "ig": self._index.settings.get("ig"),
            "sampling": self._index.sampling,
            "bytes": sum(part.nbytes for part in self._index.parts),
        }

    def _chosen(self, signals: _Names, layers: _Layers, pools: _Names) -> list[Feature]:
        signals, layers, pools = (
            None if each is None else np.ravel(each).tolist() for each in (signals, layers, pools)
        )
        numbers = layers and resolve_layers(layers, self.recipe["layers"], self.recipe["model"])
        return self._index.pooled(signals, numbers, pools)

    def _mask(self, ids: list[str]) -> np.ndarray:
        if unknown := sorted(set(ids) - set(self.traces["id"])):
            raise ProbekitError(f"{self.path} has no trace {unknown[0]!r}. Take ids from store.traces.")
        return self.traces["id"].isin(ids).to_numpy()


def open_store(path: str | PathLike[str] | Location) -> Store:
    """Open a store that `extract` wrote, in a folder or at an fsspec URL. This loads no signals and no text."""
    return Store(path)


def _grids(features: Iterable[Feature]) -> dict[str, dict[str, Any]]:
    """Each signal's layers and pools. Pools that are held at other layers follow under `also`."""
    described: dict[str, dict[str, Any]] = {}
    for plan in plans_for(features):
        for signal, grid in plan.items():
            listing = {
                "layers": [layer for layer in grid.layers if layer is not None],
                "pools": [pool for pool in grid.pools if pool],
            }
            if described.setdefault(signal, listing) is not listing:
                described[signal].setdefault("also", []).append(listing)
    return described
