"""What a store holds: its features, and the values of one trace on their way in."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import STEP_MEANS, VECTOR_POOLS
from probekit.store.settings import differences

ANSWER_SPAN = "answer_span"  # a setting: the rule that found the tokens of the `answer` pool
ANSWER_RULE = "3a2ebe944f4cad7850a3b1ed36cecd16"  # today's. Any other name has every store's pool computed again
STEP_RULE = "step_rule"  # a setting: the rule that ended the steps
SPAN_RULES = (ANSWER_SPAN, STEP_RULE)  # values that rest on another rule than the store's are computed again
OFFSETS = "token_offsets"  # comes with the `tokens` pool of activations: each one's characters in the stored response
OTHER_ARRAYS = ("confidence", "forced_answers", "steps", "text", "token_ids", OFFSETS)  # no user's signal is named so


class Feature(NamedTuple):
    """One matrix that a probe can be trained on. `topk` has no layer; `ig` has no layer and no pool."""

    signal: str
    layer: int | None
    pool: str | None

    def __str__(self) -> str:
        named = (f"{axis} {value}" for axis, value in (("layer", self.layer), ("pool", self.pool)) if value is not None)
        return ", ".join([self.signal, *named])


FORCED = Feature("forced_answers", None, "steps")


class ForcedRow(NamedTuple):
    """A row of `forced_answers.steps`."""

    end: int  # the response's tokens before it
    tokens: int  # that were forced or drawn
    log_probability: float
    answer_tokens: int  # of the text within the braces
    text_bytes: int  # of `forced_answers.text`, which holds all that was drawn

    @property
    def probability(self) -> float:
        return min(1.0, math.exp(self.log_probability))

    @property
    def confidence(self) -> float:
        return self.probability ** (1 / max(1, self.answer_tokens))


@dataclass(frozen=True)
class Grid:
    """Some pools of one signal, at some layers."""

    pools: tuple[str | None, ...]
    layers: tuple[int | None, ...]

    @property
    def vector_pools(self) -> tuple[str | None, ...]:
        return tuple(pool for pool in self.pools if pool is None or pool in VECTOR_POOLS)

    @property
    def has_layers(self) -> bool:
        return self.layers != (None,)

    @property
    def numbered_layers(self) -> list[int]:
        return [layer for layer in self.layers if layer is not None]


Grids = Mapping[str, Grid]  # by signal


def features_of(grids: Grids) -> set[Feature]:
    return {Feature(signal, *cell) for signal, grid in grids.items() for cell in product(grid.layers, grid.pools)}


def span_rule(feature: Feature, settings: Mapping[str, Any]) -> str | None:
    """The one of `SPAN_RULES` that chooses its tokens. A signal with no pools may name a span as its `target`."""
    span = feature.pool or settings.get(feature.signal, {}).get("target")
    return {"answer": ANSWER_SPAN, "steps": STEP_RULE}.get(span)


def pool_of(array: str) -> str:
    """The pool that a sequence such as `mlp.tokens` belongs to. That of `steps`, the steps' ends, is `steps`."""
    pool = array.rpartition(".")[2]
    return "steps" if pool == STEP_MEANS or array.startswith(f"{FORCED.signal}.") else pool


def grids_for(features: Iterable[Feature]) -> list[Grids]:
    """They together hold exactly these features. One is enough unless pools differ in their layers."""
    layers: dict[str, dict[Any, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for signal, layer, pool in sorted(features):
        layers[signal][pool].append(layer)
    found: dict[int, dict[str, Grid]] = defaultdict(dict)
    for signal, by_pool in layers.items():
        for place, shared in enumerate(dict.fromkeys(map(tuple, by_pool.values()))):
            found[place][signal] = Grid(tuple(sorted(p for p in by_pool if tuple(by_pool[p]) == shared)), shared)
    return list(found.values())


def resolve_layers(layers: Iterable[int], count: int, model: str) -> list[int]:
    """Layer numbers from 0, where negative ones count back from the last."""
    if unknown := [layer for layer in layers if not -count <= layer < count]:
        raise ProbekitError(f"{model} has no layer {unknown[0]}. Give --layers from 0 to {count - 1}.")
    return sorted({layer % count for layer in layers})


class Entry(NamedTuple):
    id: str
    digest: str  # of the question and the token ids
    prompt_tokens: int
    response_tokens: int


@dataclass(frozen=True)
class TraceValues:
    entry: Entry
    text: tuple[str, str]  # question, response
    vectors: dict[str, np.ndarray]  # by signal: [pool, layer, column]
    sequences: dict[str, np.ndarray]  # by array name: [layer, row, column], or [row, ...] if it has no layers
    rounded: frozenset[str] = frozenset()  # the signals whose values `precision` has rounded

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in (*self.vectors.values(), *self.sequences.values()))


def has_layers(array: str, grids: Grids) -> bool:
    signal = array.partition(".")[0]
    return signal in grids and grids[signal].has_layers


def refuse_differences(root: object, stored: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    changed = differences(stored, settings, [name for name in settings if name in stored and name not in SPAN_RULES])
    if changed:
        model = f", with the model {stored['model']}" if "model" in stored else ""
        raise ProbekitError(
            f"{root} was made another way{model}: {changed}. Use the same model and settings, or give a new --out."
        )
