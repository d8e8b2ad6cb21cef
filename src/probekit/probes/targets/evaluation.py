"""From predictions of a number, or of several classes, to their metrics and the verdict."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probekit.core.stats.auc import CROSS_VALIDATED, mean_auc
from probekit.core.stats.intervals import FEWEST_PROBLEMS, RESAMPLES, Interval, bootstrap_mean, resample
from probekit.core.stats.regression import bootstrapped, r2, spearman
from probekit.probes.dataset import TraceSet
from probekit.probes.targets.fitting import Predictions, encoded
from probekit.probes.targets.results import METRICS, ClassResults, TargetEvaluation, TargetMetrics, as_metrics
from probekit.probes.targets.verdict import target_verdict

_LOWEST = {"spearman": -1.0, "r2": -np.inf, "auc": 0.0, "accuracy": 0.0}


class TargetEvaluator:
    """Measures predictors on one set, all on the same resamples."""

    def __init__(self, traces: TraceSet, classes: Sequence[str], seed: int, resamples: int = RESAMPLES) -> None:
        self._traces, self._classes, self._targets = traces, classes, encoded(traces, classes)
        self._seed, self._resamples = seed, resamples
        names, self._problems = np.unique(traces.problems, return_inverse=True)
        self._counts = resample(len(names), seed, resamples)
        self._widening = CROSS_VALIDATED if traces.cross_validated else 1

    def metrics(self, found: Predictions) -> TargetMetrics:
        return self._stored(self._measure(found, self._defined(found)))

    def assess(self, probe: Predictions, baselines: Mapping[str, Predictions]) -> TargetEvaluation:
        """A baseline is compared with the probe on the traces that both can score."""
        defined, counts = self._defined(probe), self._traces.counts()
        own, rows = self._measure(probe, defined), {}
        first = next(iter(own))
        for name, each in baselines.items():
            shared = self._defined(each) & (defined if defined.any() else True)
            ours = self._measure(probe, shared) if shared.any() and (defined & ~shared).any() else own
            other = self._measure(each, shared)
            gap = (ours[first] - other[first]).widened(self._widening, -2, 2)
            rows[name] = {"traces": int(shared.sum())} | as_metrics({"difference": gap}) | self._stored(other)
        evaluation: Any = {
            "name": counts["name"],
            "traces": counts["traces"],
            "problems": counts["problems"],
            "excluded": counts["excluded"],
            "unscored": int((~defined).sum()),
            **self._stored(own),
            "baselines": rows,
        }
        evaluation["verdict"] = target_verdict(evaluation, "classes" if self._classes else "number")
        if self._classes and defined.any():
            evaluation["classes"] = [self._by_class(probe, defined, index) for index in range(len(self._classes))]
        return evaluation

    def _defined(self, found: Predictions) -> np.ndarray:
        """A class that the probe never met is not one that it can find."""
        return ~np.isnan(found.values[0]) & (self._targets.any(0) if self._classes else True)

    def _stored(self, found: Mapping[str, Interval]) -> TargetMetrics:
        return as_metrics({name: each.widened(self._widening, _LOWEST[name]) for name, each in found.items()})

    def _measure(self, found: Predictions, rows: np.ndarray) -> dict[str, Interval]:
        if reason := found.reason or (None if rows.any() else "no trace has both a label and a prediction"):
            return dict.fromkeys(METRICS["classes" if self._classes else "number"], Interval(reason=reason))
        targets, values, problems = self._targets[:, rows], found.values[:, rows], self._problems[rows]
        if self._classes:
            right = (values.argmax(0) == targets.argmax(0)).astype(float)
            auc = self._auc(found, rows, np.flatnonzero(targets.any(1)))
            return {"auc": auc, "accuracy": bootstrap_mean(right, self._counts, problems)}
        ranked = found.margins[0, rows]
        return {
            "spearman": bootstrapped(spearman, targets[0], ranked, problems, self._counts),
            "r2": bootstrapped(r2, targets[0], values[0], problems, self._counts),
        }

    def _auc(self, found: Predictions, rows: np.ndarray, classes: np.ndarray) -> Interval:
        targets, scores = self._targets[classes][:, rows], found.margins[classes][:, rows]
        auc = mean_auc(targets, scores, self._problems[rows], self._seed, self._resamples)
        if auc.ci:
            return auc
        sizes = {self._classes[index]: len(set(self._problems[rows & (self._targets[index] > 0)])) for index in classes}
        rare = ", ".join(name for name, size in sizes.items() if size < FEWEST_PROBLEMS) or "the other classes"
        reason = f"an interval needs {FEWEST_PROBLEMS} problems of {rare}, so add some, or merge or drop a rare class"
        reason = "only one class occurs" if auc.value is None else reason
        return Interval(auc.value, reason=reason if targets.any() else "the class does not occur")

    def _by_class(self, found: Predictions, rows: np.ndarray, index: int) -> ClassResults:
        members = rows & (self._targets[index] > 0)
        predicted = np.bincount(found.values[:, members].argmax(0), minlength=len(self._classes))
        return {
            "name": self._classes[index],
            "traces": int(members.sum()),
            **self._stored({"auc": self._auc(found, rows, np.array([index]))}),
            "predicted": predicted.tolist(),
        }
