"""Choosing one answer from a problem's samples."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from probekit.data.grading.groups import group_answers


@dataclass(frozen=True)
class Sample:
    answer: str | None  # None if it was cut off, or gave none
    group: int | None  # equal for equivalent answers to a problem
    right: bool | None  # None if it could not be judged
    tokens: int
    score: float | None = None
    confidence: float | None = 0.0  # None if a server did not give it
    crossings: dict[tuple[str, float], int] = field(default_factory=dict)  # by rule and threshold: tokens until it acts
    cut_off: bool = False


@dataclass(frozen=True)
class Decision:
    answer: str | None
    right: bool | None
    tokens: int  # of every sample that was drawn
    samples: int
    agreement: float = 0.0  # the share of those that give this answer
    assurance: float = 0.0  # the same, with each counted by its score
    lead: float = 0.0  # over the next answer, in the strategy's weights
    chosen: Sample | None = field(default=None, compare=False)  # the weightiest of those that give this answer


@dataclass(frozen=True)
class Strategy:
    name: str
    keep: float = 1.0  # the share of answers that `confidence-filtered` lets vote
    scored: bool = False  # whether the samples have a probe's scores

    def __call__(self, samples: Sequence[Sample]) -> Decision:
        """A tie goes to the answer that was drawn first."""
        tokens = sum(sample.tokens for sample in samples)
        voters = [sample for sample in samples if sample.group is not None]
        if not voters:  # the first finished reply stands, since a judge or a function may still find it right
            right = next((sample.right for sample in samples if not sample.cut_off), False)
            return Decision(None, right, tokens, len(samples))
        weights = self._weights(voters)
        totals: dict[int | None, float] = defaultdict(float)
        for sample, weight in zip(voters, weights, strict=True):
            earlier = totals[sample.group]
            totals[sample.group] = max(earlier, weight) if self.name == "best-of-n" else earlier + weight
        winner = max(totals, key=totals.__getitem__)
        others = [total for group, total in totals.items() if group != winner and self.name != "best-of-n"]
        supporters = [index for index, sample in enumerate(voters) if sample.group == winner]
        best = voters[max(supporters, key=weights.__getitem__)]
        return Decision(
            best.answer,
            best.right,
            tokens,
            len(samples),
            len(supporters) / len(samples),
            sum(voters[index].score or 0 for index in supporters) / len(samples),
            totals[winner] - max(others, default=0),
            best,
        )

    def _weights(self, voters: Sequence[Sample]) -> list[float]:
        if self.name == "majority":
            return [1.0] * len(voters)
        if self.name in ("best-of-n", "probe-weighted"):
            return [sample.score or 0 for sample in voters]
        confidences = [sample.confidence or 0 for sample in voters]
        kept = math.ceil(self.keep * len(voters) - 1e-9) if self.name == "confidence-filtered" else len(voters)
        least, mean = sorted(confidences)[-kept], sum(confidences) / len(voters)
        return [confidence / mean if confidence >= least else 0.0 for confidence in confidences]


def grouped(samples: Sequence[Sample]) -> list[Sample]:
    groups = group_answers([sample.answer for sample in samples])
    return [replace(sample, group=group) for sample, group in zip(samples, groups, strict=True)]


def trace_confidence(confidences: Sequence[float], measure: str, window: int) -> float:
    """The measures of DeepConf (Fu et al. 2025), over sliding windows of token confidence."""
    if not confidences:
        return 0.0
    window = len(confidences) if measure == "mean" else min(window, len(confidences))
    running = np.cumsum([0, *confidences])
    means = (running[window:] - running[:-window]) / window
    if measure == "bottom-tenth":
        return float(np.sort(means)[: max(1, len(means) // 10)].mean())
    return float(means.min() if measure == "lowest" else means[-1])
