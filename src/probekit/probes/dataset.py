"""The traces that a probe is trained and tested on, and why others are left out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from probekit.core.console import progress
from probekit.core.errors import ProbekitError
from probekit.core.stats.auc import Outcomes
from probekit.data.labels import LabelColumn
from probekit.data.overlap import copy_keys, shared_affixes, task_keys
from probekit.probes.heads.statistics import MAY_BE_EMPTY, STATISTICS, TOKEN_STATISTICS, TOPK_TOKENS
from probekit.probes.labels import STORED_TRACE, stored_trace
from probekit.probes.linear import Model
from probekit.probes.predictions import Predictions
from probekit.probes.responses import read_feature
from probekit.probes.results import NO_RESPONSES, ProbedLabel
from probekit.store.layout import Feature
from probekit.store.reader import Store

IN_DISTRIBUTION = "in-distribution"
EXCLUSIONS = ("cut_off", "unlabelled", "empty", "in_test_set", "repeated")
NOT_FINITE = "not_finite"  # one more, which shows only once the values are read
TASK = "task_id"
_MOST_BROKEN = 0.05  # of the traces, above which a feature that is not finite is left out in their place


@dataclass(frozen=True, eq=False)
class TraceSet:
    """Traces of one store or several. `table` adds `store`, `row`, `problem` and `label` to their columns."""

    name: str
    stores: dict[str, Store]
    table: pd.DataFrame
    excluded: pd.DataFrame  # the same columns, and `exclusion`
    label: ProbedLabel | None = None  # None for correctness
    cross_validated: bool = False  # whether it also trains the models that score it

    unit = "trace"  # what a row of `table` is

    def __len__(self) -> int:
        return len(self.table)

    @property
    def labels(self) -> np.ndarray:
        return self.table["label"].to_numpy()

    @property
    def classes(self) -> set[str]:
        """Of a label of several. Any other has none."""
        return {each for each in self.table["label"].unique() if isinstance(each, str)}

    @property
    def problems(self) -> np.ndarray:
        return self.table["problem"].to_numpy(str)

    @property
    def answers(self) -> list[str | None]:
        """Equal for the same final answer, "" where there is none, and None if the store does not record it."""
        return answers_of(self.table, self.stores)

    @property
    def sample(self) -> "TraceSet":
        """The rows that train the models. All are scored."""
        return self

    def outcomes(self) -> Outcomes:
        return Outcomes(self.labels, self.problems)

    @property
    def exclusions(self) -> dict[str, int]:
        """How many traces were left out, by cause."""
        return dict.fromkeys(EXCLUSIONS, 0) | self.excluded["exclusion"].value_counts().to_dict()

    def only(self, store: str) -> "TraceSet":
        table, excluded = (frame[frame["store"] == store] for frame in (self.table, self.excluded))
        return replace(self, name=store, stores={store: self.stores[store]}, table=table, excluded=excluded)

    def without(self, rows: np.ndarray, cause: str) -> "TraceSet":
        excluded = pd.concat([self.excluded, self.table[rows].assign(exclusion=cause)])
        return replace(self, table=self.table[~rows].reset_index(drop=True), excluded=excluded)

    @property
    def has_responses(self) -> bool:
        return all(store.has_responses for store in self.stores.values())

    def why_missing(self, feature: Feature) -> str | None:
        if feature.pool != "prompt" and not self.has_responses:
            return NO_RESPONSES
        lacking = [name for name, store in self.stores.items() if feature not in store.stored]
        return f"{feature} is not stored for {', '.join(lacking)}" if lacking else None

    @property
    def why_no_tokens(self) -> str | None:
        if not self.has_responses:
            return NO_RESPONSES
        return "the topk signal is not stored" if self.why_missing(TOPK_TOKENS) else None

    def width(self, feature: Feature) -> int:
        return next(iter(self.stores.values())).width(feature.signal)

    def features(self, feature: Feature) -> np.ndarray:
        """[trace, column], in the order of `table`. A row is NaN throughout if any of it is missing or not finite."""
        return _all_or_nothing(self.stored_values(feature))

    def stored_values(self, feature: Feature) -> np.ndarray:
        blocks = [
            read_feature(store, feature)[self.table["row"][self.table["store"] == name]]
            for name, store in self.stores.items()
        ]
        if len({block.shape[1] for block in blocks}) > 1:
            raise ProbekitError(f"The training stores differ in the width of {feature}. Train on one model's stores.")
        return np.concatenate(blocks)

    def streamed(self, models: Sequence[Model], feature: Feature, width: int) -> Predictions | None:
        """[model, row] outputs, a trace at a time, of a set whose `features` might not fit in memory."""
        return None

    def is_broken(self, feature: Feature) -> np.ndarray:
        """Which traces hold a NaN or an infinity, other than for an empty span."""
        values = self.stored_values(feature)
        return ~np.isfinite(values).all(1) & ~((feature.pool in MAY_BE_EMPTY) & np.isnan(values).all(1))

    @cached_property
    def statistics(self) -> np.ndarray:
        """[trace, statistic] of the tokens' probabilities. They need the topk signal."""
        values = np.empty((len(self), len(STATISTICS)))
        for row, tokens in self.each("topk.tokens"):
            values[row] = TOKEN_STATISTICS.pool(TOKEN_STATISTICS(tokens))
        return _all_or_nothing(values)

    @property
    def lengths(self) -> np.ndarray:
        return self.table["response_tokens"].to_numpy(float).clip(min=1)

    def each(self, array: str, layer: int | None = None) -> Iterator[tuple[int, Any]]:
        """Each trace's row in `table` and its value in a sequence array, or its `text`, in the order on disk."""
        rows = {key: row for row, key in enumerate(zip(self.table["store"], self.table["id"], strict=True))}
        for name, store in self.stores.items():
            ids = self.table["id"][self.table["store"] == name]
            texts = ((i, (q, r)) for i, q, r in store.texts(ordered=False))
            values = texts if array == "text" else store.sequences(array, layer, ids, ordered=False)
            yield from ((rows[name, trace], value) for trace, value in values if (name, trace) in rows)

    def response_ids(self) -> Iterator[tuple[int, np.ndarray]]:
        """As `each`, with the ids of the response's own tokens."""
        rows = {key: row for row, key in enumerate(zip(self.table["store"], self.table["id"], strict=True))}
        for name, store in self.stores.items():
            masks = store.response_masks(self.table["id"][self.table["store"] == name], ordered=False)
            yield from ((rows[name, trace], ids[is_response]) for trace, ids, is_response in masks)


