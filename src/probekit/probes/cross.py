"""`--cross`: a probe from each store alone, tested on each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from probekit.core.console import progress
from probekit.core.stats.results import Aucs, as_aucs, aucs_of
from probekit.probes.crossfit import CONTEXTS, FINAL, assign_folds
from probekit.probes.dataset import TraceSet
from probekit.probes.evaluation import Evaluator
from probekit.probes.learners import Learner, apply_splits
from probekit.probes.parallel import Sweep
from probekit.probes.results import CrossCell, CrossPlace, as_feature
from probekit.probes.study import nested_cv
from probekit.probes.sweep import C_GRID, Margins, Selection, applied
from probekit.store.layout import Feature

Cell = TypeVar("Cell")
Scorer = Callable[[TraceSet, np.ndarray], Cell]  # of a set, and the context that scores each of its traces


def cross_cells(
    stores: Sequence[TraceSet], train_on: Callable[[TraceSet], tuple[Feature | None, Scorer[Cell]]], seed: int
) -> Iterator[tuple[CrossPlace, Cell]]:
    """A problem that the training store has too is scored by the fold that held it out. So is the whole diagonal."""
    with progress("cross", len(stores), "store") as bar:
        for train in stores:
            feature, measure = train_on(train)
            for test in stores:
                shared = np.isin(test.problems, train.problems)
                place: CrossPlace = {
                    "train": train.name,
                    "test": test.name,
                    "selected": as_feature(*feature) if feature else None,
                    "shared_problems": len(set(test.problems[shared])),
                }
                contexts = np.where(shared, assign_folds(test.problems, seed), FINAL)
                yield place, measure(replace(test, cross_validated=bool(shared.any())), contexts)
            bar.update()


def cross_aucs(stores: Sequence[TraceSet], sweep: Sweep, select: str, learner: Learner) -> list[CrossCell]:
    train_on = partial(_train_on, sweep, select, learner)
    return [{**place, **aucs} for place, aucs in cross_cells(stores, train_on, learner.seed)]


def _train_on(sweep: Sweep, select: str, learner: Learner, train: TraceSet) -> tuple[Feature | None, Scorer[Aucs]]:
    outcomes = train.outcomes()
    cv, _ = nested_cv(train, select if outcomes.mixed.any() else "pooled", learner.seed)
    selection, features = Selection(cv), [each for each in sweep.features if not train.why_missing(each)]
    with closing(
        Sweep([] if outcomes.why_undefined else features, sweep.threads).candidates([train], cv, learner)
    ) as fits:
        for candidate in fits:
            selection.offer(candidate)
    chosen, models = selection.chosen() if selection else [], {}
    for feature, penalty in dict.fromkeys(chosen):
        values = train.features(feature)
        fitted = learner.fit(values, cv.labels, cv.training[: len(CONTEXTS)], [C_GRID[penalty]])
        models[feature, penalty] = values.shape[1], partial(apply_splits, fitted, CONTEXTS)

    def margins(test: TraceSet, contexts: np.ndarray) -> Margins:
        if not chosen:
            why = outcomes.why_undefined or "no feature is defined for every trace"
            return Margins.undefined(test, f"in {train.name}, {why}")
        found = {key: applied(key[0], test, *models[key]) for key in {chosen[each] for each in np.unique(contexts)}}
        if reason := next((each.reason for each in found.values() if each.reason), None):
            return Margins.undefined(test, reason)
        values = np.empty(len(test))
        for context in np.unique(contexts):
            own = contexts == context
            values[own] = found[chosen[context]].values[context, own] / selection.spread(context)
        return Margins(values)

    def measure(test: TraceSet, contexts: np.ndarray) -> Aucs:
        return as_aucs(*aucs_of(Evaluator(test, learner.seed).aucs(margins(test, contexts))))

    return chosen[FINAL][0] if chosen else None, measure
