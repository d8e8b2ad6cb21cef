"""Where a rollout is forked. Paper 1, §5.2 and A.7."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from probekit.core.vocabulary import ENTROPY_COLUMN, TOP_K
from probekit.data.traces import Trace
from probekit.engines.interface import Request
from probekit.inference.monitoring.observer import score_response
from probekit.models.extraction.capture import Capture
from probekit.models.model import Model
from probekit.models.signals.spans import Spans
from probekit.models.text import locate_tokens
from probekit.probes.saved import Probe
from probekit.store.layout import Grid

_SENTENCE_END = re.compile(r"[.!?](?=\s)|\n+")
# By the number of tokens that a fork there would keep: a value that is low where the model is unsure.
Confidences = dict[int, float]


@dataclass(frozen=True)
class ForkRule:
    signal: str
    count: int  # new rollouts from each fork
    points: int  # the most forks in one rollout
    threshold: float | None
    share: float
    probe: Probe | None = None

    def positions(self, model: Model, traces: Sequence[Trace], generator: np.random.Generator) -> list[list[int]]:
        """For each trace, the lengths of the prefixes to fork from."""
        lengths = [len(trace.response_token_ids or ()) for trace in traces]
        if self.signal == "random":
            return [sorted(generator.permutation(np.arange(1, length))[: self.points].tolist()) for length in lengths]
        confidences = [
            self._confidences(model, trace) if n > 1 else {} for trace, n in zip(traces, lengths, strict=True)
        ]
        falls = self.signal in ("sentence-entropy", "probe")  # so their values are negated
        threshold = None if self.threshold is None else -self.threshold if falls else self.threshold
        return least_confident(confidences, threshold, self.share, self.points)

    def _confidences(self, model: Model, trace: Trace) -> Confidences:
        prompt, response = trace.prompt_token_ids or [], trace.response_token_ids or []
        if self.signal == "probe":
            tracker = score_response(model, self.probe, Request(tuple(prompt), 0), response)
            return score_drops(tracker.scores[:-1])
        spans = Spans(model.tokenizer, np.array(prompt), np.array(response), 1)
        (read,) = Capture(model, {"topk": Grid(("tokens",), (None,))}, [spans]).launch().collect()
        topk = read["topk"]["tokens"][0]
        values = -topk[:, ENTROPY_COLUMN] if self.signal == "sentence-entropy" else -topk[:, :TOP_K].mean(1)
        if self.signal == "token-confidence":
            return dict(enumerate(values[:-1].tolist(), 1))
        return sentence_means(model.tokenizer, response, values)


def sentence_means(tokenizer: Any, ids: list[int], values: np.ndarray) -> Confidences:
    """At the end of each sentence but the last."""
    text, ranges = locate_tokens(tokenizer, ids)
    ends = np.unique(np.searchsorted(ranges[:, 1], [match.end() for match in _SENTENCE_END.finditer(text)]) + 1)
    ends = ends[ends < len(ids)].tolist()
    return {end: float(values[start:end].mean()) for start, end in zip([0, *ends], ends, strict=False)}


def score_drops(scores: Sequence[float | None]) -> Confidences:
    """Each fall of the running score, placed before the token or step that caused it."""
    confidences: Confidences = {}
    held, since = None, 0
    for index, score in enumerate(scores):
        if score is not None and score != held:
            if held is not None and score < held:
                confidences[since] = score - held
            held, since = score, index + 1
    return confidences


def least_confident(
    confidences: Sequence[Confidences], threshold: float | None, share: float, most: int
) -> list[list[int]]:
    """Each rollout's lowest positions at or below the threshold. By default, `share` of the rollouts have one."""
    if threshold is None:
        lowest = [min(each.values()) for each in confidences if each]
        threshold = float(np.quantile(lowest, share)) if lowest else 0.0
    return [
        sorted(sorted((at for at in each if each[at] <= threshold), key=each.__getitem__)[:most])
        for each in confidences
    ]
