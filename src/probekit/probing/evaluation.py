"""From margins to the figures in `results.json`, and the verdict."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from probekit.probing.dataset import TraceSet
from probekit.probing.sweep import Margins
from probekit.stats.auc import RESAMPLES, Bootstrap, Estimate, Outcomes, calibration, resample

PREFIXES = ("", "within_problem_")  # of the keys for the pooled and the within-problem figure


class Evaluator:
    """Measures predictors on one set. `rows` are its traces' places among the margins that it is given."""

    def __init__(self, traces: TraceSet, rows: np.ndarray, seed: int, resamples: int = RESAMPLES) -> None:
        self.traces, self._rows = traces, rows
        self._outcomes = traces.outcomes()
        self._counts = resample(self._outcomes.count, seed, resamples)

    def figures(self, margins: Margins) -> dict[str, Any]:
        defined = self._defined(margins)
        return {"traces": int(defined.sum()), **as_figures(self._estimate(margins, defined), "auc")}

    def evaluate(self, probe: Margins, probabilities: np.ndarray, baselines: Mapping[str, Margins]) -> dict[str, Any]:
        """All are measured on the traces that the probe can score, and on the same resamples."""
        defined = self._defined(probe)
        common = defined if defined.any() else ~defined  # without a probe, the baselines still stand
        own = self._estimate(probe, defined)
        others = {name: self._estimate(margins, common) for name, margins in baselines.items()}
        gaps = {name: (own[0] - theirs[0], own[1] - theirs[1]) for name, theirs in others.items()}
        return {
            **self.traces.counts(),
            "unscored": int((~defined).sum()),
            **as_figures(own, "auc"),
            **calibration(self.traces.labels[defined], probabilities[self._rows][defined]),
            "baselines": {
                name: as_figures(gaps[name], "difference") | as_figures(others[name], "auc") for name in baselines
            },
            **{
                f"{prefix}verdict": _verdict(own[kind], {name: pair[kind] for name, pair in gaps.items()})
                for kind, prefix in enumerate(PREFIXES)
            },
        }

    def _defined(self, margins: Margins) -> np.ndarray:
        return ~np.isnan(margins.values[self._rows])

    def _estimate(self, margins: Margins, defined: np.ndarray) -> tuple[Estimate, Estimate]:
        reason = margins.reason or ("the span is empty in every trace" if len(defined) and not defined.any() else None)
        if reason:
            return Estimate(reason=reason), Estimate(reason=reason)
        outcomes, counts = self._outcomes, self._counts
        if not defined.all():
            problems = outcomes.problems[defined]
            outcomes, counts = Outcomes(outcomes.labels[defined], problems), counts[np.unique(problems)]
        bootstrap, rows = Bootstrap(outcomes, counts), self._rows[defined]
        pooled, within = bootstrap.estimate(margins.values[..., rows])
        return pooled, within if margins.within is None else bootstrap.estimate(margins.within[rows])[1]


def as_figures(estimates: tuple[Estimate, Estimate], name: str) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for prefix, estimate in zip(PREFIXES, estimates, strict=True):
        figures |= {
            f"{prefix}{name}": estimate.value,
            f"{prefix}{name}_ci": estimate.interval,
            f"{prefix}reason": estimate.reason,
        }
    return figures


def _verdict(probe: Estimate, gaps: Mapping[str, Estimate]) -> dict[str, Any]:
    """The probe is better only if it clears every baseline, so that picking the best one costs no rigour."""
    values = {name: gap.value for name, gap in gaps.items() if gap.value is not None}
    if probe.value is None or not values:
        return {"outcome": "undefined", "best_baseline": None, "unmeasured": [], "reason": probe.reason}
    best = min(values, key=values.__getitem__)
    intervals = {name: interval for name in values if (interval := gaps[name].interval)}
    unclear = [name for name, (low, _) in intervals.items() if low <= 0]
    if not intervals:
        outcome, reason = "can't tell", probe.reason
    elif not unclear:
        outcome, reason = "better", None
    elif intervals[best][1] < 0:
        outcome, reason = "worse", None
    else:
        outcome = "can't tell"
        other = "" if best in unclear else f" from the {unclear[0]} baseline"
        reason = f"the interval of the difference{other} includes zero"
    unmeasured = [name for name in gaps if name not in values]
    return {"outcome": outcome, "best_baseline": best, "unmeasured": unmeasured, "reason": reason}
