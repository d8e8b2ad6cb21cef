"""Training the probe for unfinished responses, and how well it does by the number of tokens seen.

A user who is waiting gets nothing from a response that is cut off, so here those are failures.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from probekit.core.stats.calibration import calibration
from probekit.data.problems import sample_ids
from probekit.models.signals.spans import first_in_each_doubling
from probekit.probes.crossfit import C_GRID, FINAL, OUTER_FOLDS, BinaryCV, assign_folds, base_rate
from probekit.probes.dataset import TraceSet
from probekit.probes.distance import fit_random_projection
from probekit.probes.evaluation import Evaluator
from probekit.probes.heads.statistics import TOPK_TOKENS
from probekit.probes.learners import Learner
from probekit.probes.predictions import Predictions
from probekit.probes.results import Metrics, PartialResults, PartialSet, as_feature
from probekit.probes.running import RunningProbe, calibration_terms
from probekit.probes.targets.binary import Binary
from probekit.store.layout import Feature

_MOST_TRACES = 5000
_DOUBLINGS = 16  # of a response's length, at most


@dataclass(frozen=True)
class _Points:
    """Moments before the ends of a set's responses, ordered by trace and then by time."""

    rows: np.ndarray  # in the set's table
    seen: np.ndarray  # tokens
    values: np.ndarray  # [point, column]


def study_partial(
    live: Feature, train: TraceSet, tests: Sequence[TraceSet], target: Binary
) -> tuple[RunningProbe | None, PartialResults]:
    """It reads the live probe's signal and layer at step ends if those are stored, and otherwise top-k."""
    learner, seed = target.learner, target.learner.seed
    train, steps = _sampled(train, seed), live._replace(pool="steps")
    for source in (steps, TOPK_TOKENS) if live.layer is not None else (TOPK_TOKENS,):
        if not train.why_missing(source):
            points = _points(train, source)
            reached = np.unique(points.rows)
            if 2 * len(reached) >= len(train) and len(set(train.labels[reached])) == 2:
                break
    else:
        reason = "the training stores hold no topk signal, nor step ends of right and wrong traces at the probe's layer"
        return None, {"reason": reason, "sets": []}

    folds = assign_folds(train.problems, seed)
    probe, held_out = _fit(
        source, points, train, folds, Learner(learner.device, seed=seed) if source == TOPK_TOKENS else learner
    )
    sets = [_by_tokens(train, points, held_out, target)]
    sets += [_on_test(probe, source, _sampled(traces, seed), target) for traces in tests]
    return probe, {**as_feature(probe.signal, probe.layer, probe.pool), "reason": None, "sets": sets}


def _on_test(probe: RunningProbe, source: Feature, traces: TraceSet, target: Binary) -> PartialSet:
    if reason := traces.why_missing(source):
        return {"name": traces.name, "reason": reason, "by_tokens": []}
    points = _points(traces, source)
    if points.values.shape[1] != len(probe.centre):
        reason = "its columns differ, or no step ends before its response does"
        return {"name": traces.name, "reason": reason, "by_tokens": []}
    scores = expit(probe.log_odds((points.values - probe.centre) @ probe.weight, points.seen))
    return _by_tokens(traces, points, scores, target)


def partial_bytes(traces: int, width: int) -> int:
    """The memory of the fit: a point for each doubling of a trace, in three copies."""
    return 3 * 4 * _DOUBLINGS * min(traces, _MOST_TRACES) * width


def _sampled(traces: TraceSet, seed: int) -> TraceSet:
    if len(traces) <= _MOST_TRACES:
        return traces
    count = max(1, len(set(traces.problems)) * _MOST_TRACES // len(traces))
    kept = traces.table["problem"].isin(sample_ids(traces.problems, count, seed))
    return replace(traces, table=traces.table[kept].reset_index(drop=True))


def _points(traces: TraceSet, source: Feature) -> _Points:
    lengths, found = traces.table["response_tokens"].to_numpy(), {}
    if source == TOPK_TOKENS:
        for row, tokens in traces.each("topk.tokens"):
            seen = 2 ** np.arange(int(lengths[row] - 1).bit_length())
            found[row] = seen, (tokens.cumsum(0, dtype=np.float64)[seen - 1] / seen[:, None]).astype(np.float32)
    else:
        ends = dict(traces.each("steps"))
        for row, values in traces.each(f"{source.signal}.steps", source.layer):
            early = first_in_each_doubling(ends[row] + 1) & (ends[row] + 1 < lengths[row])
            found[row] = ends[row][early] + 1, values[early]
    rows = sorted(row for row in found if len(found[row][0]))
    if not rows:
        return _Points(np.empty(0, int), np.empty(0, int), np.empty((0, 0)))
    seen, values = zip(*map(found.__getitem__, rows), strict=True)
    owners, every = np.repeat(rows, list(map(len, seen))), np.concatenate(values)
    sound = np.isfinite(every).all(1)  # the monitor gives no score at the others either
    return _Points(owners[sound], np.concatenate(seen)[sound], every[sound])


def _fit(
    source: Feature, points: _Points, train: TraceSet, folds: np.ndarray, learner: Learner
) -> tuple[RunningProbe, np.ndarray]:
    """The probe, and each point's score from models that never saw its problem."""
    rows = points.rows
    cv = BinaryCV(train.labels[rows], train.problems[rows], folds[rows], within=False)
    weights = points.seen / points.seen.mean()  # for the tokens in its doubling, or the noisy first few would dominate
    fits = learner.fit_linear(points.values, cv.labels, cv.training * weights, C_GRID)
    fit, doublings = cv.cross_fit(fits.margins), int(points.seen.max() - 1).bit_length()

    def calibrate(outer: int) -> np.ndarray:
        own = cv.training[outer]
        labels, terms = cv.labels[own], calibration_terms(fit.inner[outer, own], points.seen[own], doublings)
        if labels.all() or not labels.any():
            return np.eye(terms.shape[1])[doublings + 1] * logit(base_rate(labels))
        platt = LogisticRegression(C=10, fit_intercept=False, max_iter=1000)  # the penalty keeps the changes small
        return platt.fit(terms, labels).coef_[0]

    calibrations = np.array([calibrate(outer) for outer in OUTER_FOLDS])
    held_out = expit((calibration_terms(fit.held_out, points.seen, doublings) * calibrations[cv.folds]).sum(1))
    final = fits.model(FINAL, fit.penalties[FINAL], fit.spreads[FINAL])
    probe = RunningProbe(
        source.signal,
        source.layer,
        "mean" if source == TOPK_TOKENS else "steps",
        base_rate(train.labels),
        final.centre,
        final.weight,
        fit_random_projection(points.values, final.centre, learner.seed),
        calibrations[FINAL],
    )
    return probe, held_out


def _by_tokens(traces: TraceSet, points: _Points, scores: np.ndarray, target: Binary) -> PartialSet:
    """From 4, 8, 16... tokens on: each unfinished response's first new score in that doubling, if it has one."""
    evaluator, table = Evaluator(traces, target), list[Metrics]()
    for tokens in (2**power for power in range(2, int(points.seen.max()).bit_length())):
        within = (points.seen >= tokens) & (points.seen < 2 * tokens)
        if within.any():
            shown, labels = np.full(len(traces), np.nan), traces.labels[points.rows[within]]
            shown[points.rows[within]] = scores[within]
            aucs, calibrated = evaluator.metrics(Predictions(shown)), calibration(labels, scores[within])
            table.append({"tokens": tokens, "right": int(labels.sum()), **aucs, **calibrated})
    return {"name": traces.name, "reason": None if table else "no response is over 4 tokens long", "by_tokens": table}
