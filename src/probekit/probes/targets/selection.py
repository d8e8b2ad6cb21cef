"""Choosing among the features for a number, or for several classes."""

import numpy as np

from probekit.core.errors import ProbekitError
from probekit.probes.crossfit import CONTEXTS, FOLDS
from probekit.probes.dataset import TraceSet
from probekit.probes.targets.fitting import FittedProbe, Predictions, TargetFitter
from probekit.store.layout import Feature

_Chosen = list[tuple[Feature, FittedProbe]]  # by context


def why_untrainable(train: TraceSet) -> str | None:
    problems, values = train.table["problem"].nunique(), train.table["target"].nunique()
    if problems >= FOLDS and values >= 2:
        return None
    return f"it has {values} different label(s) on {problems} problem(s), and needs 2 on {FOLDS}"


class TargetSelection:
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
            if model.final and values[feature].shape[1] != len(model.final.centre):
                return self.fitter.undefined(traces, f"{feature} has another width there")
        by_context = [values.get(feature) for feature, _ in chosen]
        return self.fitter.predictions([model for _, model in chosen], by_context, contexts)


def require_trainable(train: TraceSet) -> None:
    if reason := why_untrainable(train):
        raise ProbekitError(f"Cannot train a probe on {', '.join(train.stores)}: {reason}. Label more traces.")
