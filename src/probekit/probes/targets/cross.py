"""`--cross` for a number, or for several classes."""

from collections.abc import Callable, Sequence

import numpy as np

from probekit.core.stats.intervals import Interval
from probekit.probes.cross import cross_cells
from probekit.probes.crossfit import FINAL
from probekit.probes.dataset import TraceSet, classes_of
from probekit.probes.learners import Learner
from probekit.probes.targets.evaluation import TargetEvaluator
from probekit.probes.targets.fitting import TargetFitter
from probekit.probes.targets.results import METRICS, TargetCell, TargetMetrics, as_metrics
from probekit.probes.targets.selection import TargetSelection, why_untrainable
from probekit.store.layout import Feature


def cross_targets(stores: Sequence[TraceSet], features: Sequence[Feature], learner: Learner) -> list[TargetCell]:
    kind = "classes" if any(map(classes_of, stores)) else "number"

    def train_on(train: TraceSet) -> tuple[Feature | None, Callable[[TraceSet, np.ndarray], TargetMetrics]]:
        if reason := why_untrainable(train):
            return None, lambda *_: as_metrics(dict.fromkeys(METRICS[kind], Interval(reason=f"{train.name}: {reason}")))
        selection = TargetSelection(TargetFitter(train, learner))
        for feature in (each for each in features if not train.why_missing(each)):
            selection.offer(feature)

        def measure(test: TraceSet, contexts: np.ndarray) -> TargetMetrics:
            found = selection.predict(selection.chosen, test, contexts)
            return TargetEvaluator(test, selection.fitter.classes, learner.seed).metrics(found)

        return selection.chosen[FINAL][0] if selection.chosen else None, measure

    return [{**place, **metrics} for place, metrics in cross_cells(stores, train_on, learner.seed)]
