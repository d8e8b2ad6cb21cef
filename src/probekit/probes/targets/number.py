"""A label that is a number."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from probekit.core.stats.intervals import Interval
from probekit.core.stats.regression import bootstrapped, r2, spearman
from probekit.probes.predictions import Predictions
from probekit.probes.targets.base import Metric, Resampled, Target


class Number(Target):
    name = "number"
    metrics = (Metric("spearman", lowest=-1.0, chance=0.0, label="Spearman"), Metric("r2", lowest=-np.inf, label="R²"))
    gives_probabilities = False

    def encode(self, labels: np.ndarray) -> np.ndarray:
        return labels.astype(float)[None]

    def measure(self, sample: Resampled, predictions: Predictions) -> Sequence[Interval]:
        return (
            bootstrapped(spearman, sample.labels[0], predictions.values[0], sample.problems, sample.counts),
            bootstrapped(r2, sample.labels[0], predictions.scores[0], sample.problems, sample.counts),
        )

    def columns(self, predictions: Predictions) -> dict[str, Any]:
        return {"prediction": predictions.scores[0], "margin": predictions.values[0]}
