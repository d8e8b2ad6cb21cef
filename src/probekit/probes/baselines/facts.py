"""Cheap facts about a trace, any of which may give a label away."""

from collections.abc import Sequence

import numpy as np

from probekit.probes.baselines.words import Texts
from probekit.probes.dataset import TraceSet
from probekit.probes.heads.statistics import length_knots, length_pieces
from probekit.probes.predictions import Predictions
from probekit.store.index import feature_order

_PROMPT_PIECES = 8


def flags(sets: Sequence[TraceSet]) -> dict[str, list[Predictions]]:
    """By baseline, each set's yes-or-no facts. Those that tell the training traces nothing new are left out."""
    found = {
        "cut_off": [Predictions(_cut_off(traces)) for traces in sets],
        "no_answer": [Predictions(_no_answer(traces)) for traces in sets],
        **{f"empty_{pool}": [_empty(traces, pool) for traces in sets] for pool in ("answer", "think", "first")},
    }
    kept: dict[str, list[Predictions]] = {}
    for name, (train, *_) in found.items():
        repeats = any(np.array_equal(train.values, other.values) for other, *_ in kept.values())
        if not (train.reason or repeats) and np.ptp(train.values):
            kept[name] = found[name]
    return kept


def _cut_off(traces: TraceSet) -> np.ndarray:
    return traces.table["cut_off"].to_numpy(float)


def _no_answer(traces: TraceSet) -> np.ndarray:
    return np.array([answer == "" for answer in traces.answers], float)


def _empty(traces: TraceSet, pool: str) -> Predictions:
    stored = next(iter(traces.stores.values())).stored
    features = [each for each in stored if each.pool == pool and not traces.why_missing(each)]
    if not features:
        return Predictions.undefined(len(traces), f"the pool {pool} is not stored")
    return Predictions(np.isnan(traces.stored_values(min(features, key=feature_order))).all(1).astype(float))


def surface_facts(sets: Sequence[TraceSet], texts: Sequence[Texts]) -> list[np.ndarray]:
    """Each set's [trace, fact] values: how it ended, the store that it is from, and the shape of its text."""
    knots = length_knots(sets[0].table["prompt_tokens"].to_numpy(float).clip(min=1), _PROMPT_PIECES)

    def facts(traces: TraceSet, own: Texts) -> np.ndarray:
        prompts = traces.table["prompt_tokens"].to_numpy(float).clip(min=1)
        stores = [traces.table["store"] == name for name in sets[0].stores]
        columns = [_cut_off(traces), _no_answer(traces), *stores, prompts, length_pieces(prompts, knots), own.shape]
        return np.column_stack(columns).astype(np.float32)

    return list(map(facts, sets, texts))
