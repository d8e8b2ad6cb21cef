"""What the sweep fits: our logistic regression, a difference of means, attention, or any scikit-learn classifier."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probekit.probes.attending import AttentionFits, fit_attention
from probekit.probes.linear import LinearFits, Model
from probekit.probes.options import LOGISTIC, MASS_MEAN, WINDOW
from probekit.probes.outliers import without_outliers
from probekit.probes.solver import fit_logistic
from probekit.probes.tokens import Tokens


@dataclass(frozen=True)
class ClassifierFits:
    """As `LinearFits`, with one setting in place of the penalties."""

    models: list[Model]  # by split
    margins: np.ndarray  # [split, 1, trace]

    def model(self, split: int, penalty: int = 0, spread: float = 1.0) -> Model:
        return self.models[split]


@dataclass(frozen=True)
class Learner:
    device: torch.device
    classifier: Any = None
    seed: int = 0
    method: str = LOGISTIC
    window: int = WINDOW  # of attention

    @property
    def is_logistic(self) -> bool:
        return self.classifier is None and self.method == LOGISTIC

    def fit(
        self,
        values: np.ndarray | Tokens,
        labels: np.ndarray,
        training: np.ndarray,
        penalties: Sequence[float],
        enough: Callable[[np.ndarray], bool] | None = None,
        squared: bool = False,
    ) -> LinearFits | ClassifierFits | AttentionFits:
        """`labels` is [trace] or [split, trace], and `training` [split, trace]. With `squared`, they are numbers."""
        if isinstance(values, Tokens):
            return fit_attention(values, labels, training, penalties, self.window, self.device, self.seed)
        tamed = without_outliers(values)
        fits: LinearFits | ClassifierFits
        if self.method == MASS_MEAN:
            fits = fit_mass_mean(tamed, labels, training)
        elif self.classifier is None:
            fits = fit_logistic(tamed, labels, training, penalties, self.device, enough, squared)
        else:
            labels = np.broadcast_to(labels, training.shape)
            models = [self._fitted(tamed[rows], own[rows]) for own, rows in zip(labels, training, strict=True)]
            fits = ClassifierFits(models, np.stack([model(tamed) for model in models])[:, None])
        if tamed is not values:  # they do not train the model, but it is judged on them as it will meet them
            wild = (tamed != values).any(1)
            for split, penalty in np.ndindex(fits.margins.shape[:2]):
                fits.margins[split, penalty, wild] = fits.model(split, penalty)(values[wild])
        return fits

    def fit_linear(
        self,
        values: np.ndarray,
        labels: np.ndarray,
        training: np.ndarray,
        penalties: Sequence[float],
        squared: bool = False,
    ) -> LinearFits:
        """For a target that takes no classifier."""
        fits = self.fit(values, labels, training, penalties, squared=squared)
        assert isinstance(fits, LinearFits)
        return fits

    def _fitted(self, values: np.ndarray, labels: np.ndarray) -> Model:
        if labels.all() or not labels.any():
            return lambda rows: np.zeros(len(rows))
        model = make_pipeline(StandardScaler(), clone(self.classifier))
        unseeded = [
            name for name, value in model.get_params().items() if name.endswith("random_state") and value is None
        ]
        model.set_params(**dict.fromkeys(unseeded, self.seed)).fit(values, labels.astype(int))

        if hasattr(model, "decision_function"):  # centred as ours are, or folds would be ranked by their intercepts
            raw, centre = model.decision_function, model.decision_function(values).mean()
        else:  # these often tie, and a shift would break the ties by each fold's share of the classes
            raw, centre = getattr(model, "predict_proba", model.predict), 0.0

        def margins(rows: np.ndarray) -> np.ndarray:
            found, defined = np.full(len(rows), np.nan), ~np.isnan(rows[:, 0])
            if defined.any():
                found[defined] = raw(rows[defined]).reshape(defined.sum(), -1)[:, -1] - centre
            return found

        return margins


def fit_mass_mean(values: np.ndarray, labels: np.ndarray, training: np.ndarray) -> LinearFits:
    """The direction from the negatives' mean to the positives' (Marks and Tegmark). There is no penalty to choose."""
    overall = values.mean(0)
    centred = values - overall

    def means(weights: np.ndarray) -> np.ndarray:
        return (weights / weights.sum(1, keepdims=True).clip(min=1e-12)).astype(np.float32) @ centred

    positive, negative = training * labels, training * np.logical_not(labels)
    directions = (means(positive) - means(negative)) * (positive.any(1) & negative.any(1))[:, None]
    centres = means(training)
    margins = directions @ centred.T - (directions * centres).sum(1, keepdims=True)
    return LinearFits(overall + centres, directions[:, None], np.zeros((len(training), 1)), margins[:, None])
