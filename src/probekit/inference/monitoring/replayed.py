"""One batch's values, read as a store's are, without being written anywhere."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from probekit.core.vocabulary import STEP_MEANS
from probekit.store.layout import Grids, TraceValues, has_layers
from probekit.store.listing import LabelRow
from probekit.store.reader import Store
from probekit.store.steps import steps_frame


class Replayed(Store):
    """It has only what a probe reads of a store."""

    def __init__(self, grids: Grids, records: Sequence[TraceValues], labels: Mapping[str, LabelRow]) -> None:
        self._grids, self._records = grids, records
        self.path = "these traces"  # type: ignore[assignment]
        self.traces = pd.DataFrame([each.entry for each in records])
        self.part_facts = {name: row.parts for name, row in labels.items() if row.parts}

    @property
    def has_responses(self) -> bool:
        """It must not depend on which traces share a batch."""
        return any(grid.pools != ("prompt",) for grid in self._grids.values())

    @cached_property
    def steps(self) -> pd.DataFrame:
        return steps_frame(self.traces["id"], [last_tokens for _, last_tokens in self.sequences("steps")])

    def features(self, signal: str, layer: int | None = None, pool: str | None = None) -> np.ndarray:
        place = self._grids[signal].vector_pools.index(pool), self._grids[signal].layers.index(layer)
        return np.stack([each.vectors[signal][place] for each in self._records])

    def step_features(
        self, signal: str, layer: int | None = None, pool: str = "mean", ids: Iterable[str] | None = None
    ) -> np.ndarray:
        found = self.sequences(f"{signal}.{STEP_MEANS if pool == 'mean' else 'steps'}", layer, ids)
        return np.concatenate([values for _, values in found])

    def sequences(
        self, name: str, layer: int | None = None, ids: Iterable[str] | None = None, *, ordered: bool = True
    ) -> Iterator[tuple[str, np.ndarray]]:
        place = self._grids[name.partition(".")[0]].layers.index(layer) if has_layers(name, self._grids) else ...
        wanted = set(self.traces["id"] if ids is None else ids)
        return ((each.entry.id, each.sequences[name][place]) for each in self._records if each.entry.id in wanted)

    def texts(self, responses: bool = True, *, ordered: bool = True) -> Iterator[tuple[str, ...]]:
        return ((each.entry.id, *each.text[: 1 + responses]) for each in self._records)
