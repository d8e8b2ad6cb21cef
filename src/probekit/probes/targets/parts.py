"""Labels on steps and on tokens: two classes, with a threshold at which the probe flags one.

Each outer fold chooses its threshold on inner held-out scores, so no trace has a say in the one that judges it.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from probekit.core.errors import ProbekitError
from probekit.core.stats.calibration import calibration
from probekit.core.stats.intervals import Interval, bootstrap_mean, stored
from probekit.probes.crossfit import FINAL, CrossFit, assign_folds
from probekit.probes.dataset import TraceSet
from probekit.probes.predictions import Predictions
from probekit.probes.targets.base import Metric, Resampled
from probekit.probes.targets.binary import Binary

if TYPE_CHECKING:
    from probekit.probes.learners import Learner


class Flagging(Binary):
    """Its first metric is the harmonic mean of two `shares`."""

    shares: ClassVar[tuple[str, str]]
    compares_samples = False

    def __init__(self, train: TraceSet, learner: "Learner") -> None:
        sample = train.sample
        super().__init__(sample.labels, sample.problems, learner, "pooled")
        self._traces, self.cv.scored = sample.table["trace"].to_numpy(), assign_folds(train.problems, learner.seed)

    def why_not_fitted(self, defined: np.ndarray) -> None:
        """To leave out some parts of a trace would change what the metrics mean."""
        if not defined.all():
            raise ProbekitError("Some stored values are NaN or infinite. Extract again with --dtype float32.")

    def fit(self, values: np.ndarray, constant_within_problems: bool = False) -> CrossFit:
        return replace(super().fit(values, constant_within_problems), alternatives=())

    @staticmethod
    @abstractmethod
    def curves(margins: np.ndarray, labels: np.ndarray, traces: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """[share, threshold]."""

    @abstractmethod
    def measured_shares(self, sample: Resampled, flagged: np.ndarray) -> tuple[Interval, Interval]: ...

    def threshold(self, fit: CrossFit, outer: int) -> float:
        """The margin, between two of the training ones, that does best by the first metric."""
        rows = self.cv.training[outer]
        margins = fit.inner[outer][rows].astype(float)
        values = np.unique(margins)
        thresholds = np.append(values[0] - 1, (values[:-1] + values[1:]) / 2)
        shares = self.curves(margins, self.labels[rows], self._traces[rows], thresholds)
        return float(thresholds[_harmonic(*shares).argmax()])

    def final_threshold(self, fit: CrossFit) -> float:
        """As a score of the saved probe."""
        return float(self.cv.calibrate(fit.inner[FINAL], FINAL)(np.array(self.threshold(fit, FINAL))))

    def predictions(self, outputs: Predictions, fits: Sequence[CrossFit], outer_folds: np.ndarray) -> Predictions:
        thresholds = np.array([self.threshold(fit, outer) for outer, fit in enumerate(fits)])
        return replace(outputs, flagged=outputs.values >= thresholds[outer_folds])

    def measure(self, sample: Resampled, predictions: Predictions) -> Sequence[Interval]:
        auc = sample.bootstrap.aucs(predictions.values)[0]
        first, second = self.measured_shares(sample, np.asarray(predictions.flagged))
        reason = first.reason or second.reason
        if first.value is None or second.value is None:
            return Interval(reason=reason), auc
        draws = None if first.draws is None or second.draws is None else _harmonic(first.draws, second.draws)
        return Interval.from_draws(float(_harmonic(first.value, second.value)), draws, reason), auc

    def details(self, sample: Resampled, predictions: Predictions) -> dict[str, Any]:
        shares = zip(self.shares, self.measured_shares(sample, np.asarray(predictions.flagged)), strict=True)
        found = stored(**{name: share.widened(sample.widening) for name, share in shares})
        del found["reason"]  # the first metric has it
        return found | calibration(sample.labels, predictions.scores)

    def counts(self, traces: TraceSet) -> dict[str, int]:
        by_trace = traces.table.groupby("trace")["label"].any()
        return {"traces": len(by_trace), "positive_traces": int(by_trace.sum()), "positive": int(traces.labels.sum())}

    def columns(self, predictions: Predictions) -> dict[str, Any]:
        return super().columns(predictions) | {"flagged": predictions.flagged}


class FirstError(Flagging):
    """ProcessBench's F1. Its rows are a trace's steps up to the first wrong one, so all must be flagged as labelled."""

    name, label_column, shares = "first_error", "wrong", ("error_accuracy", "clean_accuracy")
    metrics = (Metric("f1", 0.0, chance=0.0, prefix="f1_", label="F1"), Metric("auc", 0.0, 0.5, label="step AUC"))

    @staticmethod
    def curves(margins: np.ndarray, labels: np.ndarray, traces: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        highest_right = pd.Series(np.where(labels, -np.inf, margins)).groupby(traces).max()
        before, wrong, clean = (
            highest_right[traces[labels]].to_numpy(),
            margins[labels],
            highest_right.drop(traces[labels]),
        )
        found = _below(np.minimum(before, wrong), thresholds) - _below(wrong, thresholds)
        return np.array([found / max(len(wrong), 1), _below(clean.to_numpy(), thresholds) / max(len(clean), 1)])

    def measured_shares(self, sample: Resampled, flagged: np.ndarray) -> tuple[Interval, Interval]:
        steps = pd.DataFrame({"missed": flagged != sample.labels, "wrong": sample.labels, "problem": sample.problems})
        traces = steps.groupby(sample.traces).max()

        def accuracy(own: pd.DataFrame, kind: str) -> Interval:
            if not len(own):
                return Interval(reason=f"no trace is {kind} a wrong step")
            return _share(~own["missed"].to_numpy(), sample.counts, own["problem"].to_numpy())

        return accuracy(traces[traces["wrong"]], "with"), accuracy(traces[~traces["wrong"]], "without")


class SpanOverlap(Flagging):
    """The F1 of the flagged tokens against those in the labelled spans, which is their Dice overlap."""

    name, label_column, shares = "span_overlap", "in_span", ("recall", "precision")
    metrics = (
        Metric("overlap", 0.0, chance=0.0, prefix="overlap_", label="overlap of spans"),
        Metric("auc", 0.0, 0.5, label="token AUC"),
    )

    @staticmethod
    def curves(margins: np.ndarray, labels: np.ndarray, traces: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        found = labels.sum() - _below(margins[labels], thresholds)
        return np.array([found / max(labels.sum(), 1), found / (len(margins) - _below(margins, thresholds))])

    def measured_shares(self, sample: Resampled, flagged: np.ndarray) -> tuple[Interval, Interval]:
        if not sample.labels.any():
            return Interval(reason="no trace has a span"), Interval()
        recall = _share(flagged[sample.labels], sample.counts, sample.problems[sample.labels])
        # A rule that flags in few problems, or in none, still has an interval.
        right, all_flagged = (
            np.bincount(sample.problems, own, len(sample.counts)) for own in (flagged & sample.labels, flagged)
        )
        draws = right @ sample.counts / (all_flagged @ sample.counts).clip(min=1) if recall.ci else None
        return recall, Interval.from_draws(float(right.sum() / max(all_flagged.sum(), 1)), draws)


def _share(hits: np.ndarray, counts: np.ndarray, problems: np.ndarray) -> Interval:
    """Every resample of all hits, or of none, is the same. Such a share gets the rule of three's 95% bound instead."""
    share = bootstrap_mean(hits.astype(float), counts, problems)
    if share.ci is None or (hits.any() and not hits.all()):
        return share
    tails = 2 * np.random.default_rng(int(hits[0])).permutation(np.linspace(0, 1, counts.shape[1]))
    gaps = (1 - tails ** (1 / len(set(problems)))).clip(min=0)
    return Interval.from_draws(share.value, np.abs(hits[0] - gaps))


def _below(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(values), thresholds)


def _harmonic(first: Any, second: Any) -> np.ndarray:
    return 2 * first * second / np.maximum(first + second, 1e-300)


FLAGGING: dict[str, type[Flagging]] = {"step": FirstError, "token": SpanOverlap}  # by unit
