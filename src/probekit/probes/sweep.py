"""A probe for every feature, one feature in memory at a time, and the choice among them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from probekit.core.errors import ProbekitError
from probekit.probes.crossfit import FINAL, OUTER_FOLDS, CrossFit
from probekit.probes.dataset import TraceSet
from probekit.probes.linear import Model
from probekit.probes.predictions import Predictions, tie_within_problems
from probekit.probes.targets.base import Target
from probekit.probes.tokens import AttentionModel, Tokens, model_inputs
from probekit.store.layout import Feature


@dataclass(frozen=True, eq=False)
class Candidate:
    feature: Feature
    width: int
    outputs: list[Predictions]  # its models' own, for the training set, held out, and then for each test set
    undefined_traces: int  # in training
    constant_within_problems: bool = False
    fit: CrossFit | None = None  # on the traces that it is defined for

    @property
    def competes(self) -> bool:
        return self.fit is not None and not self.undefined_traces

    def predictions(self, target: Target) -> list[Predictions]:
        return target.by_set(self.outputs, [self.fit] * len(OUTER_FOLDS)) if self.fit else self.outputs


def fit_candidate(feature: Feature, sets: Sequence[TraceSet], target: Target) -> Candidate:
    """`sets` is the training set, then the test sets."""
    values = sets[0].sample.features(feature)
    defined, width = ~np.isnan(values[:, 0]), values.shape[1]
    undefined = int((~defined).sum())
    if reason := target.why_not_fitted(defined):
        return Candidate(feature, width, [Predictions.undefined(len(traces), reason) for traces in sets], undefined)
    if undefined:
        values, target = values[defined], target.subset(defined)
    constant = constant_within_problems(feature, values, target.cv.problems)
    fit = target.fit(model_inputs(sets[0], feature, values), constant)
    held_out = np.full((*fit.held_out.shape[:-1], len(defined)), np.nan)
    held_out[..., defined] = fit.held_out
    if len(defined) < len(sets[0]):
        by_fold = applied([fit.models[fold] for fold in range(FINAL)], feature, width, sets[0], target)
        held_out = np.choose(target.cv.scored, by_fold.values)

    outputs = [Predictions(held_out)]
    for traces in sets[1:]:
        found = applied([fit.models[FINAL], *fit.alternatives], feature, width, traces, target)
        if not found.reason:
            found = Predictions(found.values[0], alternatives=found.values[1:] if fit.alternatives else None)
        outputs.append(found)
    return Candidate(feature, width, outputs, undefined, constant, replace(fit, alternatives=()))


def applied(models: Sequence[Model], feature: Feature, width: int, traces: TraceSet, target: Target) -> Predictions:
    """A test set's [model, ..., trace] outputs, from models of `width` columns."""
    if reason := traces.why_missing(feature):
        return Predictions.undefined(len(traces), reason)
    if streamed := traces.streamed(models, feature, width):
        return streamed
    values = traces.features(feature)
    if values.shape[1] != width:
        return Predictions.undefined(len(traces), f"{feature} has {values.shape[1]} columns there, not {width}")
    if feature.pool == "tokens":
        outputs = Tokens(traces, feature).outputs(cast(Sequence[AttentionModel], models))
    else:
        outputs = np.stack([model(values) for model in models])
    if target.compares_samples and constant_within_problems(feature, values, traces.problems):
        outputs = tie_within_problems(outputs, traces.problems)
    return Predictions(outputs)


def constant_within_problems(feature: Feature, values: np.ndarray, problems: np.ndarray) -> bool:
    if feature.pool == "prompt":  # known to be, however coarsely the model's dtype rounds
        return True
    _, first, problem = np.unique(problems, return_index=True, return_inverse=True)
    return len(first) < len(problems) and all(
        (np.abs(columns - columns[first][problem]).max(0) <= 1e-4 * np.abs(columns).max(0)).all()
        for columns in (values[:, :8], values)  # a few columns settle nearly every case
    )


def held_out_outputs(target: Target, candidates: Sequence[np.ndarray]) -> np.ndarray:
    """[..., trace], for [trace, column] candidates in memory. Each fold takes the best by the other folds alone."""
    fits = [target.fit(values) for values in candidates]
    best = np.argmax([fit.validation for fit in fits], axis=0)
    return np.choose(target.cv.folds, [fits[index].held_out for index in best])


class Selection:
    """The best candidate so far in each outer fold. So its held-out predictions are free of selection bias."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.candidates: list[Candidate] = []  # by outer fold, as are the `fits`
        self.fits: list[CrossFit] = []

    def offer(self, candidate: Candidate) -> None:
        fit = candidate.fit
        if fit is None or not candidate.competes:
            return
        if not self:
            self.candidates, self.fits = [candidate] * len(OUTER_FOLDS), [fit] * len(OUTER_FOLDS)
        for outer in OUTER_FOLDS:
            if fit.validation[outer] > self.fits[outer].validation[outer]:
                self.candidates[outer], self.fits[outer] = candidate, fit

    def __bool__(self) -> bool:
        return bool(self.candidates)

    @property
    def final(self) -> Candidate:
        if not self:
            raise ProbekitError(
                "None of these pools is defined for every training trace, so no probe can be chosen. "
                "Add one that is, such as --pool mean."
            )
        return self.candidates[FINAL]

    def penalty(self, outer: int) -> float:
        return self._target.penalties[self.fits[outer].penalties[outer]]

    def predictions(self) -> list[Predictions]:
        """For the training set, held out, and then for each test set."""
        tests = [self._with_alternatives(each, index) for index, each in enumerate(self.final.outputs[1:], 1)]
        held_out = np.choose(self._target.cv.scored, [each.outputs[0].values for each in self.candidates])
        return self._target.by_set([Predictions(held_out), *tests], self.fits)

    def _with_alternatives(self, outputs: Predictions, index: int) -> Predictions:
        """Those that each outer fold's own candidate has in that outer fold."""
        if outputs.alternatives is None:
            return outputs
        alternatives = []
        for outer, (candidate, fit) in enumerate(zip(self.candidates, self.fits, strict=True)):
            found = candidate.outputs[index].alternatives
            if found is not None:
                alternatives.append(found[np.nonzero(fit.plausible)[0] == outer])
        return replace(outputs, alternatives=np.concatenate(alternatives))

    def predict(self, traces: TraceSet, outer_folds: np.ndarray) -> Predictions:
        """Each trace of another set, by the model of its outer fold."""
        outputs = np.empty((*self.fits[FINAL].held_out.shape[:-1], len(traces)))
        for outer in np.unique(outer_folds):
            candidate, model = self.candidates[outer], self.fits[outer].models[outer]
            found = applied([model], candidate.feature, candidate.width, traces, self._target)
            if found.reason:
                return found
            outputs[..., outer_folds == outer] = found.values[0][..., outer_folds == outer]
        return self._target.predictions(Predictions(outputs), self.fits, outer_folds)
