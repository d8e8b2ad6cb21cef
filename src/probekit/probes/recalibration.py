"""Mending a probe's probabilities on a few new labels, and whether that helps on labels that it has not seen."""

from typing import NotRequired

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from probekit.core.stats.auc import CROSS_VALIDATED, Bootstrap, Outcomes
from probekit.core.stats.calibration import calibration
from probekit.core.stats.intervals import Interval, bootstrap_mean, resample, stored
from probekit.probes.crossfit import base_rate
from probekit.probes.results import Metrics
from probekit.store.results import Provenance

BEFORE, AFTER, BASE_RATE = "before", "after", "base_rate"
_SPREADS = np.array([0.5, 2.0])  # of the priors on the log of the slope, and on the shift in log-odds
_MOST_FOLDS = 50


class RecalibrationResults(Provenance):
    notes: list[str]
    probe: str  # the folder of the new one
    problems: int
    rows: list[Metrics]  # by `name`: before, after, and for a probe of two classes the base rate
    # A probe of two classes has the next five, and an exit probe the last two.
    traces: NotRequired[int]
    positives: NotRequired[int]
    ranking: NotRequired[Metrics]  # its AUC, which a recalibration leaves as it is
    slope: NotRequired[float]
    intercept: NotRequired[float]
    guarantee: NotRequired[dict[str, object]]
    recalibrations: NotRequired[list[Metrics]]  # as a study of early exits has them


def fit_rescaling(log_odds: np.ndarray, labels: np.ndarray, problems: np.ndarray) -> tuple[float, float]:
    """The slope and intercept of Platt scaling. With few labels they stay near 1 and 0, and the order never changes.

    The samples of one problem are alike, so they count as the root of their number.
    """
    _, inverse, counts = np.unique(problems, return_inverse=True, return_counts=True)
    weights, centre = counts[inverse] ** -0.5, log_odds.mean()

    def loss(vector: np.ndarray) -> float:
        new = np.exp(vector[0]) * (log_odds - centre) + centre + vector[1]
        return weights @ _log_losses(new, labels) + np.square(vector / _SPREADS).sum() / 2

    log_slope, shift = minimize(loss, np.zeros(2), bounds=[(-8, 8), (None, None)], options={"ftol": 1e-12}).x
    return float(np.exp(log_slope)), float(shift + centre - np.exp(log_slope) * centre)


def assess(log_odds: np.ndarray, labels: np.ndarray, problems: np.ndarray, seed: int) -> tuple[list[Metrics], Metrics]:
    """The `rows` and the `ranking`. Each problem is scored by a recalibration, and a base rate, from the others."""
    names, inverse = np.unique(problems, return_inverse=True)
    folds, counts = (
        np.random.default_rng(seed).permutation(len(names))[inverse] % _MOST_FOLDS,
        resample(len(names), seed),
    )
    found = {BEFORE: log_odds, AFTER: np.empty(len(labels)), BASE_RATE: np.empty(len(labels))}
    for held in (folds == fold for fold in np.unique(folds)):
        slope, intercept = fit_rescaling(log_odds[~held], labels[~held], problems[~held])
        found[AFTER][held], found[BASE_RATE][held] = slope * log_odds[held] + intercept, logit(base_rate(labels[~held]))

    def mean(values: np.ndarray) -> Interval:
        return bootstrap_mean(values, counts, inverse)

    def row(name: str, own: np.ndarray) -> Metrics:
        losses, widening = _log_losses(own, labels), 1 if name == BEFORE else CROSS_VALIDATED
        metrics = stored(
            log_loss=mean(losses).widened(widening, 0, np.inf),
            brier=mean((expit(own) - labels) ** 2).widened(widening),
            more_loss=mean(losses - _log_losses(found[AFTER], labels)).widened(CROSS_VALIDATED, -np.inf, np.inf),
        )
        facts = {"over_half": int((own > 0).sum()), "positive_over_half": int(labels[own > 0].sum())}
        return {"name": name, "ece": calibration(labels, expit(own))["ece"]} | metrics | facts

    auc = Bootstrap(Outcomes(labels, inverse), counts).aucs(log_odds)[0]
    return [row(*each) for each in found.items()], stored(auc=auc)


def _log_losses(log_odds: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, log_odds) - labels * log_odds
