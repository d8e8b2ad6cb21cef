"""Which traces a store holds, and where each of their values is."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from probekit.core.digests import EARLIER, same_setting
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import SIGNALS, VECTOR_POOLS
from probekit.store.groups import FORMAT_VERSION, LABELS, PARTS, Damage, Groups, read_root
from probekit.store.labels import LabelRow, LabelTable
from probekit.store.layout import Entry, Feature, has_layers
from probekit.store.location import Location
from probekit.store.parts import Contents, Part

SLICE_BYTES = 2**23  # of a sequence array, read at a time


class Index:
    """What can be read of the store's tables. `damage` lists what cannot, and leaves the caller to judge."""

    def __init__(self, path: Location) -> None:
        self.path = path
        root = read_root(path)
        self.recipe: dict[str, Any] = root["recipe"] if root else {}
        self.version: int = root["format_version"] if root else FORMAT_VERSION
        groups = Groups(path, PARTS)  # before the labels, which a writer stores first
        self.parts = [Part(path, name, attributes) for name, attributes in groups.sound.items()]
        self.unreadable_parts, self.unfinished_parts = groups.damaged, groups.unfinished
        self.lost_parts = [Contents(*receipt) for receipt in groups.receipts.items()]
        self._labels = labels = LabelTable(path)
        self.sampling = labels.sampling
        self.settings = self._shared_settings()
        self.damage = [*groups.damaged.values(), *labels.damaged.values()]
        if root is None:
            self.damage.append(Damage("zarr.json", "is missing, or fails its checksum"))

        entries = pd.DataFrame(
            {name: [value for part in self.parts for value in part.traces[name]] for name in Entry._fields}
        ).drop_duplicates()
        if entries["id"].duplicated().any():
            raise self._mixed(f"different texts under the id {entries['id'][entries['id'].duplicated()].iloc[0]!r}")
        table = pd.DataFrame([(name, *row) for name, row in labels.by_id.items()], columns=["id", *LabelRow._fields])
        self.answers = {name: row.answer for name, row in labels.by_id.items()}
        self.columns = {name: row.columns for name, row in labels.by_id.items() if row.columns}
        table = table.drop(columns=["answer", "columns"])
        table = table.drop(columns="digest").astype({"id": object, "correct": "boolean"})
        self.traces = table.merge(entries.astype({"id": object}), on="id")
        self.pending = len(table) - len(self.traces)  # traces that a job has listed, and none has stored yet
        if lost := len(entries) - len(self.traces):
            self.damage.append(Damage(LABELS, f"lacks {lost} of the stored traces"))
            self.traces = table.merge(entries.astype({"id": object}), on="id", how="right")
        index = pd.Index(self.traces["id"])
        self._rows = [index.get_indexer(part.traces["id"]) for part in self.parts]

    @cached_property
    def coverage(self) -> dict[Feature, np.ndarray]:
        """Which traces have each feature. Features that occur in the same parts share one array."""
        by_plan: dict[frozenset[Feature], np.ndarray] = defaultdict(lambda: np.zeros(len(self.traces), bool))
        for part, rows in zip(self.parts, self._rows, strict=True):
            by_plan[part.features][rows] = True
        coverage: dict[Feature, np.ndarray] = {}
        for features, held in by_plan.items():
            for feature in features:
                coverage[feature] = coverage[feature] | held if feature in coverage else held
        return coverage

    @cached_property
    def complete(self) -> set[Feature]:
        return {feature for feature, held in self.coverage.items() if held.all()}

    @property
    def standard(self) -> set[Feature]:
        """What every trace is meant to have: all that is complete, or was when a job brought new traces."""
        return self.complete | self._labels.standard

    @property
    def digests(self) -> dict[str, str]:
        """Of the stored traces, and of those that a job has listed."""
        return self._labels.digests | dict(zip(self.traces["id"], self.traces["digest"], strict=True))

    @property
    def sequences(self) -> list[str]:
        return sorted({name for part in self.parts for name in part.offsets})

    def width(self, signal: str) -> int:
        return next(part for part in self.parts if signal in part.files).read(signal, (0, 0, 0)).size

    def all_have(self, array: str) -> bool:
        held = {name for part in self.parts if array in part.files for name in part.traces["id"]}
        return len(held) == len(self.traces)

    def pooled(
        self, signals: Sequence[str] | None, layers: Sequence[int] | None, pools: Sequence[str] | None
    ) -> list[Feature]:
        """The features with one vector for each trace that match. Whatever is asked for by name must be stored."""
        found = {feature for feature in self.coverage if feature.pool in (None, *VECTOR_POOLS)}
        for axis, (flag, asked) in enumerate((("--signals", signals), ("--layers", layers), ("--pool", pools))):
            stored = sorted({feature[axis] for feature in found} - {None})  # type: ignore[type-var]
            for value in asked or ():
                if value not in stored and (stored or not signals):
                    raise ProbekitError(
                        f"The {Feature._fields[axis]} {value} is not in {self.path} (stored: "
                        f"{', '.join(map(str, stored)) or 'none'}). Pick one, or extract again with {flag} {value}."
                    )
            if asked:
                found = {feature for feature in found if feature[axis] in (None, *asked)}
        if unfinished := sorted(found - self.complete, key=feature_order):
            raise ProbekitError(
                f"{self.path} holds {unfinished[0]} for only some of its traces. Run `probekit extract` again "
                "to finish it, or leave it out with --signals, --layers or --pool."
            )
        return sorted(found, key=feature_order)

    def read(self, feature: Feature) -> np.ndarray:
        """[trace, column]."""
        signal, layer, pool = feature
        holdings = self.holdings(feature)
        if pool not in (None, *VECTOR_POOLS):
            raise ProbekitError(
                f"The pool {pool} has several rows for each trace. Read it with store.sequences('{signal}.{pool}')."
            )
        result = None
        for part, rows, places in holdings:
            grid = part.plan[signal]
            values = part.read(signal, (grid.vector_pools.index(pool), grid.layers.index(layer)))
            if result is None:
                result = np.empty((len(self.traces), values.shape[1]), dtype=np.float32)
            result[places] = values[rows]
        assert result is not None
        return result

    def pieces(
        self, name: str, layer: int | None, wanted: np.ndarray | None = None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each trace's row and its part of a sequence array, in the order on disk."""
        signal, _, pool = name.partition(".")
        layered = has_layers(name)
        for part, rows, places in self.holdings(Feature(signal, layer, pool) if layered else name):
            if wanted is not None:
                rows, places = rows[wanted[places]], places[wanted[places]]
            if not len(rows):
                continue
            offsets, layers = np.array(part.offsets[name]), part.plan[signal].layers if layered else ()
            leading = (layers.index(layer),) if layered else ()
            row_bytes = part.array_bytes(name) / max(1, len(layers) * offsets[-1] or offsets[-1])
            slices = offsets[rows] * row_bytes // SLICE_BYTES
            for own in (slices == each for each in np.unique(slices)):
                first, last = int(offsets[rows[own][0]]), int(offsets[rows[own][-1] + 1])
                values = part.read(name, (*leading, slice(first, last)))
                for row, place in zip(rows[own], places[own], strict=True):  # a view would keep the whole slice alive
                    yield place, values[offsets[row] - first : offsets[row + 1] - first].copy()

    def holdings(self, what: Feature | str) -> list[tuple[Part, np.ndarray, np.ndarray]]:
        """Where a feature or an array is: each part, the rows in it, and the same traces' rows in the store.

        Where a trace was written twice, the part whose name sorts first counts.
        """
        if isinstance(what, Feature) and what not in self.coverage:
            raise ProbekitError(_explain_absence(what, self.coverage, self.path))
        needed = np.ones(len(self.traces), bool)
        holdings = []
        for part, places in zip(self.parts, self._rows, strict=True):
            if (what in part.features or what in part.files) and len(rows := np.flatnonzero(needed[places])):
                holdings.append((part, rows, places[rows]))
                needed[places] = False
        if needed.any():
            raise ProbekitError(
                f"{self.path} lacks {what} for {needed.sum()} of its {len(needed)} traces. "
                "Run `probekit extract` on them again to finish it."
            )
        return holdings

    def _shared_settings(self) -> dict[str, Any]:
        """Writers refuse to mix values, but parts can also be copied in by hand."""
        shared = self.recipe | self._labels.settings
        for part in self.parts:
            for name, value in part.settings.items():
                if name in shared and not same_setting(name, shared, part.settings):
                    raise self._mixed(f"values made with {name} {shared[name]} and {value}")
            shared |= {name: value for name, value in part.settings.items() if EARLIER + name not in shared}
        return shared

    def _mixed(self, what: str) -> ProbekitError:
        return ProbekitError(f"{self.path} holds {what}. Extract into a new store.")


def holdings_by_id(parts: Iterable[Contents]) -> dict[str, set[frozenset[Feature]]]:
    """The features of each part that holds a trace."""
    held = defaultdict(set)
    for part in parts:
        for name in part.traces["id"]:
            held[name].add(part.features)
    return held


def feature_order(feature: Feature) -> tuple[int, str, int, int]:
    place = SIGNALS.index(feature.signal) if feature.signal in SIGNALS else len(SIGNALS)
    return place, feature.signal, (None, *VECTOR_POOLS).index(feature.pool), feature.layer or 0


def _explain_absence(feature: Feature, stored: Collection[Feature], where: object) -> str:
    signal, layer, pool = feature
    own = [other for other in stored if other.signal == signal]
    if not own:
        signals = ", ".join(sorted({other.signal for other in stored})) or "none"
        return (
            f"The signal {signal} is not in {where} (stored: {signals}). "
            f"Pick one of those, or extract again with --signals {signal}."
        )
    for axis, value, flag in (("layer", layer, "--layers"), ("pool", pool, "--pool")):
        values = tuple(sorted({getattr(other, axis) for other in own}))
        listed = ", ".join(map(str, values))
        if values == (None,) and value is not None:
            return f"The signal {signal} has no {axis}s. Leave the {axis} out."
        if value is None and None not in values:
            return f"The signal {signal} needs a {axis} (stored: {listed})."
        if value not in values:
            return (
                f"The {axis} {value} of {signal} is not in {where} (stored: {listed}). "
                f"Pick one of those, or extract again with {flag} {value}."
            )
    return f"{where} does not hold {feature}. Extract again with --layers {layer} --pool {pool}."
