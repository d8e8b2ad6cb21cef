"""Labelled steps, or tokens, as the rows of a study. Folds and intervals stay by problem."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np
import pandas as pd

from probekit.core.errors import ProbekitError
from probekit.data.quotes import Span
from probekit.probes.dataset import TraceSet
from probekit.probes.heads.parts import WHOLE_STEP
from probekit.probes.linear import Model
from probekit.probes.parts.labels import SpanLabels, StepLabels
from probekit.probes.predictions import Predictions
from probekit.probes.steps import StepSet, step_table
from probekit.store.layout import OFFSETS, Feature

MOST_TOKENS = 50_000  # that train the models. They bound the memory and time of that, however large the stores are
_MOST_MISMATCHED = 0.05
Label = TypeVar("Label")


@dataclass(frozen=True, eq=False)
class PartSet(TraceSet):
    """A row covers the response's tokens from `start` to `end`. Under the unit's name is its number, of `parts`.

    `trace` is the row of its trace in `traces`, and rows are in that order. `trains` marks those of the `sample`.
    """

    traces: TraceSet = field(kw_only=True)

    @classmethod
    def of_table(cls, traces: TraceSet, table: pd.DataFrame, labels: StepLabels | SpanLabels) -> Self:
        shared = traces.name, traces.stores, table.reset_index(drop=True), traces.excluded
        return cls(*shared, labels.label, traces.cross_validated, traces=traces)

    @property
    def sample(self) -> Self:
        return replace(self, table=self.table[self.table["trains"]].reset_index(drop=True))

    def rows_by_trace(self) -> list[slice]:
        bounds = np.searchsorted(self.table["trace"], np.arange(len(self.traces) + 1))
        return list(map(slice, bounds[:-1], bounds[1:]))

    def by_trace(self, array: str, layer: int | None = None) -> Iterator[tuple[slice, np.ndarray]]:
        """Each trace's rows, and its values in a sequence array. Only a few traces are in memory at once."""
        rows = self.rows_by_trace()
        return ((rows[trace], values) for trace, values in self.traces.each(array, layer))


class LabelledSteps(PartSet, StepSet):
    """Each trace's steps, up to its first wrong one."""

    @classmethod
    def labelled(cls, traces: TraceSet, labels: StepLabels) -> Self:
        counts = step_table(traces).groupby("trace").size()

        def first_wrong(row: int, store: str, name: str) -> int | str:
            return labels.first_wrong((store, name), counts.get(row, 0), traces.stores[store].part_facts.get(name, {}))

        places = zip(traces.table["store"], traces.table["id"], strict=True)
        found = {row: first_wrong(row, *place) for row, place in enumerate(places)}
        remedy = "Steps count from 0. List them in a column `steps`, unless they are the paragraphs of a single text."
        traces, firsts = _labelled(traces, found, remedy, strict=labels.may_count_from_one)
        table = step_table(traces)
        ends, first = table.groupby("trace")["end"], np.array(firsts, int)[table["trace"]]
        table = table.assign(start=ends.shift(fill_value=0), parts=ends.transform("size"), label=table["step"] == first)
        return cls.of_table(traces, table[(first < 0) | (table["step"] <= first)].assign(trains=True), labels)

    def stored_values(self, feature: Feature) -> np.ndarray:
        pools = WHOLE_STEP.get(feature.pool or "", [feature.pool])
        return np.hstack([StepSet.stored_values(self, feature._replace(pool=pool)) for pool in pools])


class LabelledTokens(PartSet):
    """All of a set's tokens, each with its characters' `last`. No label has a say in which of them are the sample."""

    unit = "token"

    @classmethod
    def labelled(cls, traces: TraceSet, labels: SpanLabels, seed: int) -> Self:
        keys = list(zip(traces.table["store"], traces.table["id"], strict=True))
        found: dict[int, list[Span] | str] = {}
        for row, (_, text) in traces.each("text"):
            store, name = traces.stores[keys[row][0]], keys[row][1]
            found[row] = labels.spans(keys[row], text, store.part_facts.get(name, {}), len(store.turns.get(name, ())))
        found |= {row: "mismatched" for row, offsets in traces.each(OFFSETS) if (offsets < 0).any()}
        remedy = "[start, end] counts a single response's characters from 0. In a chat of several, quote the spans."
        traces, spans = _labelled(traces, found, remedy)
        lengths = traces.table["response_tokens"].to_numpy(int)
        trace, starts = np.repeat(np.arange(len(traces)), lengths), lengths.cumsum() - lengths
        token, ends, inside = np.arange(len(trace)) - starts[trace], np.zeros_like(trace), np.zeros(len(trace), bool)
        for row, offsets in traces.each(OFFSETS):
            rows, (first, last) = slice(starts[row], starts[row] + lengths[row]), offsets.T
            ends[rows] = last
            for start, end in spans[row]:
                inside[rows] |= (first < end) & (last > start)
        table = traces.table[["store", "id", "problem_id", "problem"]].iloc[trace]
        table = table.assign(trace=trace, token=token, start=token, end=token + 1, parts=lengths[trace], last=ends)
        trains = np.random.default_rng(seed).permutation(len(trace)) < MOST_TOKENS
        return cls.of_table(traces, table.assign(label=inside, trains=trains), labels)

    def why_missing(self, feature: Feature) -> str | None:
        return super().why_missing(feature._replace(pool="tokens"))

    def width(self, feature: Feature) -> int:
        return next(self.by_trace(f"{feature.signal}.tokens", feature.layer))[1].shape[1]

    def stored_values(self, feature: Feature) -> np.ndarray:
        found, token = np.empty((len(self), self.width(feature)), np.float32), self.table["token"].to_numpy()
        for rows, values in self.by_trace(f"{feature.signal}.tokens", feature.layer):
            found[rows] = values[token[rows]]
        return found

    def streamed(self, models: Sequence[Model], feature: Feature, width: int) -> Predictions:
        if self.width(feature) != width:
            return Predictions.undefined(len(self), f"{feature} has {self.width(feature)} columns there, not {width}")
        found = np.empty((len(models), len(self)))
        for rows, values in self.by_trace(f"{feature.signal}.tokens", feature.layer):
            with np.errstate(invalid="ignore"):
                found[:, rows] = [model(values) for model in models]
        return Predictions(np.where(np.isfinite(found), found, np.nan))


def _labelled(
    traces: TraceSet, found: Mapping[int, Label | str], remedy: str, strict: bool = False
) -> tuple[TraceSet, list[Label]]:
    """The traces that have a label and not a cause, and those labels. If many do not fit, the rest may be shifted."""
    labels = [found[row] for row in range(len(traces))]
    causes = np.array([each if isinstance(each, str) else "" for each in labels], str)
    names, odd = ", ".join(traces.stores), causes == "mismatched"
    if odd.sum() > (0 if strict else _MOST_MISMATCHED * (causes != "unlabelled").sum()):
        raise ProbekitError(
            f"In {names}, the labels of {odd.sum()} of {len(traces)} traces do not fit their response, such as those "
            f"of {traces.table['id'][odd].iloc[0]}, so the others may be shifted. {remedy}"
        )
    if not (causes == "").any():
        raise ProbekitError(
            f"No trace of {names} is left with a label. Give each set the same column, and its own problems."
        )
    for cause in sorted(set(causes) - {""}):
        traces, causes = traces.without(causes == cause, cause), causes[causes != cause]
    return traces, [each for each in labels if not isinstance(each, str)]
