"""What a probe sees in each token of a stored trace."""

import numpy as np

from probekit.engines.interface import SignalProjection
from probekit.engines.projector import Projector
from probekit.engines.replay import Replay
from probekit.models.model import Model
from probekit.models.signals.registry import signal_named
from probekit.models.signals.spans import Spans
from probekit.models.text import token_texts
from probekit.probes.analysis.results import TokenScores
from probekit.probes.saved import Probe


def token_scores(model: Model, probe: Probe, spans: Spans, whole: bool) -> TokenScores:
    """Of the response, or of the `whole` text. The last score is the one that the probe gives the trace."""
    ids, prompt, pool = [*spans.prompt.tolist(), *spans.response.tolist()], len(spans.prompt), probe.pool or ""
    first = 0 if whole else prompt
    feature, centre, weight, bias = probe.direction()
    projector = Projector([SignalProjection(feature.signal, feature.layer, centre, weight[:, None])])
    replay, start = Replay(model, projector, projector.reads_topk), max(first, 1)
    margins = np.full(len(ids), np.nan)  # the very first token has values unlike any other's
    opening = replay.start(ids[:start], prompt)
    if ids[start:]:
        margins[start:] = replay.feed(ids[start:])[:, -1]
    pooled = np.zeros(len(ids), bool)
    pooled[signal_named(feature.signal).positions(spans, pool)] = True
    if pooled[start - 1]:
        margins[start - 1] = opening[0, -1]
    if pool in ("last", "prompt"):
        running = np.where(np.arange(len(ids)) < prompt, margins, margins[prompt - 1]) if pool == "prompt" else margins
    else:
        with np.errstate(invalid="ignore"):
            running = np.where(pooled, margins, 0).cumsum() / pooled.cumsum()
    return {
        "texts": token_texts(model.tokenizer, ids)[first:],
        "margins": _rounded(margins[first:]),
        "scores": _rounded(probe.target.link(running[None, first:] + bias)[0]),
    }


def _rounded(values: np.ndarray) -> list[float | None]:
    return [round(each, 4) if np.isfinite(each) else None for each in values.tolist()]
