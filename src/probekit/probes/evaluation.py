"""From predictions to the metrics in `results.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from probekit.core.stats.auc import CROSS_VALIDATED
from probekit.core.stats.intervals import RESAMPLES, Interval, resample, stored
from probekit.probes.dataset import TraceSet
from probekit.probes.predictions import Predictions
from probekit.probes.results import Metrics
from probekit.probes.targets.base import Resampled, Target
from probekit.probes.verdict import verdicts_of

Intervals = dict[str, Interval]  # by metric


class Evaluator:
    """Measures predictors on one set, all on the same resamples.

    The index of its table gives its traces' places among the predictions.
    """

    def __init__(self, traces: TraceSet, target: Target, resamples: int = RESAMPLES) -> None:
        self._target, self._rows = target, traces.table.index.to_numpy()
        names, problems = np.unique(traces.problems, return_inverse=True)
        counts = resample(len(names), target.learner.seed, resamples)
        widening = CROSS_VALIDATED if traces.cross_validated else 1
        owners = np.asarray(traces.table.get("trace", self._rows))
        self._sample = Resampled(target.encode(traces.labels), problems, counts, widening, owners)
        # The single and the stacked probe usually meet a baseline on the same traces.
        self._measured = WeakKeyDictionary[Predictions, dict[bytes, Intervals]]()

    def intervals(self, predictions: Predictions, rows: np.ndarray | None = None) -> Intervals:
        """On these rows, or else on all that it can score."""
        rows = self._defined(predictions) if rows is None else rows
        measured = self._measured.setdefault(predictions, {})
        if rows.tobytes() not in measured:
            measured[rows.tobytes()] = self._measure(predictions, rows)
        return measured[rows.tobytes()]

    def metrics(self, predictions: Predictions) -> Metrics:
        """In brief, as for each feature of a sweep."""
        spread = self._target.training_spread(*self._scored(predictions))
        return stored(**self.intervals(predictions)) | {"traces": int(self._defined(predictions).sum())} | spread

    def assess(self, probe: Predictions, baselines: Mapping[str, Predictions]) -> Metrics:
        """A baseline is compared with the probe on the traces that both can score."""
        defined, rows = self._defined(probe), {}
        for name, baseline in baselines.items():
            shared = self._defined(baseline) & (defined if defined.any() else True)  # without a probe, they still stand
            ours = self.intervals(probe, shared if shared.any() and defined.any() else defined)
            theirs = self.intervals(baseline, shared)
            rows[name] = {"traces": int(shared.sum())} | self._differences(ours, theirs) | stored(**theirs)
        assessment = stored(**self.intervals(probe)) | {"unscored": int((~defined).sum()), "baselines": rows}
        assessment |= self._target.details(*self._scored(probe)) | self._target.training_spread(*self._scored(probe))
        return assessment | verdicts_of(assessment, type(self._target), len(self._sample.counts))

    def lead(self, predictions: Predictions, other: Predictions) -> Metrics:
        """The first one's metrics, and their lead over the other's."""
        ours = self.intervals(predictions)
        return self._differences(ours, self.intervals(other, self._defined(predictions))) | stored(**ours)

    def _defined(self, predictions: Predictions) -> np.ndarray:
        missing = np.isnan(np.atleast_2d(predictions.values)[:, self._rows]).any(0)
        return ~missing & self._target.can_judge(self._sample.labels)

    def _scored(self, predictions: Predictions) -> tuple[Resampled, Predictions]:
        rows = self._defined(predictions)
        return self._sample.of(rows), predictions.of(self._rows[rows])

    def _measure(self, predictions: Predictions, rows: np.ndarray) -> Intervals:
        metrics = self._target.metrics
        if predictions.reason or not rows.any():
            nothing = "it can score none of the traces" if len(rows) else "no finished, labelled traces"
            return {metric.name: Interval(reason=predictions.reason or nothing) for metric in metrics}
        found = self._target.measure(self._sample.of(rows), predictions.of(self._rows[rows]))
        widening = self._sample.widening if predictions.trained else 1
        return {metric.name: each.widened(widening, metric.lowest) for metric, each in zip(metrics, found, strict=True)}

    def _differences(self, ours: Intervals, theirs: Intervals) -> Metrics:
        differences = {}
        for metric in self._target.deciding_metrics():
            first, second, reach = ours[metric.name], theirs[metric.name], 1 - metric.lowest
            gap = replace(first, widening=1) - replace(second, widening=1)
            differences[f"{metric.prefix}difference"] = gap.widened(max(first.widening, second.widening), -reach, reach)
        return stored(**differences)


class SetEvaluator(NamedTuple):
    traces: TraceSet
    place: int  # of its predictions, among those of the sets
    evaluator: Evaluator


def evaluators_of(sets: Sequence[TraceSet], target: Target, resamples: int = RESAMPLES) -> list[SetEvaluator]:
    """One for each set, and then one for each training store apart. A lone store is not measured twice."""
    found = [SetEvaluator(traces, place, Evaluator(traces, target, resamples)) for place, traces in enumerate(sets)]
    for traces in map(sets[0].only, sets[0].stores):
        evaluator = Evaluator(traces, target, resamples) if len(sets[0].stores) > 1 else found[0].evaluator
        found.append(SetEvaluator(traces, 0, evaluator))
    return found
