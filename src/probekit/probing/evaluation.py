"""From margins to the metrics in `results.json`, and the verdict."""

from collections.abc import Mapping

import numpy as np

from probekit.probing.dataset import TraceSet
from probekit.probing.results import Evaluation, SetAucs, Verdict
from probekit.probing.sweep import Margins
from probekit.stats.auc import Bootstrap
from probekit.stats.calibration import calibration
from probekit.stats.intervals import RESAMPLES, Interval, resample
from probekit.stats.results import AucPair, as_aucs, as_differences


class Evaluator:
    """Measures predictors on one set. The index of its table gives its traces' places among the margins."""

    def __init__(self, traces: TraceSet, seed: int, resamples: int = RESAMPLES) -> None:
        self.traces, self._rows, outcomes = traces, traces.table.index.to_numpy(), traces.outcomes()
        self._bootstrap = Bootstrap(outcomes, resample(outcomes.count, seed, resamples))

    def aucs(self, margins: Margins) -> SetAucs:
        defined = self._defined(margins)
        return {"traces": int(defined.sum()), **as_aucs(*self._aucs(margins, defined))}

    def evaluate(self, probe: Margins, probabilities: np.ndarray, baselines: Mapping[str, Margins]) -> Evaluation:
        """All are measured on the traces that the probe can score, and on the same resamples."""
        defined = self._defined(probe)
        common = defined if defined.any() else ~defined  # without a probe, the baselines still stand
        own = pooled, within = self._aucs(probe, defined)
        others = {name: self._aucs(margins, common) for name, margins in baselines.items()}
        return {
            **self.traces.counts(),
            "unscored": int((~defined).sum()),
            **as_aucs(*own),
            **calibration(self.traces.labels[defined], probabilities[self._rows][defined]),
            "baselines": {name: {**as_differences(own, other), **as_aucs(*other)} for name, other in others.items()},
            "verdict": _verdict(pooled, {name: pooled - other for name, (other, _) in others.items()}),
            "within_problem_verdict": _verdict(within, {name: within - other for name, (_, other) in others.items()}),
        }

    def _defined(self, margins: Margins) -> np.ndarray:
        return ~np.isnan(margins.values[self._rows])

    def _aucs(self, margins: Margins, defined: np.ndarray) -> AucPair:
        reason = margins.reason or ("the span is empty in every trace" if len(defined) and not defined.any() else None)
        if reason:
            return Interval(reason=reason), Interval(reason=reason)
        bootstrap, rows = self._bootstrap.subset(defined), self._rows[defined]
        pooled, within = bootstrap.aucs(margins.values[..., rows])
        return pooled, within if margins.within is None else bootstrap.aucs(margins.within[rows])[1]


def _verdict(probe: Interval, gaps: Mapping[str, Interval]) -> Verdict:
    """The probe is better only if it clears every baseline, so that picking the best one costs no rigour."""
    values = {name: gap.value for name, gap in gaps.items() if gap.value is not None}
    if probe.value is None or not values:
        return {"outcome": "undefined", "best_baseline": None, "unmeasured": [], "reason": probe.reason}
    best = min(values, key=values.__getitem__)
    unmeasured = [name for name in gaps if name not in values]
    verdict: Verdict = {"outcome": "can't tell", "best_baseline": best, "unmeasured": unmeasured, "reason": None}
    intervals = {name: ci for name in values if (ci := gaps[name].ci)}
    if not intervals:
        return verdict | {"reason": probe.reason}
    if not (unclear := [name for name, (low, _) in intervals.items() if low <= 0]):
        return verdict | {"outcome": "better"}
    if intervals[best][1] < 0:
        return verdict | {"outcome": "worse"}
    other = "" if best in unclear else f" from the {unclear[0]} baseline"
    return verdict | {"reason": f"the interval of the difference{other} includes zero"}
