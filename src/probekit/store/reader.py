"""Reading a store."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from probekit.errors import ProbekitError
from probekit.store.index import Index
from probekit.store.layout import Feature, has_layers, plans_for


class Store:
    """The traces that were complete when the store was opened.

    `traces` is a DataFrame with one row for each: id, problem_id, correct, cut_off, grade_reason, digest,
    prompt_tokens and response_tokens. `recipe` says how the values were made.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._index = Index(self.path)  # for the rest of probekit, but no part of its public interface
        self.recipe = self._index.recipe
        self.traces = self._index.traces

    def __repr__(self) -> str:
        return f"<Store {self.path}: {len(self.traces)} traces of {self.recipe['model']}>"

    def features(self, signal: str, layer: int | None = None, pool: str | None = None) -> np.ndarray:
        """A float32 array [trace, feature], with rows as in `traces`. A trace whose span is empty is NaN.

        `topk` takes no layer, and `ig` no layer or pool. The pool is `mean` unless another is named.
        """
        feature = Feature(signal, layer, pool or (None if signal == "ig" else "mean"))
        result = None
        for part, rows, places in self._index.holdings(feature):
            grid = part.plan[signal]
            if feature.pool not in grid.vector_pools:
                raise ProbekitError(
                    f"The pool {pool} has several rows for each trace. Read it with store.sequences('{signal}.{pool}')."
                )
            values = part.read(signal, (grid.vector_pools.index(feature.pool), grid.layers.index(layer)))
            if result is None:
                result = np.empty((len(self.traces), values.shape[1]), dtype=np.float32)
            result[places] = values[rows]
        assert result is not None
        return result

    def sequences(
        self, name: str, layer: int | None = None, ids: Iterable[str] | None = None
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Each trace's id and per-token values, such as `topk.tokens` or `mlp.steps`, in the order on disk."""
        names = sorted({stored for part in self._index.parts for stored in part.offsets})
        if name not in names:
            raise ProbekitError(f"{self.path} has no sequence {name!r}. It has: {', '.join(names)}.")
        if layer is not None and not has_layers(name):
            raise ProbekitError(f"{name} has no layers. Leave the layer out.")
        signal, _, pool = name.partition(".")
        holdings = (
            self._index.holdings(Feature(signal, layer, pool)) if has_layers(name) else self._index.holdings_of(name)
        )
        wanted = np.ones(len(self.traces), bool) if ids is None else self._mask(list(ids))
        for part, rows, places in holdings:
            if not len(rows := rows[wanted[places]]):
                continue
            offsets = part.offsets[name]
            first, last = offsets[rows[0]], offsets[rows[-1] + 1]
            leading = (part.plan[signal].layers.index(layer),) if has_layers(name) else ()
            values = part.read(name, (*leading, slice(first, last)))
            for row in rows:
                piece = values[offsets[row] - first : offsets[row + 1] - first]
                if pool == "rows":
                    length = part.traces["prompt_tokens"][row] + part.traces["response_tokens"][row]
                    piece = piece.reshape(-1, length, piece.shape[1]).transpose(2, 0, 1)
                yield part.traces["id"][row], piece

    def texts(self, responses: bool = True) -> Iterator[tuple[str, ...]]:
        """Each trace's id, question and (unless declined) response, in the order on disk."""
        for part, rows, _ in self._index.holdings_of("text"):
            text = part.read("text", np.s_[:, : 1 + responses])
            yield from ((part.traces["id"][row], *text[row]) for row in rows)

    def describe(self) -> dict[str, Any]:
        """What `probekit info` shows."""
        traces = self.traces
        finished = traces["correct"][~traces["cut_off"].astype(bool)]
        partial = {feature for feature, held in self._index.coverage.items() if not held.all()}
        return {
            "format_version": self._index.version,
            **self.recipe,
            "traces": len(traces),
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
            "bytes": sum(shard["bytes"] for part in self._index.parts for shard in part.shards.values() if shard),
        }

    def _mask(self, ids: list[str]) -> np.ndarray:
        if unknown := sorted(set(ids) - set(self.traces["id"])):
            raise ProbekitError(f"{self.path} has no trace {unknown[0]!r}. Take ids from store.traces.")
        return self.traces["id"].isin(ids).to_numpy()


def open_store(path: str | PathLike[str]) -> Store:
    """Open a store that `extract` wrote. This loads no signals and no text."""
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
