"""What a kind of label has to give the study: its encoding, its loss and its metrics.

A target has one *output* or several, each with a linear model of its own. By default, a feature and a penalty are
chosen by the inner squared error of the scores.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from probekit.core.errors import ProbekitError
from probekit.core.stats.auc import Bootstrap, Outcomes
from probekit.core.stats.intervals import Interval
from probekit.data.labels import LabelColumn
from probekit.probes.crossfit import C_GRID, FINAL, OUTER_FOLDS, CrossFit, NestedCV, assign_folds
from probekit.probes.dataset import TraceSet
from probekit.probes.linear import LinearFits, LinearModel
from probekit.probes.predictions import Predictions
from probekit.probes.results import FOLDS

if TYPE_CHECKING:  # it needs torch, and reading results or a probe does not
    from probekit.probes.learners import Learner


class Metric(NamedTuple):
    name: str
    lowest: float  # that it can be. The highest is 1
    chance: float | None = None  # None for one that gives no verdict, but stops a win if a baseline does as well by it
    prefix: str = ""  # of the keys of its `difference` and its `verdict`
    label: str = ""  # what a sentence calls it, if not by its name

    def __str__(self) -> str:
        return self.label or self.name

    @property
    def title(self) -> str:
        return str(self)[0].upper() + str(self)[1:]

    @property
    def short(self) -> str:
        return str(self).removesuffix(" AUC")

    def of(self, record: Mapping[str, Any]) -> Interval:
        return Interval.read(record, self.name)

    def lead(self, record: Mapping[str, Any]) -> Interval:
        """The stored difference: of a probe from a baseline, or of one run from another."""
        return Interval.read(record, f"{self.prefix}difference")


@dataclass(frozen=True, eq=False)
class Resampled:
    """The labels of some traces, and the bootstrap resamples that every predictor is measured on."""

    labels: np.ndarray  # as the target encodes them
    problems: np.ndarray  # each trace's row in `counts`
    counts: np.ndarray  # [problem, resample]
    widening: float  # of the intervals of anything trained
    traces: np.ndarray  # the trace of each, which is itself unless they are steps or tokens

    def of(self, rows: np.ndarray) -> Self:
        if rows.all():
            return self
        return replace(self, labels=self.labels[..., rows], problems=self.problems[rows], traces=self.traces[rows])

    @cached_property
    def bootstrap(self) -> Bootstrap:
        """For labels of two classes."""
        return Bootstrap(Outcomes(self.labels, self.problems), self.counts[np.unique(self.problems)])


class Target(ABC):
    """The class says what a saved probe's scores are. An instance holds a training set's labels and folds."""

    name: ClassVar[str]
    metrics: ClassVar[tuple[Metric, ...]]
    penalties: ClassVar[tuple[float, ...]] = (1e-5, *C_GRID)
    gives_probabilities: ClassVar[bool] = True
    compares_samples: ClassVar[bool] = False  # whether a metric ranks the samples of one problem
    label_column: ClassVar[str] = "label"  # in `predictions.jsonl`
    classes: tuple[str, ...] = ()  # if it has an output for each

    def __init__(self, labels: np.ndarray, problems: np.ndarray, learner: "Learner", select: str = "auto") -> None:
        self.labels, self.learner = self.encode(labels), learner
        self.cv = NestedCV(problems, assign_folds(problems, learner.seed))

    def subset(self, rows: np.ndarray) -> Self:
        other = copy(self)
        other.labels, other.cv = self.labels[..., rows], self.cv.subset(rows)
        return other

    # Labels

    @classmethod
    def accepts(cls, labels: LabelColumn) -> bool:
        return labels.kind == cls.name

    @abstractmethod
    def encode(self, labels: np.ndarray) -> np.ndarray:
        """[output, trace]."""

    @staticmethod
    def link(outputs: np.ndarray) -> np.ndarray:
        """From the linear models' [..., output, trace] to scores."""
        return outputs

    @staticmethod
    def meaning(label: Mapping[str, Any]) -> str:
        """What a score is, as a phrase."""
        return f"the predicted {label['column']}"

    @classmethod
    def why_untrainable(cls, train: TraceSet) -> str | None:
        problems, values = train.table["problem"].nunique(), train.table["label"].nunique()
        if problems >= FOLDS and values >= 2:
            return None
        return f"there are {values} different label(s) on {problems} problem(s), where 2 on {FOLDS} are needed"

    @classmethod
    def require_trainable(cls, train: TraceSet, select: str) -> None:
        if reason := cls.why_untrainable(train):
            raise ProbekitError(f"Cannot train a probe on {', '.join(train.stores)}: {reason}. Label more traces.")

    def why_not_fitted(self, defined: np.ndarray) -> str | None:
        """Of a feature that only these training traces have."""
        return None if defined.all() else "the span is empty in some training traces"

    # The loss

    def fit_output(self, values: np.ndarray, labels: np.ndarray) -> LinearFits:
        """One output's models of [trace, column] values, for every split and penalty. By default, ridge regression."""
        shift, scale = labels.mean(), labels.std() or 1.0  # since the solver works in float32
        fits = self.learner.fit_linear(values, (labels - shift) / scale, self.cv.training, self.penalties, squared=True)
        intercepts = fits.intercepts.astype(float) * scale + shift
        return LinearFits(fits.centres, fits.weights * scale, intercepts, fits.margins * scale)

    def losses(self, scores: np.ndarray) -> np.ndarray:
        """[candidate, trace], from [candidate, output, trace]. These choose among models."""
        return ((scores - self.labels) ** 2).sum(1)

    def fit(self, values: np.ndarray, constant_within_problems: bool = False) -> CrossFit:
        """[trace, column] values under nested cross-validation."""
        fits = [self.fit_output(values, each) for each in self.labels]
        outputs = np.stack([each.margins + each.intercepts[..., None] for each in fits], axis=2)
        penalties, validation = self.choose(self.link(outputs))
        models, held_out = {}, np.empty(self.labels.shape)
        for outer, penalty in enumerate(penalties):
            weight = np.stack([each.weights[outer, penalty] for each in fits])
            bias = np.stack([each.intercepts[outer, penalty] for each in fits])
            models[outer] = LinearModel(fits[0].centres[outer], weight, bias)
            rows = self.cv.folds == outer
            held_out[:, rows] = models[outer](values[rows])
        return CrossFit(penalties, validation, held_out, models=models)

    def choose(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each outer fold's best candidate and minus its mean inner loss, from [split, candidate, output, trace]."""
        losses = np.array(
            [
                self.losses(self.cv.inner(scores, outer)) @ rows / max(rows.sum(), 1)
                for outer, rows in zip(OUTER_FOLDS, self.cv.training, strict=False)
            ]
        )
        return losses.argmin(1), -losses.min(1)

    def predictions(self, outputs: Predictions, fits: Sequence[CrossFit], outer_folds: np.ndarray) -> Predictions:
        """From the models' outputs for a set. `outer_folds` says which of the `fits` scored each trace."""
        scores = self.link(np.broadcast_to(outputs.values, (len(self.labels), len(outer_folds))))
        validation = np.array([fit.validation[outer] for outer, fit in enumerate(fits)])
        return replace(self.ranked(scores, validation, outer_folds), reason=outputs.reason)

    def by_set(self, outputs: Sequence[Predictions], fits: Sequence[CrossFit]) -> list[Predictions]:
        """The same for the training set, held out, and then each test set."""
        outer_folds = self.cv.outer_folds([each.values for each in outputs])
        return [self.predictions(each, fits, own) for each, own in zip(outputs, outer_folds, strict=True)]

    def ranked(self, scores: np.ndarray, validation: np.ndarray, outer_folds: np.ndarray) -> Predictions:
        """A weak model's scores follow its fold's mean label, by which they must not be ranked."""
        unexplained = min(1.0, -validation.mean() / max(self.labels.var(1).sum(), 1e-300))
        return Predictions(scores - unexplained * self.means[outer_folds].T, calibrated=scores)

    @property
    def means(self) -> np.ndarray:
        """[split, output] of the training labels."""
        rows = self.cv.training
        return rows @ self.labels.T / rows.sum(1, keepdims=True).clip(min=1)

    def calibrated(self, by_set: list[Predictions], fits: Sequence[CrossFit]) -> list[Predictions]:
        """With the `scores` that a user sees, if `predictions` left them out."""
        return by_set

    def final_model(self, fit: CrossFit) -> LinearModel:
        """The one to save, whose outputs the link takes to those scores."""
        model = fit.models[FINAL]
        assert isinstance(model, LinearModel)
        return model

    # Metrics and results

    @classmethod
    def deciding_metrics(cls) -> list[Metric]:
        return [metric for metric in cls.metrics if metric.chance is not None]

    def can_judge(self, labels: np.ndarray) -> np.ndarray:
        """[trace], from encoded labels."""
        return np.ones(labels.shape[-1], bool)

    @abstractmethod
    def measure(self, sample: Resampled, predictions: Predictions) -> Sequence[Interval]:
        """Each of `metrics`, not yet widened."""

    def details(self, sample: Resampled, predictions: Predictions) -> dict[str, Any]:
        """What else results say of a probe on a set, from the traces that it can score."""
        return {}

    def training_spread(self, sample: Resampled, predictions: Predictions) -> dict[str, Any]:
        """What results say of the luck of training, on a test set."""
        return {}

    def counts(self, traces: TraceSet) -> dict[str, int]:
        """What results say of a set's labels."""
        return {}

    @abstractmethod
    def columns(self, predictions: Predictions) -> dict[str, Any]:
        """Those of `predictions.jsonl`."""
