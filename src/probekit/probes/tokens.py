"""Every token of a set's traces, read from the stores in bounded memory, and the attention models that score them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from probekit.probes.dataset import TraceSet
from probekit.probes.heads.attention import COLUMNS, AttentionHead, RollingAttention, with_values_scaled
from probekit.probes.linear import LinearModel
from probekit.store.layout import Feature

HELD_BYTES = 2**28  # of tokens, at once


@dataclass(frozen=True)
class AttentionModel(LinearModel):
    """Its `weight` is [4, column], as an `AttentionHead` has it."""

    window: int

    def __call__(self, values: Any) -> np.ndarray:
        return values.outputs([self])[0]

    def scaled(self, slope: float, intercept: float = 0.0) -> Self:
        return replace(self, weight=with_values_scaled(self.weight, slope), bias=self.bias * slope + intercept)

    def head(self, feature: Feature, random_projection: np.ndarray | None = None) -> AttentionHead:
        return AttentionHead(feature, self.centre, self.weight, self.bias, random_projection, window=self.window)


class Tokens:
    """It stands for the [trace, column] values of a feature whose pool is `tokens`."""

    def __init__(self, traces: TraceSet, feature: Feature) -> None:
        self._traces, self._array = traces, (f"{feature.signal}.tokens", feature.layer)
        self._held: dict[int, np.ndarray] = {}
        self.width = next((values.shape[1] for _, values in self), 0)  # a test set may have no trace left
        self.size = int(traces.lengths.sum()) * self.width

    def __len__(self) -> int:
        return len(self._traces)

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each trace's row and its [token, column] values, as they lie on disk."""
        return self._traces.each(*self._array)

    def in_order(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """A set that fits in `HELD_BYTES` is read only once."""
        blocks = (4 * self.width * self._traces.lengths[rows]).cumsum() // HELD_BYTES
        for block in map(np.ndarray.tolist, np.split(rows, np.flatnonzero(np.diff(blocks)) + 1)):
            if not self._held.keys() >= set(block):
                self._held.clear()
                chosen = replace(self._traces, table=self._traces.table.iloc[block])
                self._held.update((block[place], values) for place, values in chosen.each(*self._array))
            yield from ((row, self._held[row]) for row in block)

    def outputs(self, models: Sequence[AttentionModel]) -> np.ndarray:
        """[model, trace], in one pass. NaN for a trace with a value that is not finite."""
        centre, matrix = models[0].centre, np.concatenate([each.weight for each in models]).T
        offsets = np.stack([each.weight @ (each.centre - centre) for each in models])
        margins = np.full((len(models), len(self)), np.nan)
        for row, values in self:
            attention = RollingAttention(models[0].window, (len(models),))
            for piece in _pieces(values):
                with np.errstate(invalid="ignore", over="ignore"):
                    projected = ((piece - centre) @ matrix).reshape(len(piece), -1, COLUMNS) - offsets
                margins[:, row] = attention.add(projected)[-1]
        return margins + np.stack([each.bias for each in models])


def _pieces(values: np.ndarray, size: int = 256) -> Iterable[np.ndarray]:
    return (values[start : start + size] for start in range(0, len(values), size))


def model_inputs(traces: TraceSet, feature: Feature, values: np.ndarray | None = None) -> Any:
    """What a learner fits: `Tokens`, or [trace, column] values, which may be at hand."""
    if feature.pool == "tokens":
        return Tokens(traces, feature)
    return traces.features(feature) if values is None else values
