"""The attention probe, which learns which tokens to read.

It projects a token to four numbers: a weight's logarithm and a value, for each of two sides. A side takes the weighted
mean of its values over each window of tokens, and keeps the highest, so further text cannot dilute what it has found.
The margin is the first side minus the second: the strongest evidence for the label, less the strongest against it.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from scipy.special import expit

from probekit.models.signals.spans import Spans
from probekit.probes.distance import is_far
from probekit.probes.heads.base import Direction, Head, Projection, Score, Tensors
from probekit.probes.heads.linear import LinearHead
from probekit.store.layout import Feature

COLUMNS, LOGITS, VALUES = 4, slice(0, 2), slice(2, 4)
MOST_LOGIT = 6.0  # so that the difference of two running sums keeps its digits
_MOST_STOP_TOKENS = 16  # at a response's end, where they are no part of it


class RollingAttention:
    """Of one response. With a `window` of 0, there is one window, over all the tokens so far."""

    def __init__(self, window: int, models: tuple[int, ...] = ()) -> None:
        self._window, self._highest = window, np.full((*models, 2), -np.inf)
        self._sums = np.zeros((max(window, 1), *models, COLUMNS))  # up to each of the latest tokens

    def add(self, projected: np.ndarray) -> np.ndarray:
        """The margin after each of the next [token, ..., 4]. From a value that is not finite on, it is NaN."""
        terms, kept = np.where(np.isfinite(projected), projected, np.nan).astype(np.float64), len(self._sums)
        terms[..., LOGITS] = np.exp(terms[..., LOGITS].clip(-MOST_LOGIT, MOST_LOGIT))
        terms[..., VALUES] *= terms[..., LOGITS]
        sums = np.concatenate([self._sums, self._sums[-1] + terms.cumsum(0)])
        within = sums[kept:] - (sums[:-kept] if self._window else 0)
        sides, self._sums = within[..., VALUES] / within[..., LOGITS], sums[-kept:].copy()
        if self._window:
            sides = np.maximum(np.maximum.accumulate(sides), self._highest)
            self._highest = sides[-1].copy()
        return sides[..., 0] - sides[..., 1]


def attended(window: int, projected: np.ndarray) -> np.ndarray:
    """A `Projection`'s `reduce`: the margin, and then the means of any further columns."""
    margin = RollingAttention(window).add(projected[:, :COLUMNS])[-1]
    return np.append(margin, projected[:, COLUMNS:].mean(0, dtype=np.float64))


def with_values_scaled(weight: np.ndarray, slope: float) -> np.ndarray:
    """[4, width] weights that attend as these do, and whose margins are `slope` times theirs."""
    return np.concatenate([weight[LOGITS], weight[VALUES] * np.float32(slope)])


@dataclass(frozen=True, eq=False)
class AttentionHead(LinearHead):
    """Its `weight` is [4, width], and its output is the margin plus the bias."""

    window: int = field(kw_only=True)

    kind = "attention"

    @cached_property
    def projections(self) -> Sequence[Projection]:
        return [Projection(self.feature, self.centre, self.matrix, partial(attended, self.window))]

    def direction(self, output: int) -> Direction:
        return Head.direction(self, output)

    def rescaled(self, slope: float, intercept: float) -> Self:
        return replace(self, weight=with_values_scaled(self.weight, slope), bias=self.bias * slope + intercept)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"window": self.window}

    def save(self) -> tuple[dict[str, Any], Tensors]:
        return {"window": self.window}, super().save()[1]

    @classmethod
    def load(cls, feature: Feature, described: Mapping[str, Any], tensors: Tensors) -> Self:
        centre, weight, bias = tensors["centre"], tensors["weight"], tensors["bias"]
        return cls(feature, centre, weight, bias, tensors.get("sketch"), window=described["window"])


class AttentionState:
    """As `ProbeState`, in a constant size. A token's score is that of the response, were it to end there."""

    def __init__(self, head: AttentionHead) -> None:
        self._bias, self._attention = float(head.bias[0]), RollingAttention(head.window)
        self._seen, self._total = 0, np.zeros(head.matrix.shape[1] - COLUMNS)
        self._latest = deque([Score(None, False)], _MOST_STOP_TOKENS + 1)

    def add(self, projected: np.ndarray, step_ends: Sequence[bool]) -> list[Score]:
        if not len(projected):
            return []
        chances = expit(self._attention.add(projected[:, :COLUMNS]) + self._bias).tolist()
        sums = self._total + projected[:, COLUMNS:].cumsum(0, dtype=np.float64)
        far = is_far(sums / (self._seen + 1 + np.arange(len(sums)))[:, None]).tolist()
        self._seen, self._total = self._seen + len(sums), sums[-1].copy()
        scores = [Score(None if np.isnan(each) else each, distant) for each, distant in zip(chances, far, strict=True)]
        self._latest.extend(scores)
        return scores

    def finish(self, spans: Spans) -> Score:
        stops = self._seen - len(spans.response)
        return self._latest[-1 - stops] if 0 <= stops < len(self._latest) else Score(None, False)
