"""The two places that a probe reads responses from. One head scores both, which is why they agree."""

from collections.abc import Mapping

import numpy as np

from probekit.core.errors import ProbekitError
from probekit.models.signals.spans import Spans
from probekit.probes.heads.base import Pooled, Projection
from probekit.store.reader import Store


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
        if pool != "tokens":
            values = store.features(signal, layer, pool)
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
