"""What the sweep fits: our logistic regression, or any scikit-learn classifier in its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import logit
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probekit.probing.solver import LinearFits, fit_logistic


@dataclass(frozen=True)
class ClassifierFits:
    """As `LinearFits`, with one setting in place of the penalties."""

    models: list[Callable[[np.ndarray], np.ndarray]]  # by split
    margins: np.ndarray  # [split, 1, trace]

    def apply(self, split: int, setting: int, values: np.ndarray) -> np.ndarray:
        return self.models[split](values) if len(values) else np.empty(0)


@dataclass(frozen=True)
class Learner:
    device: torch.device
    classifier: Any = None
    seed: int = 0

    def fit(
        self, values: np.ndarray, labels: np.ndarray, training: np.ndarray, penalties: Sequence[float]
    ) -> LinearFits | ClassifierFits:
        """`labels` is [trace] or [split, trace], and `training` [split, trace]."""
        if self.classifier is None:
            return fit_logistic(values, labels, training, penalties, self.device)
        labels = np.broadcast_to(labels, training.shape)
        models = [self._fitted(values[rows], own[rows]) for own, rows in zip(labels, training, strict=True)]
        return ClassifierFits(models, np.stack([model(values) for model in models])[:, None])

    def _fitted(self, values: np.ndarray, labels: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Margins are centred on the training rows, as ours are, so that the folds' can be pooled."""
        if labels.all() or not labels.any():
            return lambda rows: np.zeros(len(rows))
        model = make_pipeline(StandardScaler(), clone(self.classifier))
        unseeded = [
            name for name, value in model.get_params().items() if name.endswith("random_state") and value is None
        ]
        model.set_params(**dict.fromkeys(unseeded, self.seed)).fit(values, labels.astype(int))

        def raw(rows: np.ndarray) -> np.ndarray:
            if hasattr(model, "decision_function"):
                return model.decision_function(rows)
            return (
                logit(model.predict_proba(rows)[:, 1].clip(1e-6, 1 - 1e-6))
                if hasattr(model, "predict_proba")
                else model.predict(rows)
            )

        centre = raw(values).mean()

        def margins(rows: np.ndarray) -> np.ndarray:
            found, defined = np.full(len(rows), np.nan), ~np.isnan(rows[:, 0])
            if defined.any():
                found[defined] = raw(rows[defined]) - centre
            return found

        return margins
