"""Which traces a store holds, and where each of their values is."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from probekit.errors import ProbekitError
from probekit.store.labels import Label, Labels
from probekit.store.layout import Entry, Feature, read_root
from probekit.store.parts import Part, read_parts

_Holding = tuple[Part, np.ndarray, np.ndarray]  # a part, rows in it, and the same traces' rows in the store


class Index:
    def __init__(self, path: Path) -> None:
        self.path = path
        root = read_root(self.path)
        self.recipe: dict[str, Any] = root["recipe"]
        self.version: int = root["format_version"]
        self.parts = read_parts(self.path)  # before the labels, which a writer stores first
        labels = Labels(self.path)
        self.sampling = labels.sampling
        self.settings = self._shared_settings()

        entries = pd.DataFrame(
            {name: [value for part in self.parts for value in part.traces[name]] for name in Entry._fields}
        ).drop_duplicates()
        table = pd.DataFrame(list(labels.by_id.values()), columns=Label._fields).astype({"correct": "boolean"})
        table.insert(0, "id", list(labels.by_id))
        self.traces = table.astype({"id": object}).merge(entries.astype({"id": object}), on="id")
        if entries["id"].duplicated().any():
            raise self._mixed(f"different texts under the id {entries['id'][entries['id'].duplicated()].iloc[0]!r}")
        if len(self.traces) < len(entries):
            raise ProbekitError(f"Part of {path / 'labels'} is missing. Restore it, or extract into a new store.")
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

    def width(self, signal: str) -> int:
        return next(part for part in self.parts if signal in part.shards).read(signal, (0, 0, 0)).size

    def holdings(self, feature: Feature) -> list[_Holding]:
        if feature not in self.coverage:
            raise ProbekitError(explain_absence(feature, self.coverage, self.path))
        return self._first_copies([feature in part.features for part in self.parts], feature)

    def holdings_of(self, array: str) -> list[_Holding]:
        return self._first_copies([array in part.shards for part in self.parts], array)

    def _first_copies(self, eligible: list[bool], what: object) -> list[_Holding]:
        """Where a trace was written twice, the part whose name sorts first counts."""
        needed = np.ones(len(self.traces), bool)
        holdings = []
        for part, places, has_it in zip(self.parts, self._rows, eligible, strict=True):
            if has_it and len(rows := np.flatnonzero(needed[places])):
                holdings.append((part, rows, places[rows]))
                needed[places] = False
        if needed.any():
            raise ProbekitError(
                f"{self.path} lacks {what} for {needed.sum()} of its {len(needed)} traces. "
                "Run `probekit extract` on them again to finish it."
            )
        return holdings

    def _shared_settings(self) -> dict[str, Any]:
        """Two jobs that start a store at the same moment cannot see each other, so readers check as well."""
        shared = dict(self.recipe)
        for part in self.parts:
            for name, value in part.settings.items():
                if shared.setdefault(name, value) != value:
                    raise self._mixed(f"values made with {name} {shared[name]} and {value}")
        return shared

    def _mixed(self, what: str) -> ProbekitError:
        return ProbekitError(f"{self.path} holds {what}, from jobs that ran at once. Extract into a new store.")


def explain_absence(feature: Feature, stored: Collection[Feature], where: object) -> str:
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
