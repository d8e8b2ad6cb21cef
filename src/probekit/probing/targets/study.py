"""A whole study of a number, or of several classes: sweep the features, choose one, and measure it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from probekit.core.console import progress
from probekit.core.errors import ProbekitError
from probekit.probing.cross import cross_cells
from probekit.probing.crossfit import CONTEXTS, FINAL, FOLDS
from probekit.probing.dataset import TraceSet
from probekit.probing.learners import Learner
from probekit.probing.results import COMBINED, NO_RESPONSES, OWN, as_feature
from probekit.probing.stack import TOPK_TOKENS, length_knots, length_pieces
from probekit.probing.stacking import why_no_tokens
from probekit.probing.sweep import Margins, no_whole_feature
from probekit.probing.targets.evaluation import TargetEvaluator
from probekit.probing.targets.fitting import Model, Predictions, TargetFitter
from probekit.probing.targets.results import Metrics, TargetCell, TargetFeature, TargetStudyResults
from probekit.probing.words import word_counts
from probekit.store.layout import Feature

_SWEEP_RESAMPLES, _LENGTH_PIECES = 200, 8
_Chosen = list[tuple[Feature, Model]]  # by context


@dataclass(frozen=True)
class TargetStudy:
    results: TargetStudyResults
    predictions: pd.DataFrame
    arrays: dict[str, np.ndarray]  # the final probe


def why_untrainable(train: TraceSet) -> str | None:
    problems, values = train.table["problem"].nunique(), train.table["target"].nunique()
    if problems >= FOLDS and values >= 2:
        return None
    return f"it has {values} different label(s) on {problems} problem(s), and needs 2 on {FOLDS}"


class _Sweep:
    """The feature with the least inner error so far, in each context."""

    def __init__(self, fitter: TargetFitter) -> None:
        self.fitter, self.chosen = fitter, _Chosen()

    def offer(self, feature: Feature) -> _Chosen:
        """Its own model in each context. There is none if some training trace lacks the feature."""
        values = self.fitter.train.features(feature)
        if np.isnan(values[:, 0]).any():
            return []
        own = [(feature, self.fitter.fit(values))] * len(CONTEXTS)
        pairs = enumerate(zip(self.chosen or own, own, strict=True))
        self.chosen = [min(pair, key=lambda each: each[1].errors[context]) for context, pair in pairs]
        return own

    def predict(self, chosen: _Chosen, traces: TraceSet, contexts: np.ndarray) -> Predictions:
        if not chosen:
            return self.fitter.undefined(traces, "the span is empty in some training traces")
        values = {}
        for feature, model in dict(chosen[context] for context in np.unique(contexts)).items():
            if reason := traces.why_missing(feature):
                return self.fitter.undefined(traces, reason)
            values[feature] = traces.features(feature)
            if values[feature].shape[1] != len(model.linear[0]):
                return self.fitter.undefined(traces, f"{feature} has another width there")
        by_context = [values.get(feature) for feature, _ in chosen]
        return self.fitter.predictions([model for _, model in chosen], by_context, contexts)


def run_target_study(
    sets: Sequence[TraceSet],
    features: Sequence[Feature],
    classes: Sequence[str],
    learner: Learner,
    own_scores: Mapping[str, list[Margins]],
) -> TargetStudy:
    """`sets` is the training set, then the test sets. A number has no `classes`."""
    fitter, table = TargetFitter(sets[0], classes, learner), list[TargetFeature]()
    sweep, contexts = _Sweep(fitter), [fitter.cv.folds, *(np.full(len(traces), FINAL) for traces in sets[1:])]
    quick = [TargetEvaluator(traces, classes, learner.seed, _SWEEP_RESAMPLES) for traces in sets]
    with progress("probe", len(features), "feature") as bar:
        for feature in features:
            own, rows = sweep.offer(feature), zip(sets, contexts, quick, strict=True)
            measured = {traces.name: each.metrics(sweep.predict(own, traces, where)) for traces, where, each in rows}
            table.append({**as_feature(*feature), "sets": measured})
            bar.update()
    if not sweep.chosen:
        raise no_whole_feature()
    found = [sweep.predict(sweep.chosen, *each) for each in zip(sets, contexts, strict=True)]
    baselines, (feature, model) = dict(_baselines(fitter, sets, contexts, own_scores)), sweep.chosen[FINAL]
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
    return TargetStudy(results, pd.concat(tables), dict(zip(("centre", "weight", "bias"), model.linear, strict=True)))


def _baselines(
    fitter: TargetFitter, sets: Sequence[TraceSet], contexts: Sequence[np.ndarray], own: Mapping[str, list[Margins]]
) -> Iterator[tuple[str, list[Predictions]]]:
    def fitted(values: Sequence[Any], fit: Callable[[Any], Model] = fitter.fit) -> list[Predictions]:
        """Each set's values, or why it has none."""
        if isinstance(values[0], str):
            return [fitter.undefined(traces, values[0]) for traces in sets]
        models = [fit(values[0])] * len(CONTEXTS)
        return [
            fitter.undefined(traces, x) if isinstance(x, str) else fitter.predictions(models, [x] * len(models), where)
            for traces, x, where in zip(sets, values, contexts, strict=True)
        ]

    knots = length_knots(sets[0].lengths, _LENGTH_PIECES)

    def length(traces: TraceSet) -> np.ndarray:
        return np.column_stack([np.log(traces.lengths), length_pieces(traces.lengths, knots)])

    def cheap(traces: TraceSet) -> np.ndarray | str:
        if traces.why_missing(TOPK_TOKENS):
            return why_no_tokens(traces)
        return np.column_stack([traces.statistics, length(traces)])

    questions, responses = zip(*map(word_counts, sets), strict=True)
    yield "constant", list(map(fitter.constant, contexts))
    yield "length", fitted([length(traces) if traces.has_responses else NO_RESPONSES for traces in sets])
    yield COMBINED, fitted(list(map(cheap, sets)))
    both = [question + response for question, response in zip(questions, responses, strict=True)]
    yield "text", fitted(both, lambda counts: fitter.fit_words(counts, with_length=False))
    yield "question_only", fitted(questions, lambda counts: fitter.fit_words(counts, with_length=True))
    for name, scores in own.items():
        yield OWN + name, fitted([each.reason or each.values[:, None] for each in scores])


