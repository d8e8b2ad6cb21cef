"""What a probe sees in each token of a stored trace."""

from collections.abc import Mapping, Sequence

import numpy as np

from probekit.engines.interface import CONFIDENCE, SignalProjection
from probekit.engines.projector import Projector
from probekit.engines.replay import Replay
from probekit.models.model import Model
from probekit.models.signals.registry import signal_named
from probekit.models.signals.spans import Spans
from probekit.models.text import token_texts
from probekit.probes.analysis.results import TokenScores
from probekit.probes.heads.base import Pooled, Projection
from probekit.probes.saved import Probe

_MOST_UPDATES = 1000  # of a pool that is no mean, which has to be worked out afresh each time


class _Prefixes:
    """A text as it stood after each of its tokens, as so many responses. `projected` has [position, column] values."""

    def __init__(self, projected: Mapping[Projection, np.ndarray], spans: Spans) -> None:
        self._projected, self._spans, self._places = projected, spans, np.arange(len(spans))
        self._own = spans.positions("tokens")  # in a transcript, those of the assistant
        self.lengths = np.searchsorted(self._own, self._places, "right").clip(min=0.0 if len(self._own) else 1.0)

    def positions(self, projection: Projection) -> np.ndarray:
        """Those that it reads. Each token is the last in its turn."""
        signal, _, pool = projection.feature
        if pool in ("last", "prompt"):
            return np.append(self._places[: len(self._spans.prompt)], self._own[: 0 if pool == "prompt" else None])
        return signal_named(signal).positions(self._spans, pool or "")

    def pooled(self, projection: Projection) -> Pooled:
        """A span that has not begun has no say."""
        positions, pool = self.positions(projection), projection.feature.pool
        rows, counts = self._projected[projection][positions], np.searchsorted(positions, self._places, "right")
        if pool == "tokens" and len(rows):
            ends = np.unique(np.linspace(1, len(rows), _MOST_UPDATES).round().astype(int))
            updates = np.stack([projection.pool(rows[:end]) for end in ends])
            rows = np.repeat(updates, np.diff(ends, append=len(rows) + 1), axis=0)
        elif pool not in ("last", "prompt"):
            rows = rows.cumsum(0) / np.arange(1, len(rows) + 1)[:, None]
        return Pooled(np.vstack([np.zeros(rows.shape[1]), rows])[counts], counts == 0)


class _TokensAlone(_Prefixes):
    """The whole text, with each token in turn standing for every pool that it is in."""

    def __init__(self, projected: Mapping[Projection, np.ndarray], spans: Spans) -> None:
        super().__init__(projected, spans)
        self.lengths[:] = self.lengths[-1]

    def pooled(self, projection: Projection) -> Pooled:
        values, empty = (each[[-1] * len(each)] for each in super().pooled(projection))
        if not projection.of_whole and len(positions := self.positions(projection)):
            rows = self._projected[projection][positions]
            is_mean = projection.feature.pool != "tokens"
            values[positions] = rows if is_mean else [projection.pool(row[None]) for row in rows]
        return Pooled(values, empty)


def token_scores(model: Model, probes: Sequence[Probe], spans: Spans, whole: bool) -> list[TokenScores]:
    """For each probe, of the response or of the `whole` text. The last score is the one that it gives the trace."""
    ids, first = [*spans.prompt.tolist(), *spans.response.tolist()], 0 if whole else len(spans.prompt)
    projections = list(dict.fromkeys(each for probe in probes for each in probe.head.projections))
    projector = Projector(SignalProjection(*each.feature[:2], each.centre, each.matrix) for each in projections)
    replay, start = Replay(model, projector, projector.reads_topk), max(first, 1)
    opening = replay.start(ids[:start], len(spans.prompt))
    values = np.full((len(ids), opening.shape[1]), np.nan)
    values[start - 1] = opening[0]
    if ids[start:]:
        values[start:] = replay.feed(ids[start:])
    columns = np.split(values[:, CONFIDENCE + 1 :], np.cumsum([each.columns for each in projections])[:-1], axis=1)
    projected, texts = dict(zip(projections, columns, strict=True)), token_texts(model.tokenizer, ids)[first:]
    prefixes, alone, found = _Prefixes(projected, spans), _TokensAlone(projected, spans), list[TokenScores]()
    for probe in probes:
        read = np.isin(range(len(ids)), np.concatenate(list(map(prefixes.positions, probe.head.projections))))
        read[0] &= len(spans.prompt) < 2  # the very first token has values unlike any other's
        margins = np.where(read, probe.head.outputs(alone)[0], np.nan)
        scores = np.where(read.cumsum() > 0, probe.target.link(probe.head.outputs(prefixes))[0], np.nan)
        found.append({"texts": texts, "margins": _rounded(margins[first:]), "scores": _rounded(scores[first:])})
    return found


def _rounded(values: np.ndarray) -> list[float | None]:
    return [float(f"{each:.7g}") if np.isfinite(each) else None for each in values.tolist()]
