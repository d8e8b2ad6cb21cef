"""`--cross`: a probe from each store alone, tested on each."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from probekit.core.console import progress
from probekit.core.stats.intervals import stored
from probekit.probes.crossfit import FINAL, assign_folds
from probekit.probes.dataset import TraceSet, screened
from probekit.probes.evaluation import Evaluator
from probekit.probes.parallel import Sweep
from probekit.probes.predictions import Predictions
from probekit.probes.results import Metrics, as_feature
from probekit.probes.sweep import Selection
from probekit.probes.targets.base import Target


def cross_cells(stores: Sequence[TraceSet], sweep: Sweep, target_of: Callable[[TraceSet], Target]) -> list[Metrics]:
    cells, eligible = [], [each for each in sweep.features if each.signal not in sweep.measured_only]
    with progress("cross", len(stores), "store") as bar:
        for store in stores:
            train, features = screened(store, [each for each in eligible if not store.why_missing(each)])
            target = target_of(train)
            selection = Selection(target)
            if not target.why_untrainable(train):
                with closing(Sweep(features, sweep.threads).candidates([train], target)) as candidates:
                    for candidate in candidates:
                        selection.offer(candidate)
            cells += [_cell(train, test, target, selection) for test in stores]
            bar.update()
    return cells


def _cell(train: TraceSet, test: TraceSet, target: Target, selection: Selection) -> Metrics:
    """A problem that the training store has too is scored by the fold that held it out. So is the whole diagonal."""
    shared = np.isin(test.problems, train.problems)
    if selection:
        predictions = selection.predict(test, np.where(shared, assign_folds(test.problems, target.learner.seed), FINAL))
    else:
        why = target.why_untrainable(train) or "no feature is defined for every trace"
        predictions = Predictions.undefined(len(test), f"in {train.name}, {why}")
    evaluator = Evaluator(replace(test, cross_validated=bool(shared.any())), target)
    return stored(**evaluator.intervals(predictions)) | {
        "train": train.name,
        "test": test.name,
        "selected": as_feature(*selection.final.feature) if selection else None,
        "shared_problems": len(set(test.problems[shared])),
    }
