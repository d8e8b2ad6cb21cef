"""Which traces a store holds, and where each of their values is."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import SIGNALS, VECTOR_POOLS
from probekit.store.groups import FORMAT_VERSION, LABELS, PARTS, Damage, Groups, read_root
from probekit.store.labels import LabelTable
from probekit.store.layout import SPAN_RULES, Entry, Feature, has_layers, pool_of
from probekit.store.listing import LabelRow
from probekit.store.location import Location
from probekit.store.migrations.identities import merged
from probekit.store.parts import Contents, Part
from probekit.store.settings import changed_settings

SLICE_BYTES = 2**23  # of a sequence array, read at a time
WINDOW_BYTES = 2**27  # of values that are gathered from their parts, to be given in the order of the traces
Holding = tuple[Part, np.ndarray, np.ndarray]  # a part, rows in it, and the same traces' rows in the store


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
        self.labels = labels = LabelTable(path)
        self.sampling = labels.sampling
        self.settings = self._shared_settings()
        self.damage = [*groups.damaged.values(), *labels.damaged.values()]
        if root is None:
            self.damage.append(Damage("zarr.json", "is missing, or fails its checksum"))
        for part in self.parts:
            part.keep_spans_of(self.settings)

        entries = pd.DataFrame(
            {name: [value for part in self.parts for value in part.traces[name]] for name in Entry._fields}
        ).drop_duplicates(["id", "digest"])
        lost = len(set(entries["id"]) - labels.ever_listed)
        if lost:
            self.damage.append(Damage(LABELS, f"lacks {lost} of the stored traces"))
        table = pd.DataFrame([(name, *row) for name, row in labels.by_id.items()], columns=["id", *LabelRow._fields])
        self.answers = {name: row.answer for name, row in labels.by_id.items()}
        self.columns = {name: row.columns for name, row in labels.by_id.items() if row.columns}
        self.digests = {name: row.digest for name, row in labels.by_id.items()}  # also of traces not yet stored
        keys = {"id": object, "digest": object}
        table = table.drop(columns=["answer", "columns", "grading", "parts", "turns"]).astype(
            keys | {"correct": "boolean"}
        )
        self.traces = table.merge(entries.astype(keys), on=list(keys)).astype({"digest": str})
        self.pending = len(table) - len(self.traces)  # traces that a job has listed, and none has stored yet
        place_of = {name: place for place, name in enumerate(self.traces["id"])}
        self._used: list[Holding] = []  # the other parts hold only traces that were left out
        for part in self.parts:
            if rows := part.rows_of(self.digests):
                self._used.append((part, np.array(rows), np.array([place_of[part.traces["id"][i]] for i in rows])))
        self.used_parts = [part for part, _, _ in self._used]

    @cached_property
    def coverage(self) -> dict[Feature, np.ndarray]:
        """Which traces have each feature. Features that occur in the same parts share one array."""
        by_features: dict[frozenset[Feature], np.ndarray] = defaultdict(lambda: np.zeros(len(self.traces), bool))
        for part, _, places in self._used:
            by_features[part.features][places] = True
        coverage: dict[Feature, np.ndarray] = {}
        for features, held in by_features.items():
            for feature in features:
                coverage[feature] = coverage[feature] | held if feature in coverage else held
        return coverage

    @cached_property
    def complete(self) -> set[Feature]:
        return {feature for feature, held in self.coverage.items() if held.all()}

    @property
    def standard(self) -> set[Feature]:
        """What every trace is meant to have: all that is complete, or was when a job brought new traces."""
        return self.complete | self.labels.standard

    @property
    def sequences(self) -> list[str]:
        return sorted({name for part in self.used_parts for name in part.offsets if part.holds(name)})

    def has_layers(self, array: str) -> bool:
        return any(has_layers(array, part.grids) for part in self.used_parts)

    def width(self, signal: str) -> int:
        return next(part for part in self.used_parts if signal in part.files).read(signal, (0, 0, 0)).size

    def all_have(self, array: str) -> bool:
        return len({place for part, _, places in self._used if part.holds(array) for place in places}) == len(
            self.traces
        )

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
            grid = part.grids[signal]
            values = part.read(signal, (grid.vector_pools.index(pool), grid.layers.index(layer)))
            if result is None:
                result = np.empty((len(self.traces), values.shape[1]), dtype=np.float32)
            result[places] = values[rows]
        assert result is not None
        return result

    def pieces(
        self, name: str, layer: int | None, wanted: np.ndarray | None = None, ordered: bool = True
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each trace's row and its part of a sequence array, in the order of the traces."""
        signal, pool = name.partition(".")[0], pool_of(name)
        layered = self.has_layers(name)

        def sizes(part: Part) -> np.ndarray:
            lengths, layers = np.diff(part.offsets[name]), len(part.grids[signal].layers) if layered else 1
            return lengths * part.array_bytes(name) / max(1, layers * lengths.sum())

        def read(part: Part, rows: np.ndarray) -> Iterator[np.ndarray]:
            offsets = part.offsets[name]
            leading = (part.grids[signal].layers.index(layer),) if layered else ()
            slices = sizes(part).cumsum()[rows] // SLICE_BYTES
            for own in np.split(rows, np.flatnonzero(np.diff(slices)) + 1):
                first = offsets[own[0]]
                values = part.read(name, (*leading, slice(first, offsets[own[-1] + 1])))
                for row in own:  # a view would keep the whole slice alive
                    yield values[offsets[row] - first : offsets[row + 1] - first].copy()

        return self._in_order(Feature(signal, layer, pool) if layered else name, sizes, read, wanted, ordered)

    def texts(self, responses: bool, ordered: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Each trace's row, with its question and perhaps its response, in the order of the traces."""

        def sizes(part: Part) -> np.ndarray:
            return np.full(len(part.traces["id"]), part.array_bytes("text") / len(part.traces["id"]))

        return self._in_order(
            "text", sizes, lambda part, rows: part.read("text", np.s_[:, : 1 + responses])[rows].tolist(), None, ordered
        )

    def _in_order(
        self,
        what: Feature | str,
        sizes: Callable[[Part], np.ndarray],
        read: Callable[[Part, np.ndarray], Iterable[Any]],
        wanted: np.ndarray | None,
        ordered: bool,
    ) -> Iterator[tuple[int, Any]]:
        """Parts hold traces in another order. So the values of a window of traces are read part by part, and sorted."""
        holdings, size = self.holdings(what), np.zeros(len(self.traces))
        wanted = np.ones(len(size), bool) if wanted is None else wanted
        if not ordered:
            for part, rows, places in holdings:
                inside = wanted[places]
                if inside.any():
                    yield from zip(places[inside].tolist(), read(part, rows[inside]), strict=True)
            return
        for part, rows, places in holdings:
            size[places] = sizes(part)[rows] * wanted[places]
        starts = np.flatnonzero(np.diff(size.cumsum() // WINDOW_BYTES)) + 1
        for start, end in pairwise([0, *starts, len(size)]):
            window: dict[int, Any] = {}
            for part, rows, places in holdings:
                inside = (start <= places) & (places < end) & wanted[places]
                if inside.any():
                    window.update(zip(places[inside].tolist(), read(part, rows[inside]), strict=True))
            yield from ((place, window.pop(place)) for place in sorted(window))

    def holdings(self, what: Feature | str) -> list[Holding]:
        """Where a feature or an array is. Where a trace was written twice, the part whose name sorts first counts."""
        if isinstance(what, Feature) and what not in self.coverage:
            raise ProbekitError(_explain_absence(what, self.coverage, self.path))
        needed = np.ones(len(self.traces), bool)
        holdings = []
        for part, rows, places in self._used:
            new = needed[places]
            if part.holds(what) and new.any():
                holdings.append((part, rows[new], places[new]))
                needed[places] = False
        if needed.any():
            raise ProbekitError(
                f"{self.path} lacks {what} for {needed.sum()} of its {len(needed)} traces. "
                "Run `probekit extract` on them again to finish it."
            )
        return holdings

    def _shared_settings(self) -> dict[str, Any]:
        """Writers refuse to mix values, but parts can also be copied in by hand."""
        shared = self.recipe | self.labels.settings
        for part in self.parts:
            settings = {name: value for name, value in part.settings.items() if name not in SPAN_RULES}
            for name in changed_settings(shared, settings, [name for name in settings if name in shared]):
                raise ProbekitError(
                    f"{self.path} holds values made with {name} {shared[name]} and {settings[name]}. "
                    "Extract into a new store."
                )
            shared = merged(shared, settings)
        return shared


def holdings_by_id(parts: Iterable[Contents], digests: Mapping[str, str]) -> dict[str, set[frozenset[Feature]]]:
    """For the traces with these digests, the features of each part that holds one."""
    held = defaultdict(set)
    for part in parts:
        for row in part.rows_of(digests):
            held[part.traces["id"][row]].add(part.features)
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
