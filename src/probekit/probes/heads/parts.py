"""Probes that say where a response went wrong: linear in each step or token, with the threshold that flags one."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self, TypedDict

import numpy as np

from probekit.data.quotes import trimmed
from probekit.probes.distance import is_far
from probekit.probes.heads.base import Head, Projection, Responses, Score, Tensors
from probekit.probes.heads.linear import LinearHead
from probekit.store.layout import Feature

TOKEN = "token"  # the pool of a probe of tokens
WHOLE_STEP = {"step_mean_and_last": ("step_mean", "step_last")}  # a pool that has the columns of these, side by side


class Located(TypedDict, total=False):
    """What such a probe adds to a trace."""

    step_scores: list[float | None] | None
    first_error: int | None
    token_scores: list[float | None] | None
    spans: list[list[int]] | None  # characters of the response
    span_texts: list[str] | None


def values_of(scores: Sequence[Score]) -> list[float | None]:
    return [each.value if isinstance(each.value, float) else None for each in scores]


@dataclass(frozen=True, eq=False)
class PartHead(Head):
    """Its outputs have a column for each step or token, where another head's have one for each trace."""

    linear: LinearHead
    threshold: float = field(kw_only=True)

    fields: ClassVar[tuple[str, ...]]  # of `Located`

    @cached_property
    def projections(self) -> Sequence[Projection]:
        """Their sum is the linear probe's."""
        (whole,) = self.linear.projections
        pools = WHOLE_STEP.get(whole.feature.pool or "", [whole.feature.pool])
        pieces = zip(pools, np.split(whole.centre, len(pools)), np.split(whole.matrix, len(pools)), strict=True)
        return [Projection(whole.feature._replace(pool=pool), centre, matrix) for pool, centre, matrix in pieces]

    def _pooled(self, responses: Responses) -> np.ndarray:
        return np.sum([responses.pooled(each).values for each in self.projections], axis=0)

    def outputs(self, responses: Responses) -> np.ndarray:
        return (self._pooled(responses)[:, :1] + self.linear.bias).T

    def is_far(self, responses: Responses) -> np.ndarray:
        return is_far(self._pooled(responses)[:, 1:])

    def describe(self) -> dict[str, Any]:
        return self.linear.describe() | {"unit": self.unit, "threshold": self.threshold}

    def save(self) -> tuple[dict[str, Any], Tensors]:
        return {"pool": self.linear.feature.pool, "threshold": self.threshold}, self.linear.save()[1]

    @classmethod
    def load(cls, feature: Feature, described: Mapping[str, Any], tensors: Tensors) -> Self:
        return cls(LinearHead.load(feature, described, tensors), threshold=described["threshold"])

    @abstractmethod
    def locate(self, scores: list[float | None], text: str = "", offsets: np.ndarray | None = None) -> Located:
        """From the scores of one response. `offsets` has each token's characters in its `text`, if they are known."""

    def _flagged(self, scores: list[float | None]) -> np.ndarray:
        return np.flatnonzero(np.array(scores, float) >= self.threshold)


class StepHead(PartHead):
    kind, unit, fields = "step", "step", ("step_scores", "first_error")
    meaning = "the probability that a step is wrong, if those before it are right"

    def locate(self, scores: list[float | None], text: str = "", offsets: np.ndarray | None = None) -> Located:
        return {"step_scores": scores, "first_error": next(iter(self._flagged(scores).tolist()), None)}


class TokenHead(PartHead):
    kind, unit, fields = "token", "token", ("token_scores", "spans", "span_texts")
    meaning = "the probability that a token is inside a span"

    def locate(self, scores: list[float | None], text: str = "", offsets: np.ndarray | None = None) -> Located:
        """Flagged tokens with only white space between them make one span."""
        if offsets is None:
            return {"token_scores": scores, "spans": None, "span_texts": None}
        spans: list[list[int]] = []
        for first, last in offsets[self._flagged(scores)].clip(0, len(text)).tolist():
            start, end = trimmed((first, last), text)
            if start < end and spans and not text[spans[-1][1] : start].strip():
                spans[-1][1] = end
            elif start < end:
                spans.append([start, end])
        return {"token_scores": scores, "spans": spans, "span_texts": [text[start:end] for start, end in spans]}


PART_HEADS: dict[str, type[PartHead]] = {"step": StepHead, "token": TokenHead}  # by unit