def _table(traces: TraceSet, contexts: np.ndarray, found: Predictions, classes: Sequence[str]) -> pd.DataFrame:
    table = traces.table[["store", "id", "problem_id", "problem"]]
    table = table.assign(label=traces.table["target"], set=traces.name, fold=np.where(contexts == FINAL, -1, contexts))
    if not classes:
        return table.assign(prediction=found.values[0])
    known = ~np.isnan(found.values[0])
    likeliest = pd.Series(np.array(classes)[found.values.argmax(0)], table.index).where(known)
    return table.assign(prediction=likeliest, probabilities=found.values.T.tolist())


def cross_targets(
    stores: Sequence[TraceSet], features: Sequence[Feature], classes: Sequence[str], learner: Learner
) -> list[TargetCell]:
    def train_on(train: TraceSet) -> tuple[Feature | None, Callable[[TraceSet, np.ndarray], Metrics]]:
        sweep, reason = _Sweep(TargetFitter(train, classes, learner)), why_untrainable(train)
        for feature in () if reason else (each for each in features if not train.why_missing(each)):
            sweep.offer(feature)

        def measure(test: TraceSet, contexts: np.ndarray) -> Metrics:
            found = sweep.fitter.undefined(test, reason) if reason else sweep.predict(sweep.chosen, test, contexts)
            return TargetEvaluator(test, classes, learner.seed).metrics(found)

        return sweep.chosen[FINAL][0] if sweep.chosen else None, measure

    return [{**place, **metrics} for place, metrics in cross_cells(stores, train_on, learner.seed)]


def require_trainable(train: TraceSet) -> None:
    if reason := why_untrainable(train):
        raise ProbekitError(f"Cannot train a probe on {', '.join(train.stores)}: {reason}. Label more traces.")
