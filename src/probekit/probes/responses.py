"""Where a probe reads responses from: a store, or generation. One head scores both, which is why they agree."""

from collections.abc import Mapping, Sequence

import numpy as np

from probekit.core.errors import ProbekitError
from probekit.models.signals.spans import Spans
from probekit.probes.heads.base import Pooled, Projection
from probekit.probes.heads.parts import TOKEN
from probekit.store.layout import Feature
from probekit.store.reader import Store

STEP_POOLS = {"step_last": "last", "step_mean": "mean"}  # of a probe of steps, each with what it reads of a step


def read_feature(store: Store, feature: Feature) -> np.ndarray:
    """[row, column], with rows as in `store.traces`, or for a pool of steps as in `store.steps`.

    Of the pool `tokens`, it is each trace's mean.
    """
    if feature.pool == "tokens":
        with np.errstate(invalid="ignore"):
            found = store.sequences(f"{feature.signal}.tokens", feature.layer, ordered=False)
            means = {trace: values.sum(0, dtype=np.float64) / len(values) for trace, values in found}
        return np.array([means[trace] for trace in store.traces["id"]], np.float32)
    if feature.pool in STEP_POOLS:
        return store.step_features(feature.signal, feature.layer, STEP_POOLS[feature.pool])
    return store.features(*feature)


def _pooled(values: np.ndarray, empty: np.ndarray) -> Pooled:
    return Pooled(np.where(np.isfinite(values), values, np.nan).astype(np.float64), empty)


class StoredResponses:
    """With rows as in `store.traces`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # Among questions alone, no trace counts as an empty response.
        self.lengths = store.traces["response_tokens"].to_numpy(float).clip(min=0 if store.has_responses else 1)

    def pooled(self, projection: Projection) -> Pooled:
        store, (signal, layer, pool) = self._store, projection.feature
        if pool == TOKEN:
            each = [self._projected(projection, tokens) for _, tokens in store.sequences(f"{signal}.tokens", layer)]
            return _pooled(np.concatenate(each), np.zeros(sum(map(len, each)), bool))
        if pool != "tokens":
            values = read_feature(store, projection.feature)
            return _pooled(self._projected(projection, values), np.isnan(values).all(1))
        by_trace = {
            trace: projection.pool(self._projected(projection, tokens))
            for trace, tokens in store.sequences(f"{signal}.tokens", layer, ordered=False)
        }
        return _pooled(np.stack([by_trace[trace] for trace in store.traces["id"]]), self.lengths == 0)

    def _projected(self, projection: Projection, values: np.ndarray) -> np.ndarray:
        if values.shape[1] != len(projection.centre):
            raise ProbekitError(
                f"{projection.feature} has another width in {self._store.path} than in the probe's stores."
            )
        return projection(values)


class GeneratedResponse:
    """One response, from each projection's [token, column], whose first row is the prompt's last token."""

    def __init__(self, projected: Mapping[Projection, np.ndarray], spans: Spans) -> None:
        self._projected, self._spans = projected, spans
        self.lengths = np.array([len(spans.response)], float)

    def pooled(self, projection: Projection) -> Pooled:
        from probekit.models.signals.registry import signal_named  # it needs torch, which scoring a store does not

        positions = signal_named(projection.feature.signal).positions(self._spans, projection.feature.pool)
        rows = self._projected[projection][positions - len(self._spans.prompt) + 1]
        return _pooled(projection.pool(rows)[None], np.array([not len(rows)]))


class GeneratedParts:
    """Steps or tokens of one response, from each projection's [token, column] and the last token of each."""

    def __init__(self, projected: Mapping[Projection, np.ndarray], ends: Sequence[int]) -> None:
        self._projected, self._ends = projected, np.array(ends, int)
        self.lengths = np.diff(self._ends, prepend=-1)

    def pooled(self, projection: Projection) -> Pooled:
        rows, ends, lengths = self._projected[projection], self._ends, self.lengths
        if projection.feature.pool == "step_mean" and len(ends):
            values = np.add.reduceat(rows[: ends[-1] + 1], ends + 1 - lengths, dtype=np.float64) / lengths[:, None]
        else:
            values = rows[ends]
        return _pooled(values, lengths == 0)
