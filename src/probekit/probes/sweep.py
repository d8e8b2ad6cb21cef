"""A probe for every feature, one feature in memory at a time, and the choice among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

from probekit.core.errors import ProbekitError
from probekit.probes.crossfit import CONTEXTS, FINAL, FOLDS, CrossFit, NestedCV
from probekit.probes.dataset import TraceSet
from probekit.probes.learners import Learner
from probekit.probes.solver import LinearFits
from probekit.store.layout import Feature

C_GRID = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)  # scikit-learn's C
LARGE = 2**25  # values of one feature, from which weaker penalties are fitted only for as long as they help


@dataclass(frozen=True)
class Margins:
    """A predictor's output for each trace of a set, NaN where it has none. `reason` explains none at all."""

    values: np.ndarray
    reason: str | None = None
    within: np.ndarray | None = None  # what ranks a problem's samples, if that is not `values`
    trained: bool = True  # false if the labels had next to no say in it
    alternatives: np.ndarray | None = None  # on a test set, [model, trace] from models that might as well have won

    @classmethod
    def undefined(cls, traces: TraceSet, reason: str) -> "Margins":
        return cls(np.full(len(traces), np.nan), reason)


@dataclass(frozen=True)
class Candidate:
    feature: Feature
    margins: list[Margins]  # for the training set, held out, and then for each test set
    undefined_traces: int  # in training; a candidate with any does not compete
    constant_within_problems: bool = False
    fit: CrossFit | None = None  # on the traces that it is defined for
    centre: np.ndarray = field(default_factory=lambda: np.empty(0))  # of the final model, whose margin is
    weight: np.ndarray = field(default_factory=lambda: np.empty(0))  # (x - centre) @ weight


def fit_candidate(
    feature: Feature, train: TraceSet, tests: Sequence[TraceSet], cv: NestedCV, learner: Learner
) -> Candidate:
    values = train.features(feature)
    defined = ~np.isnan(values[:, 0])
    undefined = int((~defined).sum())
    if undefined:
        values, cv = values[defined], cv.subset(defined)
    if cv.labels.all() or not cv.labels.any():
        reason = f"the span is empty in {undefined} of {len(train)} training traces, which leaves no two classes"
        return Candidate(feature, [Margins.undefined(traces, reason) for traces in (train, *tests)], undefined)

    constant, large = constant_within_problems(feature, values, cv.problems), values.size >= LARGE
    fits = learner.fit(values, cv.labels, cv.training, C_GRID, partial(cv.is_past_peak, constant) if large else None)
    fit = cv.cross_fit(fits.margins, constant, scale=isinstance(fits, LinearFits), first_peak=large)
    final, spread = int(fit.penalties[FINAL]), np.float32(fit.spreads[FINAL])
    held_out = np.full(len(train), np.nan)
    held_out[defined] = tie_within_problems(fit.held_out, cv.problems) if constant else fit.held_out
    models = [(FINAL, final), *np.argwhere(fit.plausible)]

    def on_test(traces: TraceSet) -> Margins:
        found = applied(feature, traces, values.shape[1], lambda x: np.stack([fits.apply(s, p, x) for s, p in models]))
        return found if found.reason else Margins(found.values[0] / spread, alternatives=found.values[1:])

    found = Candidate(feature, [Margins(held_out), *map(on_test, tests)], undefined, constant, fit)
    if isinstance(fits, LinearFits):
        return replace(found, centre=fits.centres[FINAL], weight=fits.weights[FINAL, final] / spread)
    return found


def applied(feature: Feature, traces: TraceSet, width: int, model: Callable[[np.ndarray], np.ndarray]) -> Margins:
    """A test set's [..., trace] margins, from a model of `width` columns."""
    if reason := traces.why_missing(feature):
        return Margins.undefined(traces, reason)
    values = traces.features(feature)
    if values.shape[1] != width:
        return Margins.undefined(traces, f"{feature} has {values.shape[1]} columns there, not {width}")
    margins = model(values)
    if constant_within_problems(feature, values, traces.problems):
        margins = tie_within_problems(margins, traces.problems)
    return Margins(margins)


def constant_within_problems(feature: Feature, values: np.ndarray, problems: np.ndarray) -> bool:
    if feature.pool == "prompt":  # known to be, however coarsely the model's dtype rounds
        return True
    _, first, problem = np.unique(problems, return_index=True, return_inverse=True)
    return len(first) < len(problems) and all(
        (np.abs(columns - columns[first][problem]).max(0) <= 1e-4 * np.abs(columns).max(0)).all()
        for columns in (values[:, :8], values)  # a few columns settle nearly every case
    )


def tie_within_problems(margins: np.ndarray, problems: np.ndarray) -> np.ndarray:
    """Give each of [..., trace] margins its problem's mean, so that rounding cannot pass for a ranking."""
    return pd.DataFrame(margins.T).groupby(problems).transform("mean").to_numpy().T.reshape(margins.shape)


def no_whole_feature() -> ProbekitError:
    return ProbekitError(
        "None of these pools is defined for every training trace, so no probe can be chosen. "
        "Add one that is, such as --pool mean."
    )


class Selection:
    """The best candidate so far in each context. So its held-out margins are free of selection bias."""

    def __init__(self, cv: NestedCV) -> None:
        self._cv = cv
        self._best: dict[int, tuple[Candidate, CrossFit]] = {}

    def offer(self, candidate: Candidate) -> None:
        if (fit := candidate.fit) and not candidate.undefined_traces:
            for context in CONTEXTS:
                best = self._best.get(context)
                if not best or fit.validation_auc[context] > best[1].validation_auc[context]:
                    self._best[context] = candidate, fit

    def __bool__(self) -> bool:
        return bool(self._best)

    @property
    def final(self) -> tuple[Candidate, CrossFit]:
        if not self:
            raise no_whole_feature()
        return self._best[FINAL]

    def spread(self, context: int) -> float:
        return float(self._best[context][1].spreads[context])

    def chosen(self) -> list[tuple[Feature, int]]:
        """Each context's feature, and the index of its penalty."""
        return [(self._best[c][0].feature, int(self._best[c][1].penalties[c])) for c in CONTEXTS]

    def margins(self) -> list[Margins]:
        held_out = np.choose(self._cv.folds, [self._best[fold][0].margins[0].values for fold in range(FOLDS)])
        tests = []
        for index, own in enumerate(self.final[0].margins[1:], 1):
            rivals = [
                found[np.nonzero(fit.plausible)[0] == context]
                for context, (candidate, fit) in self._best.items()
                if (found := candidate.margins[index].alternatives) is not None
            ]
            tests.append(own if own.reason else replace(own, alternatives=np.concatenate(rivals)))
        return [Margins(held_out), *tests]

    def probabilities(self) -> list[np.ndarray]:
        calibrations = [self._cv.calibrate(self._best[context][1].inner[context], context) for context in CONTEXTS]
        held_out, *tests = (margins.values for margins in self.margins())
        by_fold = np.choose(self._cv.folds, [calibrate(held_out) for calibrate in calibrations[:FOLDS]])
        return [by_fold, *map(calibrations[FINAL], tests)]
