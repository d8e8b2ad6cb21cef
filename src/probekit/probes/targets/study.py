"""A whole study of a number, or of several classes: sweep the features, choose one, and measure it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from probekit.core.console import progress
from probekit.core.stats.intervals import SWEEP_RESAMPLES
from probekit.probes.crossfit import FINAL
from probekit.probes.dataset import TraceSet
from probekit.probes.learners import Learner
from probekit.probes.results import as_feature
from probekit.probes.sweep import Margins, no_whole_feature
from probekit.probes.targets.baselines import fit_target_baselines
from probekit.probes.targets.evaluation import TargetEvaluator
from probekit.probes.targets.fitting import Predictions, TargetFitter
from probekit.probes.targets.results import TargetFeature, TargetStudyResults
from probekit.probes.targets.selection import TargetSelection
from probekit.store.layout import Feature


@dataclass(frozen=True)
class TargetStudy:
    results: TargetStudyResults
    predictions: pd.DataFrame
    arrays: dict[str, np.ndarray]  # the final probe


def run_target_study(
    sets: Sequence[TraceSet],
    features: Sequence[Feature],
    learner: Learner,
    own_scores: Mapping[str, list[Margins]],
) -> TargetStudy:
    """`sets` is the training set, then the test sets."""
    fitter, table = TargetFitter(sets[0], learner), list[TargetFeature]()
    classes = fitter.classes
    selection = TargetSelection(fitter)
    contexts = [fitter.cv.folds, *(np.full(len(traces), FINAL) for traces in sets[1:])]
    quick = [TargetEvaluator(traces, classes, learner.seed, SWEEP_RESAMPLES) for traces in sets]
    with progress("probe", len(features), "feature") as bar:
        for feature in features:
            own, rows = selection.offer(feature), zip(sets, contexts, quick, strict=True)
            measured = {
                traces.name: each.metrics(selection.predict(own, traces, where)) for traces, where, each in rows
            }
            table.append({**as_feature(*feature), "sets": measured})
            bar.update()
    if not selection.chosen:
        raise no_whole_feature()
    found = [selection.predict(selection.chosen, *each) for each in zip(sets, contexts, strict=True)]
    baselines = dict(fit_target_baselines(fitter, sets, contexts, own_scores))
    feature, model = selection.chosen[FINAL]
    results: TargetStudyResults = {
        "target": "classes" if classes else "number",
        "label": sets[0].label,
        "classes": list(classes),
        "selected": as_feature(*feature),
        "evaluations": [
            TargetEvaluator(traces, classes, learner.seed).assess(own, {n: each[i] for n, each in baselines.items()})
            for i, (traces, own) in enumerate(zip(sets, found, strict=True))
        ],
        "features": table,
    }
    tables = [_table(*each, classes) for each in zip(sets, contexts, found, strict=True)]
    assert model.final
    return TargetStudy(results, pd.concat(tables), model.final._asdict())


def _table(traces: TraceSet, contexts: np.ndarray, found: Predictions, classes: Sequence[str]) -> pd.DataFrame:
    table = traces.table[["store", "id", "problem_id", "problem"]]
    table = table.assign(label=traces.table["target"], set=traces.name, fold=np.where(contexts == FINAL, -1, contexts))
    if not classes:
        return table.assign(prediction=found.values[0], margin=found.margins[0])
    known = ~np.isnan(found.values[0])
    likeliest = pd.Series(np.array(classes)[found.values.argmax(0)], table.index).where(known)
    return table.assign(prediction=likeliest, probabilities=found.values.T.tolist())
