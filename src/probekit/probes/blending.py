"""The second level of a stack: a small logistic regression that also learns to rank the samples of each problem."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit

from probekit.core.stats.auc import CROSS_VALIDATED
from probekit.probes.crossfit import BinaryCV

_PENALTY = 10.0  # on coefficients of columns whose spread is about 1
_CURVATURE = 0.2  # of the loss for one trace, roughly
_MOST_PAIRS = 64  # of one problem


@dataclass(frozen=True)
class Blend:
    coefficients: np.ndarray
    intercept: float

    def __call__(self, columns: np.ndarray) -> np.ndarray:
        return columns @ self.coefficients + self.intercept


class Blender:
    """Fits [trace, column] values of the training set on one outer fold's rows.

    The loss is that of the labels, plus that of putting each right sample above each wrong one of its problem. Either
    gives a problem as much weight as it has samples. The second is left out when pooled AUC chooses the probe.
    """

    def __init__(self, cv: BinaryCV, outer: int) -> None:
        self._cv, self._outer, self._rows, outcomes = cv, outer, cv.training[outer], cv.outcomes[outer]
        self._labels, traces = outcomes.labels, len(outcomes.labels)
        self._problems = sparse.csr_array(
            (np.ones(traces), (outcomes.problems, np.arange(traces))), shape=(outcomes.count, traces)
        )
        pairs, weights, generator = [np.empty((2, 0), int)], [np.empty(0)], np.random.default_rng(0)
        for problem in np.flatnonzero(outcomes.mixed) if cv.within else ():
            own = self._problems.indices[slice(*self._problems.indptr[problem : problem + 2])]
            right, wrong = own[self._labels[own]], own[~self._labels[own]]
            count = len(right) * len(wrong)
            drawn = generator.choice(count, min(count, _MOST_PAIRS), replace=False)
            pairs.append(np.stack([right[drawn // len(wrong)], wrong[drawn % len(wrong)]]))
            weights.append(np.full(len(drawn), len(own) / len(drawn)))
        (self._right, self._wrong), self._weights = np.concatenate(pairs, axis=1), np.concatenate(weights)

    def fit(self, columns: np.ndarray, free: int) -> Blend:
        """Past the first `free` columns come margins, whose coefficients cannot be negative."""
        x = columns[self._rows]

        def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
            loss, slopes = self._loss(x @ vector[1:] + vector[0])
            penalty = _PENALTY * vector[1:]
            return loss + penalty @ vector[1:] / 2, np.append(slopes.sum(), slopes @ x + penalty)

        bounds = [(None, None)] * (1 + free) + [(0, None)] * (x.shape[1] - free)
        found = minimize(objective, np.zeros(len(bounds)), jac=True, bounds=bounds, options={"ftol": 1e-12}).x
        return Blend(found[1:], float(found[0]))

    def calibrated(self, blend: Blend, columns: np.ndarray) -> Blend:
        """The loss on pairs bends the scale, and Platt scaling sets it right."""
        platt = self._cv.calibrate(columns @ blend.coefficients, self._outer)
        return Blend(platt.slope * blend.coefficients, platt.intercept)

    def evidence(self, blend: Blend, columns: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """For each of [candidate, trace] margins, a t statistic over problems that adding it would lower the loss."""
        x = np.column_stack([np.ones(len(self._labels)), columns[self._rows]])
        _, slopes = self._loss(blend(x[:, 1:]))
        # What the columns already explain is taken out, as far as the penalty lets them.
        inverse, found = np.linalg.solve(x.T @ x + _PENALTY / _CURVATURE * np.eye(x.shape[1]), x.T), []
        for block in np.array_split(candidates, -(-len(candidates) // 32)):
            margins = block[:, self._rows].T.astype(np.float64)
            gains = self._problems @ (-slopes[:, None] * (margins - x @ (inverse @ margins)))
            found.append(gains.mean(0) * np.sqrt(len(gains)) / (gains.std(0) + 1e-9) / CROSS_VALIDATED)
        return np.concatenate(found)

    def _loss(self, log_odds: np.ndarray) -> tuple[float, np.ndarray]:
        """And its derivative by each trace's log-odds."""
        leads = log_odds[self._right] - log_odds[self._wrong]
        loss = (np.logaddexp(0, log_odds) - self._labels * log_odds).sum() + self._weights @ np.logaddexp(0, -leads)
        pulls, traces = self._weights * expit(-leads), len(log_odds)
        ranking = np.bincount(self._wrong, pulls, traces) - np.bincount(self._right, pulls, traces)
        return float(loss), expit(log_odds) - self._labels + ranking
