"""From margins to the metrics in `results.json`, and the verdict."""

from collections.abc import Mapping

import numpy as np
from scipy.stats import norm

from probekit.probing.dataset import TraceSet
from probekit.probing.results import (
    SELF_CONSISTENCY,
    Assessment,
    Baseline,
    SetAucs,
    TrainingSpread,
    Verdict,
)
from probekit.probing.sweep import Margins
from probekit.stats.auc import CROSS_VALIDATED, Bootstrap
from probekit.stats.calibration import calibration
from probekit.stats.intervals import RESAMPLES, Interval, resample
from probekit.stats.results import AucPair, as_aucs, as_differences


class Evaluator:
    """Measures predictors on one set. The index of its table gives its traces' places among the margins."""

    def __init__(self, traces: TraceSet, seed: int, resamples: int = RESAMPLES) -> None:
        self.traces, self._rows, outcomes = traces, traces.table.index.to_numpy(), traces.outcomes()
        self._bootstrap = Bootstrap(outcomes, resample(outcomes.count, seed, resamples))
        self._baselines: dict[bytes, dict[str, AucPair]] = {}

    def aucs(self, margins: Margins) -> SetAucs:
        defined = self._defined(margins)
        return {"traces": int(defined.sum()), **as_aucs(*self._aucs(margins, defined)), **self._spread(margins)}

    def assess(self, probe: Margins, probabilities: np.ndarray, baselines: Mapping[str, Margins]) -> Assessment:
        """All are measured on the traces that the probe can score, and on the same resamples."""
        defined = self._defined(probe)
        common = defined if defined.any() else ~defined  # without a probe, the baselines still stand
        own = pooled, within = self._aucs(probe, defined)
        others = self._baselines.setdefault(common.tobytes(), {})  # the two probes usually score the same traces
        others |= {name: self._aucs(margins, common) for name, margins in baselines.items() if name not in others}
        rivals = {name: aucs for name, aucs in others.items() if name != SELF_CONSISTENCY}  # it costs more samples
        count = self._bootstrap.outcomes.count
        return {
            "unscored": int((~defined).sum()),
            **as_aucs(*own),
            **calibration(self.traces.labels[defined], probabilities[self._rows][defined]),
            "baselines": {name: {**as_differences(own, other), **as_aucs(*other)} for name, other in others.items()},
            "verdict": verdict_of(pooled, {name: pooled - other for name, (other, _) in rivals.items()}, count),
            "within_problem_verdict": verdict_of(
                within, {name: within - each[1] for name, each in rivals.items()}, count
            ),
            **self._spread(probe),
        }

    def lead(self, margins: Margins, other: Margins) -> Baseline:
        """The first one's AUCs, and their lead over the other's."""
        own, theirs = (self._aucs(each, self._defined(margins)) for each in (margins, other))
        return {**as_differences(own, theirs), **as_aucs(*own)}

    def _defined(self, margins: Margins) -> np.ndarray:
        return ~np.isnan(margins.values[self._rows])

    def _aucs(self, margins: Margins, defined: np.ndarray) -> AucPair:
        reason = margins.reason or ("the span is empty in every trace" if len(defined) and not defined.any() else None)
        if reason:
            return Interval(reason=reason), Interval(reason=reason)
        bootstrap, rows = self._bootstrap.subset(defined), self._rows[defined]
        widening = CROSS_VALIDATED if self.traces.cross_validated and margins.trained else 1
        pooled, within = bootstrap.aucs(margins.values[..., rows], widening)
        return pooled, within if margins.within is None else bootstrap.aucs(margins.within[rows], widening)[1]

    def _spread(self, margins: Margins) -> TrainingSpread:
        """The root mean square distance from the probe's AUC to those of the models that might have been chosen."""
        if margins.alternatives is None:
            return {}
        scores = np.vstack([margins.values, margins.alternatives])[:, self._rows]
        defined = ~np.isnan(scores).any(0)
        aucs = self._bootstrap.subset(defined).outcomes.mean_aucs(scores[:, defined])
        spreads = np.sqrt(np.mean((aucs[:, 1:] - aucs[:, :1]) ** 2, axis=1))
        return {"training_sd": [None if np.isnan(each) else each for each in spreads.tolist()]}


def verdict_of(probe: Interval, gaps: Mapping[str, Interval], problems: int) -> Verdict:
    """The probe is better only if it clears every baseline, so that picking the best one costs no rigour."""
    values = {name: gap.value for name, gap in gaps.items() if gap.value is not None}
    if probe.value is None or not values:
        return {"outcome": "undefined", "best_baseline": None, "unmeasured": [], "reason": probe.reason}
    best = min(values, key=values.__getitem__)
    unmeasured = [name for name in gaps if name not in values]
    verdict: Verdict = {"outcome": "can't tell", "best_baseline": best, "unmeasured": unmeasured, "reason": None}
    intervals = {name: ci for name in values if (ci := gaps[name].ci)}
    if not intervals:
        return verdict | {"reason": probe.reason, "more_problems": None}
    if not (unclear := [name for name, (low, _) in intervals.items() if low <= 0]):
        return verdict | {"outcome": "better"}
    if gaps[best].sign() < 0 or any(gaps[name].sign(among=len(intervals)) < 0 for name in intervals):
        return verdict | {"outcome": "worse"}
    other = "" if best in unclear else f" from the {unclear[0]} baseline"
    # One clear loss would tell. A win has to be clear against each.
    losses = [name for name in unclear if values[name] < 0]
    growth = (min if losses else max)(_growth(values[name], intervals[name]) for name in losses or unclear)
    more = int(float(f"{max(problems * (growth - 1), 1):.2g}")) if np.isfinite(growth) else None
    return verdict | {"reason": f"the interval of the difference{other} includes zero", "more_problems": more}


def _growth(gap: float, bounds: list[float]) -> float:
    """How many times as many problems would show a true difference of this size, four times in five."""
    error = (bounds[1] - bounds[0]) / 2 / norm.ppf(0.975)
    return ((norm.ppf(0.975) + norm.ppf(0.8)) * error / gap) ** 2 if abs(gap) > 1e-9 else np.inf
