"""A label of several classes: logistic regression of each against the rest."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import log_expit, logit, softmax

from probekit.core.stats.auc import mean_auc
from probekit.core.stats.intervals import FEWEST_PROBLEMS, Interval, bootstrap_mean, stored
from probekit.probes.crossfit import base_rate
from probekit.probes.linear import LinearFits
from probekit.probes.predictions import Predictions
from probekit.probes.targets.base import Metric, Resampled, Target

if TYPE_CHECKING:
    from probekit.probes.learners import Learner


class Classes(Target):
    name = "classes"
    metrics = (Metric("auc", lowest=0.0, chance=0.5, label="AUC"), Metric("accuracy", lowest=0.0))

    def __init__(self, labels: np.ndarray, problems: np.ndarray, learner: "Learner", select: str = "auto") -> None:
        self.classes = tuple(sorted(set(labels.tolist())))
        super().__init__(labels, problems, learner, select)

    def encode(self, labels: np.ndarray) -> np.ndarray:
        return (labels.astype(str) == np.array(self.classes, str)[:, None]).astype(float)

    @staticmethod
    def link(outputs: np.ndarray) -> np.ndarray:
        """The classes' probabilities are scaled to sum to 1."""
        return softmax(log_expit(outputs), axis=-2)

    @staticmethod
    def meaning(label: Mapping[str, Any]) -> str:
        return f"the probability of each class of {label['column']}"

    def fit_output(self, values: np.ndarray, labels: np.ndarray) -> LinearFits:
        fits = self.learner.fit_linear(values, labels, self.cv.training, self.penalties)
        intercepts = fits.intercepts.astype(float)
        for split, rows in enumerate(self.cv.training):
            if len(set(labels[rows])) < 2:  # the solver leaves such a class at even odds
                intercepts[split] = logit(base_rate(labels[rows]))
        return LinearFits(fits.centres, fits.weights, intercepts, fits.margins)

    def can_judge(self, labels: np.ndarray) -> np.ndarray:
        """A class that the probe never met is not one that it can find."""
        return np.asarray(labels.any(0))

    def measure(self, sample: Resampled, predictions: Predictions) -> Sequence[Interval]:
        right = (predictions.scores.argmax(0) == sample.labels.argmax(0)).astype(float)
        auc = self._auc(sample, predictions, np.flatnonzero(sample.labels.any(1)))
        return auc, bootstrap_mean(right, sample.counts, sample.problems)

    def details(self, sample: Resampled, predictions: Predictions) -> dict[str, Any]:
        """Each class's AUC, and how many of its traces were given each class."""
        if not len(sample.problems):
            return {}
        rows = []
        for index, name in enumerate(self.classes):
            members = sample.labels[index] > 0
            auc = self._auc(sample, predictions, np.array([index])).widened(sample.widening)
            predicted = np.bincount(predictions.scores[:, members].argmax(0), minlength=len(self.classes))
            rows.append(
                {"name": name, "traces": int(members.sum()), **stored(auc=auc), "predicted": predicted.tolist()}
            )
        return {"classes": rows}

    def _auc(self, sample: Resampled, predictions: Predictions, classes: np.ndarray) -> Interval:
        """The mean over these classes."""
        labels, resamples = sample.labels[classes], sample.counts.shape[1]
        if not labels.any():
            return Interval(reason="the class does not occur")
        auc = mean_auc(labels, predictions.values[classes], sample.problems, self.learner.seed, resamples)
        if auc.ci:
            return auc
        if auc.value is None:
            return Interval(reason="only one class occurs")
        sizes = {self.classes[index]: len(set(sample.problems[sample.labels[index] > 0])) for index in classes}
        rare = ", ".join(name for name, size in sizes.items() if size < FEWEST_PROBLEMS) or "the other classes"
        reason = f"an interval needs {FEWEST_PROBLEMS} problems of {rare}, so add some, or merge or drop a rare class"
        return Interval(auc.value, reason=reason)

    def columns(self, predictions: Predictions) -> dict[str, Any]:
        scores = predictions.scores
        likeliest = np.where(np.isnan(scores[0]), None, np.array(self.classes, object)[scores.argmax(0)])
        return {"prediction": likeliest, "probabilities": scores.T.tolist()}
