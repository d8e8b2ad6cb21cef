"""What a control has to give, and how that becomes a baseline."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from copy import copy
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from probekit.core.cache import Cache, cache_key, code_digest
from probekit.core.console import progress
from probekit.probes.dataset import TraceSet
from probekit.probes.learners import Learner
from probekit.probes.parallel import Sweep, single_threaded
from probekit.probes.predictions import Predictions
from probekit.probes.sweep import Selection
from probekit.probes.targets.base import Target
from probekit.store.layout import Feature
from probekit.store.reader import Store

_TOGETHER = 64  # traces, whose values are kept before the next are begun


class Reading(NamedTuple):
    """A control's values for some of a store's traces."""

    store: Store
    rows: Mapping[str, int]  # there, by id


class Control(ABC):
    name: ClassVar[str]  # of its baseline
    is_like_the_probe: ClassVar[bool] = False  # whether it takes the probe's method, or else logistic regression
    identity: object = True  # of its model, as the results record it
    weight_bytes = 0

    def check(self, stores: Mapping[str, Store], probed: Sequence[Feature]) -> None:  # noqa: B027
        """Refuse stores that it cannot be a control for."""

    @abstractmethod
    def read(self, store: Store, ids: Collection[str], probed: Sequence[Feature], folder: Path) -> Reading:
        """`folder` keeps its work for a second call."""

    def close(self) -> None:  # noqa: B027
        """Free its model's memory."""

    def features(self, store: Store, probed: Sequence[Feature]) -> list[Feature]:
        """Those of its own store, among which each fold chooses."""
        return sorted(store.stored)

    def predictions(self, sets: Sequence[TraceSet], target: Target, sweep: Sweep, folder: Path) -> list[Predictions]:
        """For the training set, held out, and then for each test set. A trace that it cannot read has none."""
        with closing(self):
            found = {
                name: self.read(store, set(traces.only(name).table["id"]), sweep.features, folder)
                for traces in sets
                for name, store in traces.stores.items()
            }
        views, known = zip(*(_view(traces, found) for traces in sets), strict=True)
        if reason := "it can read none of the training traces" * (not len(views[0])) or target.why_untrainable(
            views[0]
        ):
            return [Predictions.undefined(len(traces), reason) for traces in sets]
        target = copy(target) if known[0].all() else target.subset(known[0])
        target.learner = target.learner if self.is_like_the_probe else Learner(target.learner.device)
        held = (self.features(store, sweep.features) for store in views[0].stores.values())
        features, selection = sorted(set.intersection(*map(set, held)), key=str), Selection(target)
        with single_threaded(), progress(self.name, len(features), "feature") as bar:
            for candidate in Sweep(features, sweep.threads).candidates(views, target):
                selection.offer(candidate)
                bar.update()
        if not selection:
            return [Predictions.undefined(len(traces), "none of its features is always defined") for traces in sets]
        return list(map(_widened, selection.predictions(), known))


def _view(traces: TraceSet, found: Mapping[str, Reading]) -> tuple[TraceSet, np.ndarray]:
    """The set with the control's stores in place of its own, and which of its traces those have."""
    table = traces.table
    rows = np.array([found[name].rows.get(i, -1) for name, i in zip(table["store"], table["id"], strict=True)], int)
    table = table.assign(row=rows)[rows >= 0].reset_index(drop=True)
    stores = {name: found[name].store for name in traces.stores if (table["store"] == name).any() or table.empty}
    return replace(traces, stores=stores, table=table), rows >= 0


def _widened(predictions: Predictions, known: np.ndarray) -> Predictions:
    def wide(values: np.ndarray) -> np.ndarray:
        full = np.full((*values.shape[:-1], len(known)), np.nan)
        full[..., known] = values
        return full

    calibrated = None if predictions.calibrated is None else wide(predictions.calibrated)
    return Predictions(wide(predictions.values), predictions.reason, calibrated)


class Vectors(Store):
    """A vector for each trace, in memory. Each of `columns` is a feature."""

    has_responses = True

    def __init__(self, values: Sequence[np.ndarray], columns: Mapping[str, slice]) -> None:
        self._values, self._columns = values, columns

    @property
    def stored(self) -> set[Feature]:
        return {Feature(name, None, None) for name in self._columns if self._values}

    def features(self, signal: str, layer: int | None = None, pool: str | None = None) -> np.ndarray:
        return np.stack(self._values)[:, self._columns[signal]]


def computed(
    control: Control,
    inputs: Iterable[tuple[str, Any]],
    count: int,
    compute: Callable[[list[Any]], Iterable[np.ndarray]],
    columns: Mapping[str, slice],
    cache: Cache,
) -> Reading:
    """From each trace's id and input. Only those that are not in the cache are computed."""

    def values(inputs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, np.ndarray]]:
        while batch := list(islice(inputs, _TOGETHER)):
            keys = [cache_key(code=code_digest("probes/controls"), model=control.identity, input=x) for _, x in batch]
            new = {key: each for key, (_, each) in zip(keys, batch, strict=True) if cache.get_bytes(key) is None}
            for key, vector in zip(new, compute(list(new.values())) if new else (), strict=True):
                cache.put_bytes(key, vector.astype(np.float32).tobytes())
            for key, (name, _) in zip(keys, batch, strict=True):
                yield name, np.frombuffer(cache.get_bytes(key) or b"", np.float32)
            bar.update(len(batch))

    with progress(control.name, count, "trace") as bar:
        found = {name: vector for name, vector in values(iter(inputs)) if np.isfinite(vector).all()}
    return Reading(Vectors(list(found.values()), columns), {name: row for row, name in enumerate(found)})


def identity_of(name: str, revision: str | None) -> list[object]:
    """What tells a model from others before its weights load: its commit, or the state of its folder."""
    files = [] if revision else sorted(each for each in Path(name).expanduser().rglob("*") if each.is_file())
    return [name, revision or cache_key(files=[(each, each.stat().st_mtime_ns) for each in files])]
