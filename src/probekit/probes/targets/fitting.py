"""Ridge regression of a number, or logistic regression of each class against the rest, under nested cross-validation.

A number has one *output*, and several classes have one each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import log_expit, logit, softmax
from sklearn.linear_model import LogisticRegression, Ridge

from probekit.probes.crossfit import CONTEXTS, FINAL, NestedCV, assign_folds, base_rate
from probekit.probes.dataset import TraceSet, classes_of
from probekit.probes.learners import Learner
from probekit.probes.solver import LinearFits
from probekit.probes.sweep import C_GRID
from probekit.probes.words import Outputs, Texts, fit_view

_PENALTIES = (1e-5, *C_GRID)


@dataclass(frozen=True)
class Predictions:
    """[output, trace] numbers or probabilities, NaN where there are none. `reason` explains none at all."""

    values: np.ndarray
    offsets: np.ndarray  # what is left in each of its fold's mean label, by which it must not be ranked
    reason: str | None = None

    @property
    def margins(self) -> np.ndarray:
        return self.values - self.offsets


class LinearModel(NamedTuple):
    centre: np.ndarray
    weight: np.ndarray  # [output, column]
    bias: np.ndarray


@dataclass(frozen=True)
class FittedProbe:
    errors: np.ndarray  # [context] the inner mean squared error that chose its penalty
    apply: Callable[[int, Any], np.ndarray]  # a context's model, from [trace, column] values to [output, trace]
    final: LinearModel | None = None


def encoded(traces: TraceSet, classes: Sequence[str]) -> np.ndarray:
    """[output, trace]."""
    if classes:
        return (traces.table["target"].to_numpy(str) == np.array(classes)[:, None]).astype(float)
    return traces.table["target"].to_numpy(float)[None]


class TargetFitter:
    def __init__(self, train: TraceSet, learner: Learner, classes: list[str] | None = None) -> None:
        self.train, self.classes, self._learner = train, classes or classes_of(train), learner
        self._targets = encoded(train, self.classes)
        self.cv = NestedCV(train.labels, train.problems, assign_folds(train.problems, learner.seed), within=False)
        rows = self.cv.training
        self._means = rows @ self._targets.T / rows.sum(1, keepdims=True).clip(min=1)  # [split, output]

    def predictions(self, models: Sequence[FittedProbe], values: Sequence[Any], contexts: np.ndarray) -> Predictions:
        """Each trace by the model of its context. `models` and their [trace, column] `values` are by context."""
        found = np.full((len(self._targets), len(contexts)), np.nan)
        for context in np.unique(contexts):
            found[:, contexts == context] = models[context].apply(context, values[context][contexts == context])
        return self._with_offsets(found, [model.errors[context] for context, model in enumerate(models)], contexts)

    def best(self, candidates: Outputs) -> list[Predictions]:
        """For the training set and then each test set, from each context's best candidate."""
        (errors, chosen), folds = self._choose(candidates.train), self.cv.folds
        held_out = candidates.train[folds, chosen[folds], :, np.arange(len(folds))].T
        tests = [each[chosen[FINAL]] for each in candidates.tests]
        return [
            self._with_offsets(held_out, errors, folds),
            *(self._with_offsets(each, errors, np.full(each.shape[1], FINAL)) for each in tests),
        ]

    def _with_offsets(self, values: np.ndarray, errors: Any, contexts: np.ndarray) -> Predictions:
        unexplained = min(1.0, np.mean(errors) / max(self._targets.var(1).sum(), 1e-300))
        return Predictions(values, unexplained * self._means[contexts].T)

    def constant(self, contexts: np.ndarray) -> Predictions:
        return Predictions(self._means[contexts].T, self._means[contexts].T)

    def undefined(self, traces: TraceSet, reason: str) -> Predictions:
        nothing = np.full((len(self._targets), len(traces)), np.nan)
        return Predictions(nothing, nothing, reason)

    def fit(self, values: np.ndarray) -> FittedProbe:
        """Rows that are NaN train nothing, and get no prediction."""
        if (missing := np.isnan(values[:, 0])).any():
            return TargetFitter(self.train.without(missing, "unscored"), self._learner, self.classes).fit(
                values[~missing]
            )
        fits = [self._fit_output(values, each) for each in self._targets]
        raw = np.stack([each.margins + each.intercepts[..., None] for each in fits], axis=2)
        errors, penalties = self._choose(self._linked(raw))
        weights, biases = (
            [np.stack([getattr(each, part)[context, penalties[context]] for each in fits]) for context in CONTEXTS]
            for part in ("weights", "intercepts")
        )
        centres = fits[0].centres

        def apply(context: int, rows: np.ndarray) -> np.ndarray:
            return self._linked(weights[context] @ (rows - centres[context]).T + biases[context][:, None])

        return FittedProbe(errors, apply, LinearModel(centres[FINAL], weights[FINAL], biases[FINAL]))

    def fit_view(self, view: str, texts: Sequence[Texts]) -> Outputs:
        return fit_view(view, texts, self.cv.training, self._targets, self._fit_words)

    def _fit_output(self, values: np.ndarray, targets: np.ndarray) -> LinearFits:
        """A number is standardised, since the solver works in float32."""
        shift, scale = (0.0, 1.0) if self.classes else (targets.mean(), targets.std() or 1.0)
        scaled, rows = (targets - shift) / scale, self.cv.training
        fits = self._learner.fit(values, scaled, rows, _PENALTIES, squared=not self.classes)
        assert isinstance(fits, LinearFits)
        intercepts = fits.intercepts.astype(float) * scale + shift
        for split, own in enumerate(rows if self.classes else ()):
            if len(set(targets[own])) < 2:  # the solver leaves such a class at even odds
                intercepts[split] = logit(base_rate(targets[own]))
        return LinearFits(fits.centres, fits.weights * scale, intercepts, fits.margins * scale)

    def _fit_words(
        self, values: sparse.csr_matrix, split: int, penalties: Sequence[float]
    ) -> Callable[[Any], np.ndarray]:
        """From such values to [penalty, output, trace]."""
        rows = self.cv.training[split]
        train, targets = values[rows], self._targets[:, rows].argmax(0) if self.classes else self._targets[0, rows]
        if len(set(targets)) < 2 or not train.nnz:
            return lambda other: np.tile(self._means[split][:, None], (len(penalties), 1, other.shape[0]))
        models = [
            (LogisticRegression(C=c, max_iter=1000) if self.classes else Ridge(alpha=1 / c)).fit(train, targets)
            for c in penalties
        ]

        def predict(other: sparse.csr_matrix) -> np.ndarray:
            found = np.zeros((len(models), len(self._targets), other.shape[0]))
            for own, model in zip(found, models, strict=True) if found.size else ():
                if self.classes:
                    own[model.classes_] = model.predict_proba(other).T
                else:
                    own[0] = model.predict(other)
            return found

        return predict

    def _linked(self, raw: np.ndarray) -> np.ndarray:
        """Of [..., output, trace]. The classes' probabilities are scaled to sum to 1."""
        return softmax(log_expit(raw), axis=-2) if self.classes else raw

    def _choose(self, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each context's least inner error and its penalty, from [split, penalty, output, trace]."""
        errors = np.array(
            [
                ((self.cv.inner(predicted, context) - self._targets) ** 2).sum(1) @ rows / max(rows.sum(), 1)
                for context, rows in zip(CONTEXTS, self.cv.training, strict=False)
            ]
        )
        return errors.min(1), errors.argmin(1)
