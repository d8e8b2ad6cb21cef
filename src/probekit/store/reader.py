"""Reading a store."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from probekit.core.cache import cache_key
from probekit.core.display import as_html
from probekit.core.errors import ProbekitError, missing_extra
from probekit.core.memory import host_memory
from probekit.core.vocabulary import STEP_MEANS
from probekit.store.forced import ForcedTables, forced_tables
from probekit.store.index import Index
from probekit.store.layout import FORCED, STEP_RULE, Feature, grids_for, resolve_layers
from probekit.store.location import Location, locate
from probekit.store.parts import Part
from probekit.store.steps import require_steps, steps_table
from probekit.store.summary import SignalInfo, StoreInfo, store_facts

_Names = str | Sequence[str] | None
_Layers = int | Sequence[int] | None
_TEXTS = ["question", "response"]


class Store:
    """The traces that were complete when the store was opened.

    `traces` is a DataFrame with one row for each: id, problem_id, correct, cut_off, grade_reason, digest,
    prompt_tokens and response_tokens. `traces_with()` adds the text and your own columns. `recipe` says how the values
    were made. A transcript's response is the
    assistant's turns, and `turns` has their [start, end) in its `token_ids`. All other tokens count as the prompt's.
    """

    def __init__(self, path: str | PathLike[str] | Location) -> None:
        self.path = locate(path)
        self.storage_options = getattr(self.path, "storage_options", {})  # fsspec's, such as the keys to a bucket
        self._index = Index(self.path)
        if self._index.damage:
            raise self._index.damage[0].error(self.path)
        self.recipe, self.traces = self._index.recipe, self._index.traces
        self.settings = self._index.settings  # the recipe, with the settings of `ig` and of the user's own signals
        self.sampling = self._index.sampling  # each way in which the traces were sampled
        self.answers = self._index.answers  # by id, as `LabelRow` has them
        self.columns = self._index.columns  # likewise
        self.part_facts = {name: row.parts for name, row in self._index.labels.by_id.items() if row.parts}
        self.turns = {name: row.turns for name, row in self._index.labels.by_id.items() if row.turns}
        self.too_long = self._index.labels.too_long  # traces that --skip-long left out
        self.pending_traces = self._index.pending  # listed by a job, and not extracted yet

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Store {self.path}: {len(self.traces)} traces of {self.recipe['model']}>"

    def _repr_html_(self) -> str:
        return as_html([[["Store", self.path], *store_facts(self.describe())]])

    @property
    def stored(self) -> set[Feature]:
        """The features that every trace has."""
        return self._index.complete

    @property
    def has_responses(self) -> bool:
        return bool(self.traces["response_tokens"].any())

    def width(self, signal: str) -> int:
        return self._index.width(signal)

    def features(self, signal: str, layer: int | None = None, pool: str | None = None) -> np.ndarray:
        """A float32 array [trace, feature], with rows as in `traces`. A trace whose span is empty is NaN.

        `topk` takes no layer, and `ig` no layer or pool. Layer -1 is the model's last.
        The pool is `mean` unless another is named.
        """
        has_pools = Feature(signal, None, None) not in self._index.coverage
        return self._index.read(Feature(signal, self._layer(layer), pool or ("mean" if has_pools else None)))

    @cached_property
    def steps(self) -> pd.DataFrame:
        """A row for each step, in the order of `traces`: id, step (from 0) and end (the response's tokens so far).

        After `--force-answers`, the steps of the thinking also have forced_answer, settled, agrees, forced_correct,
        forced_probability, forced_confidence and forced_tokens.
        """
        steps = steps_table(self._index)
        return steps.merge(self._forced.at_steps, how="left") if FORCED in self._index.coverage else steps

    @property
    def thinking(self) -> pd.DataFrame:
        """After `--force-answers`, a row for each trace that thinks: id, start, end and final_answer.

        Its other columns are those of `steps`, for the answer that is forced before any thought.
        """
        return self._forced.at_once

    @cached_property
    def _forced(self) -> ForcedTables:
        if FORCED not in self.stored:
            how_many = "only some of its" if FORCED in self._index.coverage else "none of its"
            raise ProbekitError(
                f"{self.path} has forced answers for {how_many} traces. Run `probekit extract` on them again, with "
                "--force-answers."
            )
        return forced_tables(self._index)

    def step_features(
        self, signal: str, layer: int | None = None, pool: str = "mean", ids: Iterable[str] | None = None
    ) -> np.ndarray:
        """A float32 array [step, feature] of each step's `mean` or `last` token, with rows as in `steps`.

        With `ids`, it has only the rows of those traces.
        """
        if pool not in ("mean", "last"):
            raise ProbekitError(f"A step has no pool {pool!r}. Pick mean or last.")
        require_steps(self._index)
        self._index.holdings(Feature(signal, self._layer(layer), "steps"))  # it says what is stored instead
        found = self.sequences(f"{signal}.{STEP_MEANS if pool == 'mean' else 'steps'}", layer, ids)
        return np.concatenate([values for _, values in found] or [np.empty((0, 0), np.float32)])

    def sequences(
        self, name: str, layer: int | None = None, ids: Iterable[str] | None = None, *, ordered: bool = True
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Each trace's id and per-token values, such as `topk.tokens` or `mlp.steps`, in the order of `traces`.

        Without `ordered`, they come as they lie on disk, which takes less time and memory in a large store.
        """
        names = self._index.sequences
        if name not in names:
            raise ProbekitError(f"{self.path} has no sequence {name!r}. It has: {', '.join(names)}.")
        if layer is not None and not self._index.has_layers(name):
            raise ProbekitError(f"{name} has no layers. Leave the layer out.")
        traces = self.traces["id"].to_numpy()
        lengths = (self.traces["prompt_tokens"] + self.traces["response_tokens"]).to_numpy()
        wanted = None if ids is None else self._mask(list(ids))
        for row, piece in self._index.pieces(name, self._layer(layer), wanted, ordered):
            if name.endswith(".rows"):
                piece = piece.reshape(-1, lengths[row], piece.shape[1]).transpose(2, 0, 1)
            yield traces[row], piece

    def response_masks(
        self, ids: Iterable[str] | None = None, *, ordered: bool = True
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Each trace's id, its token ids, and which of those are its response's."""
        prompts = dict(zip(self.traces["id"], self.traces["prompt_tokens"], strict=True))
        for trace, tokens in self.sequences("token_ids", ids=ids, ordered=ordered):
            mask = np.zeros(len(tokens), bool)
            for start, end in self.turns.get(trace) or [[prompts[trace], len(tokens)]]:
                mask[start:end] = True
            yield trace, tokens, mask

    def texts(self, responses: bool = True, *, ordered: bool = True) -> Iterator[tuple[str, ...]]:
        """Each trace's id, question and (unless declined) response, in the order of `traces` if `ordered`."""
        ids = self.traces["id"].to_numpy()
        return ((ids[row], *text) for row, text in self._index.texts(responses, ordered))

    def traces_with(self, *columns: str) -> pd.DataFrame:
        """`traces`, with `question`, `response` and the file's own columns: those that are named, or else all.

        A store keeps the cells that are numbers or short texts. One named like a column of `traces` gains `source_`.
        """
        own = pd.DataFrame([self.columns.get(name, {}) for name in self.traces["id"]], self.traces.index)
        own = own.rename(columns={name: f"source_{name}" for name in (*self.traces, *_TEXTS)})
        known = [*_TEXTS, *own]
        if unknown := [name for name in columns if name not in (*known, *self.traces)]:
            raise ProbekitError(f"{self.path} has no column {unknown[0]!r}. It can add: {', '.join(known)}.")
        wanted = [name for name in dict.fromkeys(columns or known) if name in known]
        if not set(wanted).isdisjoint(_TEXTS):
            own[_TEXTS] = pd.DataFrame([texts for _, *texts in self.texts()], self.traces.index, _TEXTS)
        return self.traces.join(own[wanted])

    def digest(self, features: Iterable[Feature]) -> str:
        """Of the traces, all that is recorded of them, and the values of these features. Others make no difference."""
        held = {each: self._index.holdings(each) for each in features if each in self.stored}
        unused = [] if any(each.pool == "steps" for each in held) else [STEP_RULE]
        unused += [] if FORCED in held else [FORCED.signal]
        settings = {name: value for name, value in self.settings.items() if name not in unused}
        gradings = [[row.grading for row in self._index.labels.by_id.values()]] if FORCED in held else []
        return cache_key(
            traces=self.traces.to_json(),
            recorded=[self.answers, self.columns, settings, self.sampling, *gradings],
            values={str(each): {_checksums(part, each) for part, _, _ in own} for each, own in held.items()},
        )

    def to_xarray(self, signals: _Names = None, layers: _Layers = None, pool: _Names = None) -> Any:
        """An `xarray.Dataset` in memory, with a variable for each signal and the labels as coordinates.

        By default it holds every pooled feature. Where a signal lacks a layer or pool that another has, it is NaN.
        """
        try:
            import xarray
        except ImportError:
            raise missing_extra("to_xarray", "export") from None
        features = self._pooled_if_room(signals, layers, pool)
        axes: dict[str, list[Any]] = {
            "pool": list(dict.fromkeys(feature.pool for feature in features if feature.pool)),
            "layer": sorted({feature.layer for feature in features if feature.layer is not None}),
        }
        variables = {}
        for signal in dict.fromkeys(feature.signal for feature in features):
            own = [feature for feature in features if feature.signal == signal]
            used = [axis for axis in axes if getattr(own[0], axis) is not None]
            values = np.full((len(self.traces), *(len(axes[axis]) for axis in used), self.width(signal)), np.nan, "f4")
            for feature in own:
                place: list[Any] = [axes[axis].index(getattr(feature, axis)) for axis in used]
                values[:, *place] = self._index.read(feature)
            variables[signal] = (("trace", *used, f"{signal}_column"), values)
        table = self.traces.astype({"correct": "Float64"}).astype({"correct": float}).fillna({"grade_reason": ""})
        coordinates: dict[str, Any] = {
            name: ("trace", column.to_numpy()) for name, column in table.items() if name != "id"
        }
        coordinates |= {"trace": table["id"].to_numpy()} | {axis: values for axis, values in axes.items() if values}
        return xarray.Dataset(variables, coordinates, {"recipe": json.dumps(self.settings)})

    def to_pandas(self, signals: _Names = None, layers: _Layers = None, pool: _Names = None) -> pd.DataFrame:
        """`traces`, with a column such as `mlp.3.mean.0` for each value. By default, of every pooled feature."""
        blocks = [self.traces]
        for feature in self._pooled_if_room(signals, layers, pool):
            prefix = "".join(f"{part}." for part in feature if part is not None)
            blocks.append(pd.DataFrame(self._index.read(feature), copy=False).add_prefix(prefix))
        table = pd.concat(blocks, axis=1)
        table.attrs["recipe"] = self.settings
        return table

    def to_hdf5(self, path: Path) -> None:
        from probekit.store.hdf5 import export_store  # it needs an extra

        export_store(self._index, path)

    def describe(self) -> StoreInfo:
        """What `probekit info` shows."""
        traces = self.traces
        finished = traces["correct"][~traces["cut_off"].astype(bool)]
        return {
            "format_version": self._index.version,
            **cast(StoreInfo, self.recipe),
            "traces": len(traces),
            "pending_traces": self.pending_traces,
            **cast(StoreInfo, {"too_long": self.too_long} if self.too_long else {}),
            "problems": traces["problem_id"].nunique(),
            "right": int(finished.sum()),
            "wrong": int((~finished).sum()),
            "cut_off": len(traces) - len(finished),
            "unlabelled": int(finished.isna().sum()),
            "response_tokens": int(traces["response_tokens"].sum()),
            "signals": _grids(self.stored),
            "unfinished_signals": _grids(self._index.coverage.keys() - self.stored),
            "ig": self.settings.get("ig"),
            "sampling": self.sampling,
            "bytes": sum(part.nbytes for part in self._index.parts),
        }

    def pooled(self, signals: _Names, layers: _Layers, pools: _Names) -> list[Feature]:
        """The matching features that have one vector for each trace. Whatever is named must be stored."""
        signals, layers, pools = (
            None if each is None else np.ravel(each).tolist() for each in (signals, layers, pools)
        )
        numbers = layers and resolve_layers(layers, self.recipe["layers"], self.recipe["model"])
        return self._index.pooled(signals, numbers, pools)

    def _pooled_if_room(self, signals: _Names, layers: _Layers, pools: _Names) -> list[Feature]:
        features = self.pooled(signals, layers, pools)
        widths = {signal: self.width(signal) for signal in {feature.signal for feature in features}}
        needed = 4 * len(self.traces) * sum(widths[feature.signal] for feature in features)
        free = host_memory().free
        if needed > free:
            raise ProbekitError(
                f"These features take {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is free. "
                "Choose fewer signals, layers or pools, or stream them to a file with `probekit export`."
            )
        return features

    def _layer(self, layer: int | None) -> int | None:
        if layer is None or layer >= 0:
            return layer
        return resolve_layers([layer], self.recipe["layers"], self.recipe["model"])[0]

    def _mask(self, ids: list[str]) -> np.ndarray:
        if unknown := sorted(set(ids) - set(self.traces["id"])):
            raise ProbekitError(f"{self.path} has no trace {unknown[0]!r}. Take ids from store.traces.")
        return self.traces["id"].isin(ids).to_numpy()


def open_store(path: str | PathLike[str] | Location) -> Store:
    """Open a store that `extract` wrote, in a folder or at an fsspec URL. This loads no signals and no text."""
    return Store(path)


def _checksums(part: Part, feature: Feature) -> str:
    return str(part.files.get(f"{feature.signal}.{feature.pool}") or part.files[feature.signal])


def _grids(features: Iterable[Feature]) -> dict[str, SignalInfo]:
    """Each signal's layers and pools. Pools that are held at other layers follow under `also`."""
    described: dict[str, SignalInfo] = {}
    for grids in grids_for(features):
        for signal, grid in grids.items():
            listing: SignalInfo = {
                "layers": grid.numbered_layers,
                "pools": [pool for pool in grid.pools if pool],
            }
            if described.setdefault(signal, listing) is not listing:
                described[signal].setdefault("also", []).append(listing)
    return described
