"""Steps as the unit of a study. Folds and intervals stay by problem."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from probekit.probes.crossfit import FINAL, OUTER_FOLDS
from probekit.probes.dataset import TraceSet
from probekit.probes.heads.statistics import length_knots, length_pieces
from probekit.probes.predictions import Predictions
from probekit.probes.responses import STEP_POOLS
from probekit.probes.results import ProbedLabel
from probekit.probes.targets.binary import Binary
from probekit.store.index import feature_order
from probekit.store.layout import FORCED, Feature, resolve_layers
from probekit.store.reader import Store

_POSITION_PIECES = 8


@dataclass(frozen=True, eq=False)
class StepSet(TraceSet):
    """Its table has a row for each step, with the columns of `store.steps`, and `row` is its place among those.

    `trace` is the row of its trace in the set that it was made from.
    """

    unit = "step"

    @classmethod
    def of(cls, traces: TraceSet, label: ProbedLabel, where: str) -> Self:
        """The steps that have a value in the column `where`. One with none in the label's column is negative."""
        table = step_table(traces)
        table = table[table[where].notna()]
        table = table.assign(label=table[label["column"]].fillna(False).astype(bool)).reset_index(drop=True)
        return cls(traces.name, traces.stores, table, traces.excluded, label, traces.cross_validated)

    def why_missing(self, feature: Feature) -> str | None:
        return super().why_missing(feature._replace(pool="steps"))

    def width(self, feature: Feature) -> int:
        return self.stored_values(feature).shape[1]

    def running_mean(self, values: np.ndarray) -> np.ndarray:
        """Of [step, column] values, over each trace's steps so far."""
        by_trace = pd.DataFrame(values).groupby(self.table["trace"])
        return by_trace.cumsum().div(by_trace.cumcount() + 1, axis=0).to_numpy()


def step_table(traces: TraceSet) -> pd.DataFrame:
    """Every step of these traces, in their order."""
    steps = pd.concat(
        [store.steps.assign(store=name, row=range(len(store.steps))) for name, store in traces.stores.items()]
    )
    owners = traces.table[["store", "id", "problem_id", "problem"]].assign(trace=range(len(traces)))
    return owners.merge(steps, on=["store", "id"]).sort_values(["trace", "step"])


def sequence_features(
    stores: Sequence[Store],
    pool: str,
    signals: Sequence[str] | None,
    layers: Sequence[int] | None,
    unread: Sequence[str],
) -> list[Feature]:
    """Those of a sequence pool that all of these hold, among any signals and layers that are named."""
    numbers = layers and resolve_layers(layers, stores[0].recipe["layers"], stores[0].recipe["model"])
    found = [
        each
        for each in set.intersection(*(store.stored for store in stores))
        if each.pool == pool
        and each.signal in (signals or [each.signal])
        and each.signal not in (*unread, FORCED.signal)
        if not numbers or each.layer in (None, *numbers)
    ]
    return sorted(found, key=lambda each: feature_order(each._replace(pool=None)))


def step_baselines(sets: Sequence[StepSet], target: Binary) -> dict[str, list[Predictions]]:
    """What is known at a step's end without activations: how far it is, and how sure its tokens were."""
    ends = [each.table["end"].to_numpy(float) for each in sets]
    knots = length_knots(ends[0], _POSITION_PIECES)
    position = [np.column_stack([np.log(own), length_pieces(own, knots)]) for own in ends]
    topk = [Feature("topk", None, pool) for pool in STEP_POOLS]

    def with_tokens(steps: StepSet, own: np.ndarray) -> np.ndarray:
        last, mean = map(steps.features, topk)
        return np.column_stack([own, last, mean, steps.running_mean(mean)])

    if reason := next(filter(None, (each.why_missing(topk[0]) for each in sets)), None):
        tokens = [Predictions.undefined(len(each), reason) for each in sets]
    else:
        tokens = fitted(target, list(map(with_tokens, sets, position)))
    return {"position": fitted(target, position), "token_probabilities": tokens}


def fitted(target: Binary, columns: Sequence[np.ndarray], sample: np.ndarray | None = None) -> list[Predictions]:
    """The probe's own kind of model, on each set's [step, column] values. It may train on a `sample` of the rows."""
    train, *tests = (np.nan_to_num(each).astype(np.float32) for each in columns)
    fit = target.fit(train if sample is None else train[sample])
    models = fit.models
    held_out = fit.held_out if sample is None else np.choose(target.cv.scored, [models[k](train) for k in range(FINAL)])
    by_set = [Predictions(held_out), *(Predictions(models[FINAL](each)) for each in tests)]
    fits = [fit] * len(OUTER_FOLDS)
    return target.calibrated(target.by_set(by_set, fits), fits)
