"""The stacked probe: a sum over several linear probes, the tokens' probabilities and the length.

Far from its training data, it falls back to the same model without activations, and grows less sure.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from probekit.probes.distance import trust
from probekit.probes.heads.attention import AttentionHead, attended
from probekit.probes.heads.base import Direction, Head, Projection, Responses, Tensors
from probekit.probes.heads.linear import LinearHead
from probekit.probes.heads.statistics import MAY_BE_EMPTY, TOKEN_STATISTICS, length_pieces
from probekit.store.layout import Feature

_MOST_MARGIN = 8  # standard deviations; beyond that, a margin says more about an outlier than about the answer
_LEAST_TRUST = 0.15  # below which a trace counts as far: at about twice the limit


def bounded(margins: np.ndarray) -> np.ndarray:
    """A member has no say where its span is empty."""
    return np.nan_to_num(margins).clip(-_MOST_MARGIN, _MOST_MARGIN)


@dataclass(frozen=True, eq=False)
class Member:
    """One linear probe. Its margin is `(x - centre) @ weight`."""

    feature: Feature
    centre: np.ndarray
    weight: np.ndarray
    absent: float | None = 0.0  # its term in the log-odds where its span is empty; None if training had no such trace
    window: int | None = None  # of one that attends, as an `AttentionHead` does
    bias: float = 0.0  # likewise

    @cached_property
    def projection(self) -> Projection:
        if self.window is None:
            return Projection(self.feature, self.centre, self.weight[:, None])
        return Projection(self.feature, self.centre, self.weight.T, partial(attended, self.window))

    def term(self, responses: Responses, coefficient: float) -> np.ndarray:
        """NaN where a value is not finite, or a span is empty that never was in training."""
        values, empty = responses.pooled(self.projection)
        terms = np.where(np.isnan(values[:, 0]), np.nan, coefficient * bounded(values[:, 0] + self.bias))
        if self.absent is not None and self.feature.pool in MAY_BE_EMPTY:
            terms[empty] = self.absent
        return terms


@dataclass(frozen=True, eq=False)
class Fallback:
    """The cheap features extrapolate too, so they keep their order, but stay within `reach` of the base rate."""

    novelty: Projection
    base: float  # the log-odds of the training labels' share
    reach: float = 2.0

    def __call__(self, log_odds: np.ndarray, cheap: np.ndarray, novelty: np.ndarray) -> np.ndarray:
        cautious = self.base + self.reach * np.tanh(np.nan_to_num(cheap - self.base) / self.reach)
        return log_odds + (1 - trust(novelty)) * (cautious - log_odds)


@dataclass(frozen=True, eq=False)
class StackedHead(Head):
    single: LinearHead  # the best single probe, which tells far values and gives a direction to steer in
    members: tuple[Member, ...]
    reads_tokens: bool  # false if the topk signal was not stored
    knots: np.ndarray
    coefficients: np.ndarray  # of the statistics if it reads them, the length's pieces, and the members' margins
    intercept: float
    cheap: "StackedHead | None" = None  # `combined`. With no member of activations, it has neither this nor the next
    fallback: Fallback | None = None

    kind = "stacked"

    @cached_property
    def projections(self) -> Sequence[Projection]:
        statistics = [TOKEN_STATISTICS] if self.reads_tokens else []
        own = [*self.single.projections, *statistics, *(member.projection for member in self.members)]
        further = [*self.cheap.projections, self.fallback.novelty] if self.cheap and self.fallback else []
        return list(dict.fromkeys(own + further))

    def outputs(self, responses: Responses) -> np.ndarray:
        """NaN for an empty response too."""
        cheap = length_pieces(responses.lengths.clip(min=1), self.knots)
        if self.reads_tokens:
            cheap = np.column_stack([responses.pooled(TOKEN_STATISTICS).values, cheap])
        of_cheap, of_members = np.split(self.coefficients, [cheap.shape[1]])
        terms = [member.term(responses, each) for member, each in zip(self.members, of_members, strict=True)]
        log_odds = cheap @ of_cheap + sum(terms) + self.intercept
        if self.cheap and self.fallback:
            novelty = responses.pooled(self.fallback.novelty).values
            log_odds = self.fallback(log_odds, self.cheap.outputs(responses)[0], novelty)
        return np.where(responses.lengths > 0, log_odds, np.nan)[None]

    def is_far(self, responses: Responses) -> np.ndarray:
        is_novel = trust(responses.pooled(self.fallback.novelty).values) < _LEAST_TRUST if self.fallback else False
        return self.single.is_far(responses) | is_novel

    def direction(self, output: int) -> Direction:
        return self.single.direction(output)

    def rescaled(self, slope: float, intercept: float) -> Self:
        members = tuple(replace(each, absent=each.absent and each.absent * slope) for each in self.members)
        own = self.fallback
        return replace(
            self,
            members=members,
            coefficients=self.coefficients * slope,
            intercept=self.intercept * slope + intercept,
            cheap=self.cheap and self.cheap.rescaled(slope, intercept),
            fallback=own and Fallback(own.novelty, own.base * slope + intercept, own.reach * slope),
        )

    def describe(self) -> dict[str, Any]:
        return {"stacked": [member.feature._asdict() for member in self.members]}

    def save(self) -> tuple[dict[str, Any], Tensors]:
        stack: dict[str, Any] = {
            "members": [member.feature._asdict() for member in self.members],
            "reads_tokens": self.reads_tokens,
            "intercept": self.intercept,
            "absent": [member.absent for member in self.members],
        }
        single, tensors = self.single.save()
        if "window" in single:
            stack["attention"] = [[member.window, member.bias] for member in self.members]
        tensors = {**tensors, "stack.knots": self.knots, "stack.coefficients": self.coefficients}
        for index, member in enumerate(self.members):
            tensors |= {f"stack.{index}.centre": member.centre, f"stack.{index}.weight": member.weight}
        if self.cheap and self.fallback:
            (cheap, own), novelty = self.cheap.save(), self.fallback.novelty
            stack["fallback"] = cheap | {"novelty": novelty.feature._asdict()}
            stack["fallback"] |= {"base": self.fallback.base, "reach": self.fallback.reach}
            tensors |= {f"fallback.{name}": each for name, each in own.items() if name.startswith("stack.")}
            tensors |= {"fallback.centre": novelty.centre, "fallback.matrix": novelty.matrix}
        return single | {"stack": stack}, tensors

    @classmethod
    def load(cls, feature: Feature, described: Mapping[str, Any], tensors: Tensors) -> Self:
        stack = described["stack"]
        attention = stack.get("attention") or [()] * len(stack["members"])
        members = tuple(
            Member(Feature(**each), tensors[f"stack.{index}.centre"], tensors[f"stack.{index}.weight"], absent, *more)
            for index, (each, absent, more) in enumerate(zip(stack["members"], stack["absent"], attention, strict=True))
        )
        single = (AttentionHead if "window" in described else LinearHead).load(feature, described, tensors)
        knots, coefficients = tensors["stack.knots"], tensors["stack.coefficients"]
        head = cls(single, members, stack["reads_tokens"], knots, coefficients, stack["intercept"])
        if not (own := stack.get("fallback")):
            return head
        inner = {name.removeprefix("fallback."): each for name, each in tensors.items() if "fallback.stack." in name}
        cheap = replace(cls.load(feature, own, {**tensors, **inner}), single=single)
        centre, matrix = tensors["fallback.centre"], tensors["fallback.matrix"]
        novelty = Projection(Feature(**own["novelty"]), centre, matrix, of_whole=True)
        return replace(head, cheap=cheap, fallback=Fallback(novelty, own["base"], own["reach"]))
