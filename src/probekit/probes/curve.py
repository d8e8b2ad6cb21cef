"""The learning curve: the selected probe, trained on fewer problems."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from probekit.core.digests import digest
from probekit.probes.crossfit import CONTEXTS, FINAL, NestedCV
from probekit.probes.dataset import TraceSet
from probekit.probes.learners import Learner, apply_splits
from probekit.probes.outliers import without_outliers
from probekit.probes.sweep import C_GRID, Margins, Selection, applied, constant_within_problems, tie_within_problems

_SHARES = (1 / 8, 1 / 4, 1 / 2)


def learning_curve(
    sets: Sequence[TraceSet], cv: NestedCV, selection: Selection, learner: Learner
) -> Iterator[tuple[int, list[Margins]]]:
    """The number of training problems, and each set's margins. Each fold keeps its own feature and penalty."""
    names, problem = np.unique(cv.problems, return_inverse=True)
    rank = np.argsort(np.argsort([digest("curve", learner.seed, name) for name in names]))[problem]
    counts = [count for share in _SHARES if (count := int(share * len(names))) >= 2]
    counts = counts if learner.classifier is None else []  # the user's may not fit so few traces
    held_out, tests, chosen = np.zeros((len(counts), len(rank))), list[Margins](), selection.chosen()
    for feature, penalty in dict.fromkeys(chosen) if counts else ():
        contexts = [context for context in CONTEXTS if chosen[context] == (feature, penalty)]
        training = np.array([cv.training[context] & (rank < count) for context in contexts for count in counts])
        values = sets[0].features(feature)
        fits = learner.fit(values, cv.labels, training, [C_GRID[penalty]])
        margins = fits.margins[:, 0] / (without_outliers(fits.margins[:, 0].T).std(0)[:, None] + 1e-12)
        if constant_within_problems(feature, values, cv.problems):
            margins = tie_within_problems(margins, cv.problems)
        for context, own in zip(contexts, np.split(margins, len(contexts)), strict=True):
            held_out[:, cv.folds == context] = own[:, cv.folds == context]
        if FINAL in contexts:  # it is the last
            finals = partial(apply_splits, fits, range(len(training) - len(counts), len(training)))
            tests = [applied(feature, traces, values.shape[1], finals) for traces in sets[1:]]
    for index, count in enumerate(counts):
        yield (
            count,
            [Margins(held_out[index]), *(each if each.reason else Margins(each.values[index]) for each in tests)],
        )
    yield len(names), selection.margins()
