"""From margins to the metrics in `results.json`."""

from collections.abc import Mapping

import numpy as np

from probekit.core.stats.auc import CROSS_VALIDATED, Bootstrap
from probekit.core.stats.calibration import calibration
from probekit.core.stats.intervals import RESAMPLES, Interval, resample
from probekit.core.stats.results import AucPair, as_aucs, as_differences
from probekit.probes.dataset import TraceSet
from probekit.probes.results import Assessment, Baseline, SetAucs, TrainingSpread
from probekit.probes.sweep import Margins
from probekit.probes.verdict import auc_verdicts


class Evaluator:
    """Measures predictors on one set. The index of its table gives its traces' places among the margins."""

    def __init__(self, traces: TraceSet, seed: int, resamples: int = RESAMPLES) -> None:
        self.traces, self._rows, outcomes = traces, traces.table.index.to_numpy(), traces.outcomes()
        self._bootstrap = Bootstrap(outcomes, resample(outcomes.count, seed, resamples))
        self._baselines: dict[tuple[str, bytes], AucPair] = {}  # the two probes usually score the same traces

    def aucs(self, margins: Margins) -> SetAucs:
        defined = self._defined(margins)
        return {"traces": int(defined.sum()), **as_aucs(*self._aucs(margins, defined)), **self._spread(margins)}

    def assess(self, probe: Margins, probabilities: np.ndarray, baselines: Mapping[str, Margins]) -> Assessment:
        """A baseline is compared with the probe on the traces that both can score, and on the same resamples."""
        defined, rows = self._defined(probe), dict[str, Baseline]()
        own = self._aucs(probe, defined)
        for name, margins in baselines.items():
            shared = self._defined(margins) & (defined if defined.any() else True)  # without a probe, they still stand
            if (name, shared.tobytes()) not in self._baselines:
                self._baselines[name, shared.tobytes()] = self._aucs(margins, shared)
            other = self._baselines[name, shared.tobytes()]
            ours = self._aucs(probe, shared) if shared.any() and (defined & ~shared).any() else own
            rows[name] = {"traces": int(shared.sum()), **as_differences(ours, other), **as_aucs(*other)}
        verdict, within = auc_verdicts(own, rows, self._bootstrap.outcomes.count)
        return {
            "unscored": int((~defined).sum()),
            **as_aucs(*own),
            **calibration(self.traces.labels[defined], probabilities[self._rows][defined]),
            "baselines": rows,
            "verdict": verdict,
            "within_problem_verdict": within,
            **self._spread(probe),
        }

    def lead(self, margins: Margins, other: Margins) -> Baseline:
        """The first one's AUCs, and their lead over the other's."""
        own, theirs = (self._aucs(each, self._defined(margins)) for each in (margins, other))
        return {**as_differences(own, theirs), **as_aucs(*own)}

    def _defined(self, margins: Margins) -> np.ndarray:
        return ~np.isnan(np.atleast_2d(margins.values)[:, self._rows]).any(0)

    def _aucs(self, margins: Margins, defined: np.ndarray) -> AucPair:
        reason = margins.reason or ("it can score none of the traces" if len(defined) and not defined.any() else None)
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
