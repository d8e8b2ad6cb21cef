"""The learning curve: the selected probe, trained on fewer problems."""

from collections.abc import Sequence

import numpy as np

from probekit.core.digests import digest
from probekit.probes.crossfit import FINAL, OUTER_FOLDS
from probekit.probes.dataset import TraceSet
from probekit.probes.outliers import without_outliers
from probekit.probes.predictions import Predictions, tie_within_problems
from probekit.probes.sweep import Selection, applied
from probekit.probes.targets.binary import Binary
from probekit.probes.tokens import model_inputs

_SHARES = (1 / 8, 1 / 4, 1 / 2)


def learning_curve(sets: Sequence[TraceSet], target: Binary, selection: Selection) -> dict[int, list[Predictions]]:
    """Each set's predictions, by the number of training problems. Each fold keeps its own feature and penalty."""
    cv, learner = target.cv, target.learner
    names, problem = np.unique(cv.problems, return_inverse=True)
    counts = [count for count in (int(share * len(names)) for share in _SHARES) if count >= 2]
    whole = {len(names): selection.predictions()}
    if not counts or learner.classifier is not None:  # the user's may not fit so few traces
        return whole
    rank = np.argsort(np.argsort([digest("curve", learner.seed, name) for name in names]))[problem]
    chosen = [(selection.candidates[outer], selection.penalty(outer)) for outer in OUTER_FOLDS]
    held_out, tests = np.zeros((len(counts), len(rank))), list[Predictions]()
    for candidate, penalty in dict.fromkeys(chosen):
        outer_folds = [outer for outer in OUTER_FOLDS if chosen[outer] == (candidate, penalty)]
        training = np.array([cv.training[outer] & (rank < count) for outer in outer_folds for count in counts])
        fits = learner.fit(model_inputs(sets[0], candidate.feature), cv.labels, training, [penalty])
        margins = fits.margins[:, 0] / (without_outliers(fits.margins[:, 0].T).std(0)[:, None] + 1e-12)
        if candidate.constant_within_problems:
            margins = tie_within_problems(margins, cv.problems)
        for outer, by_count in zip(outer_folds, np.split(margins, len(outer_folds)), strict=True):
            held_out[:, cv.folds == outer] = by_count[:, cv.folds == outer]
        if FINAL in outer_folds:  # it is the last
            finals = [fits.model(split) for split in range(len(training) - len(counts), len(training))]
            tests = [applied(finals, candidate.feature, candidate.width, traces, target) for traces in sets[1:]]
    by_set = [Predictions(held_out), *tests]
    points = {
        count: [each if each.reason else Predictions(each.values[index]) for each in by_set]
        for index, count in enumerate(counts)
    }
    return points | whole