def _all_or_nothing(values: np.ndarray) -> np.ndarray:
    values[~np.isfinite(values).all(1)] = np.nan
    return values


def answers_of(table: pd.DataFrame, stores: Mapping[str, Store]) -> list[str | None]:
    return [stores[store].answers[name] for store, name in zip(table["store"], table["id"], strict=True)]


def assemble(
    train: dict[str, Store],
    test: dict[str, Store],
    cut_off: str,
    labels: LabelColumn | None = None,
    labelled: bool = True,
) -> tuple[TraceSet, list[TraceSet]]:
    """The training set, of all training stores together, and one set for each test store.

    Unless traces are to be `labelled`, as when their steps are, none is left out for its label.
    """
    for store in (*train.values(), *test.values()):
        if not len(store.traces):
            raise ProbekitError(f"{store.path} holds no traces yet. Run `probekit extract` again to fill it.")
        if store.pending_traces:
            raise ProbekitError(
                f"The extraction of {store.path} is unfinished: {store.pending_traces} trace(s) are still to come, and "
                "the rest are not a fair sample. Run `probekit extract` again to finish it."
            )
    table = pd.concat(
        [store.traces.assign(store=name, row=range(len(store.traces))) for name, store in (train | test).items()],
        ignore_index=True,
    )
    keys = {name: _copy_keys(store) for name, store in (train | test).items()}
    places = list(zip(table["store"], table["id"], strict=True))
    tasks = [(train | test)[name].columns.get(trace, {}).get(TASK) for name, trace in places]
    table["keys"] = [keys[name][trace] + task_keys(task) for (name, trace), task in zip(places, tasks, strict=True)]
    table["question"] = [each[0] for each in table["keys"]]
    table["problem"] = _problems(table, tasks)
    cut, training = table["cut_off"].astype(bool) & (not labels), table["store"].isin(list(train))
    found = table["correct"]
    if labels:
        table[STORED_TRACE] = stored_trace(table["store"], table["id"])
        found = joined(table, labels.key, labels.values, "--labels")
    is_binary = not labels or labels.kind == "binary"
    table["label"] = found.astype("boolean").fillna(False).astype(bool) & ~cut if is_binary else found
    causes = [
        cut & (cut_off == "exclude") & labelled,
        found.isna() & ~cut & labelled,
        (table["response_tokens"] == 0) & table["response_tokens"].groupby(table["store"]).transform("any"),
        training & table["problem"].isin(table["problem"][~training]),
        training & table.duplicated(["id", "digest"]),
    ]
    table["exclusion"] = np.select(causes, EXCLUSIONS, "")
    label = ProbedLabel(column=labels.column, positive=list(labels.positive)) if labels else None
    if label and labels and not is_binary:
        label["kind"] = labels.kind

    def gather(name: str, stores: dict[str, Store]) -> TraceSet:
        rows = table[table["store"].isin(list(stores))]
        kept = rows["exclusion"] == ""
        return TraceSet(name, stores, rows[kept].reset_index(drop=True), rows[~kept], label, stores is train)

    return gather(IN_DISTRIBUTION, train), [gather(name, {name: store}) for name, store in test.items()]


