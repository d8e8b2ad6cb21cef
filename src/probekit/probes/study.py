"""A whole study, of any target: sweep the features, choose a probe, and measure it against the baselines."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from probekit.core.console import progress
from probekit.core.stats.intervals import SWEEP_RESAMPLES, stored
from probekit.probes.baselines.binary import binary_baselines
from probekit.probes.baselines.fitted import fitted_baselines
from probekit.probes.crossfit import FINAL, CrossFit
from probekit.probes.curve import learning_curve
from probekit.probes.dataset import TraceSet
from probekit.probes.distance import fit_random_projection
from probekit.probes.evaluation import SetEvaluator, evaluators_of
from probekit.probes.heads.base import Head
from probekit.probes.heads.linear import LinearHead
from probekit.probes.parallel import Sweep
from probekit.probes.predictions import Predictions
from probekit.probes.results import SELF_CONSISTENCY, Metrics, StudyResults, SweptFeature, as_feature, runs_live
from probekit.probes.stacking import Stacker
from probekit.probes.sweep import Candidate, Selection
from probekit.probes.targets.base import Target
from probekit.probes.targets.binary import Binary
from probekit.store.layout import Feature
from probekit.store.results import LIVE_PROBE, PROBE, STACKED_PROBE, fold_probe

BySet = Mapping[str, list[Predictions]]  # by name, for the training set and then each test set


@dataclass(frozen=True)
class StudyOutcome:
    results: StudyResults
    predictions: pd.DataFrame  # one row for each trace of the training set, then of each test set
    arrays: dict[str, np.ndarray]
    heads: dict[str, Head]  # by the folder to save each in. A user's classifier has none, since it would need a pickle
    best: Feature  # by validation, even if it was only measured
    fit: CrossFit  # of the saved probe


class Study:
    """`sets` is the training set, then the test sets.

    Traces of two classes also get a stacked probe, and a learning curve.
    A unit other than the trace has no baselines but those that it is given.
    """

    def __init__(self, sets: Sequence[TraceSet], target: Target) -> None:
        self._sets, self._target = sets, target
        self._overall, self._live, self._by_signal = Selection(target), Selection(target), dict[str, Selection]()
        self._of_traces = sets[0].unit == "trace"
        self._stacker = Stacker(sets, target) if isinstance(target, Binary) and self._of_traces else None
        self._margins: list[np.ndarray] = []  # of each feature, for `compare`

    def run(self, sweep: Sweep, user_scores: BySet, controls: BySet | None = None) -> StudyOutcome:
        sets, target, overall, stacker = self._sets, self._target, self._overall, self._stacker
        features = self._sweep(sweep)
        probe, evaluators = target.calibrated(overall.predictions(), overall.fits), evaluators_of(sets, target)
        if stacker:
            stacker.fit()
            baselines = binary_baselines(sets, stacker.target, overall, stacker.combined, user_scores)
        else:
            baselines = fitted_baselines(sets, target, user_scores) if self._of_traces else dict(user_scores)
        baselines |= controls or {}
        evaluations = [
            self._counts(traces) | evaluator.assess(probe[place], _of_set(baselines, place))
            for traces, place, evaluator in evaluators
        ]
        results: StudyResults = {
            "label": sets[0].label,
            "selected": as_feature(*overall.final.feature),
            "evaluations": evaluations[: len(sets)],
            "training_sets": evaluations[len(sets) :],
            "signals": [
                {**as_feature(*selection.final.feature), "sets": _metrics(evaluators, selection.predictions())}
                for selection in self._by_signal.values()
                if selection
            ],
            "features": features,
        }
        columns = list(map(target.columns, probe))
        if stacker:
            self._add_stack_and_curve(stacker, results, evaluators, baselines)
            columns = [single | stacked for single, stacked in zip(columns, stacker.columns(), strict=True)]
            arrays = {"margins": np.stack(self._margins)}
        else:
            results |= {"target": target.name, "classes": list(target.classes)}
            arrays = asdict(target.final_model(overall.fits[FINAL]))
        best = max(filter(None, [overall, *self._by_signal.values()]), key=lambda x: x.fits[FINAL].validation[FINAL])
        return StudyOutcome(
            results, self._table(columns), arrays, self._heads(), best.final.feature, overall.fits[FINAL]
        )

    def _sweep(self, sweep: Sweep) -> list[SweptFeature]:
        table, evaluators = list[SweptFeature](), evaluators_of(self._sets, self._target, SWEEP_RESAMPLES)
        candidates = sweep.candidates(self._sets, self._target)
        with progress("probe", len(sweep.features), "feature") as bar, closing(candidates):
            for candidate in candidates:
                self._offer(candidate, candidate.feature.signal not in sweep.measured_only)
                table.append(
                    {
                        **as_feature(*candidate.feature),
                        "competes": candidate.competes,
                        "undefined_traces": candidate.undefined_traces,
                        "constant_within_problems": candidate.constant_within_problems,
                        "sets": _metrics(evaluators, candidate.predictions(self._target)),
                    }
                )
                bar.update()
        return table

    def _offer(self, candidate: Candidate, is_eligible: bool) -> None:
        signal, _, pool = candidate.feature
        self._by_signal.setdefault(signal, Selection(self._target)).offer(candidate)
        if self._stacker:
            self._margins.append(np.concatenate([each.values for each in candidate.outputs], dtype=np.float32))
        if not is_eligible:
            return
        self._overall.offer(candidate)
        if runs_live(pool):
            self._live.offer(candidate)
        if self._stacker:
            self._stacker.offer(candidate)

    def _counts(self, traces: TraceSet) -> Metrics:
        counts: Metrics = {"name": traces.name, f"{traces.unit}s": len(traces), "problems": len(set(traces.problems))}
        return counts | self._target.counts(traces) | {"excluded": traces.exclusions}

    def _add_stack_and_curve(
        self, stacker: Stacker, results: StudyResults, evaluators: Sequence[SetEvaluator], baselines: BySet
    ) -> None:
        target, overall = stacker.target, self._overall
        results["stack"] = stacker.results()
        results["selection"] = {
            "criterion": "within-problem" if target.cv.within else "pooled",
            "reason": target.why_selected,
            "C": overall.penalty(FINAL) if target.learner.is_logistic else None,
            "constant_within_problems": overall.final.constant_within_problems,
            "by_fold": [as_feature(*each.feature) for each in overall.candidates[:FINAL]],
        }
        with_agreement, curve = stacker.with_agreement(), learning_curve(self._sets, target, overall)
        evaluations = [*results["evaluations"], *results["training_sets"]]
        for evaluation, (_, place, evaluator) in zip(evaluations, evaluators, strict=True):
            added = evaluator.lead(with_agreement[place], baselines[SELF_CONSISTENCY][place])
            stacked = evaluator.assess(stacker.stacked[place], _of_set(baselines, place))
            evaluation["stacked"] = stacked | {"with_self_consistency": added}
            evaluation["learning_curve"] = [
                {"problems": count} | stored(**evaluator.intervals(each[place])) for count, each in curve.items()
            ]

    def _table(self, columns: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
        folds = [self._target.cv.scored, *[-1] * len(self._sets[1:])]
        kept = ["store", "id", "step", "token", "end", "problem_id", "problem", "label"]
        tables = [
            traces.table.filter(kept).assign(set=traces.name, fold=fold, **own)
            for traces, fold, own in zip(self._sets, folds, columns, strict=True)
        ]
        return pd.concat(tables).rename(columns={"label": self._target.label_column})

    def _heads(self) -> dict[str, Head]:
        if self._target.learner.classifier is not None:
            return {}
        single = self._linear_head(self._overall)
        heads: dict[str, Head] = {PROBE: single}
        if not self._live:
            return heads
        if self._live.final is not self._overall.final:
            heads[LIVE_PROBE] = single = self._linear_head(self._live)
        if self._stacker:
            heads[STACKED_PROBE] = self._stacker.head(single)
            for fold in range(FINAL):
                heads[fold_probe(PROBE, fold)] = own = self._fold_head(self._stacker.target, fold)
                single = own if runs_live(own.feature.pool) else single
                heads[fold_probe(STACKED_PROBE, fold)] = self._stacker.head(single, fold)
        return heads

    def _fold_head(self, target: Binary, fold: int) -> LinearHead:
        return target.final_model(self._overall.fits[fold], fold).head(self._overall.candidates[fold].feature)

    def _linear_head(self, selection: Selection) -> LinearHead:
        feature, model = selection.final.feature, self._target.final_model(selection.fits[FINAL])
        values, seed = self._sets[0].sample.features(feature), self._target.learner.seed
        return model.head(feature, fit_random_projection(values, model.centre, seed))


def _metrics(evaluators: Sequence[SetEvaluator], predictions: Sequence[Predictions]) -> dict[str, Metrics]:
    return {traces.name: evaluator.metrics(predictions[place]) for traces, place, evaluator in evaluators}


def _of_set(baselines: BySet, place: int) -> dict[str, Predictions]:
    return {name: each[place] for name, each in baselines.items()}