def screened(train: TraceSet, features: Sequence[Feature]) -> tuple[TraceSet, list[Feature]]:
    """The traces and the features that are left, among which every value is finite or an empty span."""
    broken, kept = np.zeros(len(train), bool) if train.why_no_tokens else np.isnan(train.statistics[:, 0]), []
    with progress("check", len(features), "feature") as bar:
        for feature in features:
            rows = train.is_broken(feature)
            if rows.sum() <= _MOST_BROKEN * len(train):
                broken |= rows
                kept.append(feature)
            bar.update()
    return train.without(broken, NOT_FINITE) if broken.any() else train, kept


def joined(table: pd.DataFrame, key: str, values: Mapping[str, object], flag: str) -> pd.Series:
    """The user's value for each row of a table of traces, where they gave one."""
    found = table[key].map(values)
    if found.isna().all():
        raise ProbekitError(
            f"No {key} in {flag} is one of the stores'. Theirs look like {table[key].iloc[0]!r}, and yours "
            f"like {next(iter(values))!r}. Take them from store.traces."
        )
    content = table[found.notna()].groupby(key)[["digest" if key == "id" else "problem", "store"]].nunique()
    shared = content.index[(content > 1).all(axis=1)]
    if len(shared):
        raise ProbekitError(
            f"The {key} {shared[0]!r} means one thing in one store and another in the next, so its {flag[2:-1]} is "
            "ambiguous. Make the ids unique across the files of traces, and extract again."
        )
    return found


def _copy_keys(store: Store) -> dict[str, list[str]]:
    """By trace."""
    traces: dict[str, list[str]] = {}
    for trace, question in store.texts(responses=False, ordered=False):
        traces.setdefault(question, []).append(trace)
    affixes = shared_affixes(traces)
    keys = {question: copy_keys(question, affixes) for question in traces}
    return {trace: keys[question] for question, ids in traces.items() for trace in ids}


def _problems(table: pd.DataFrame, tasks: Sequence[object]) -> Sequence[str]:
    """A name for each trace's problem: the same question or task anywhere, or the same `problem_id` in one store.

    Ids alone would not do: two sets may both count from 0, and one question may have an id in each. Tasks may be
    numbered so too, but there a needless link costs only training data, and a missing one would leak.
    """
    by_id = table.groupby(["store", "problem_id"]).ngroup().to_numpy()
    task_names = [[] if task is None else [f"{TASK} {str(task).strip().removesuffix('.0')}"] for task in tasks]
    keys = (table["keys"] + pd.Series(task_names)).explode()
    by_text = pd.factorize(keys)[0] + by_id.max() + 1
    links = coo_array((np.ones(len(keys)), (by_id[keys.index], by_text)), shape=(by_text.max() + 1,) * 2)
    component = connected_components(links, directed=False)[1][by_id]
    return table["question"].astype(str).groupby(component).transform("min")
