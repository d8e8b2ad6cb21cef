"""Choosing and fitting the stacked probe, and `combined`, which is the same model without activations.

Each outer fold fits its second level to its inner margins, and applies that to the fold that it holds out.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit
from scipy.stats import t as student

from probekit.core.stats.intervals import FEWEST_PROBLEMS
from probekit.core.vocabulary import VECTOR_POOLS
from probekit.probes.baselines.consistency import agreement
from probekit.probes.blending import Blend, Blender
from probekit.probes.crossfit import FINAL, OUTER_FOLDS, base_rate
from probekit.probes.dataset import TraceSet
from probekit.probes.distance import fit_novelty, trust
from probekit.probes.heads.base import Projection
from probekit.probes.heads.linear import LinearHead
from probekit.probes.heads.stacked import Fallback, Member, StackedHead, bounded
from probekit.probes.heads.statistics import MAY_BE_EMPTY, length_knots, length_pieces
from probekit.probes.learners import Learner
from probekit.probes.linear import LinearModel, Model
from probekit.probes.outliers import without_outliers
from probekit.probes.predictions import Predictions
from probekit.probes.results import StackResults, as_feature, runs_live
from probekit.probes.sweep import Candidate, fit_candidate
from probekit.probes.targets.binary import Binary
from probekit.probes.tokens import AttentionModel
from probekit.store.layout import Feature

_ROUNDS, _EACH_ROUND = 2, 8  # members are added in rounds, so that the later ones complement the earlier
_FALSE_ALARMS = 0.05  # the chance that activations get in when they add nothing
_LENGTH_PIECES = 8


@dataclass(frozen=True, eq=False)
class _Entry:
    """The little that a stack needs of a candidate, since one is kept for every feature."""

    feature: Feature
    models: Mapping[int, Model]  # by outer fold
    margins: np.ndarray  # [outer, trace]: inner ones, but for the fold that the outer fold holds out
    empty: np.ndarray  # [trace]: whether its span is
    tests: list[Predictions]


class _Level(NamedTuple):
    """One outer fold's second level."""

    entries: list[_Entry]
    blend: Blend
    fallback: Fallback | None = None


def _marked(entries: Sequence[_Entry]) -> list[_Entry]:
    """Those that bring a column for their span being empty, which has a coefficient of its own. A span needs one."""
    first: dict[bytes, _Entry] = {}
    for entry in entries:
        if entry.empty.any():
            first.setdefault(entry.empty.tobytes(), entry)
    return list(first.values())


def _uses_activations(level: _Level) -> bool:
    return any(each.feature.signal != "topk" for each in level.entries)


class Stacker:
    """It is offered each candidate of the sweep, and then `fit` is called. Predictions are for each set."""

    def __init__(self, sets: Sequence[TraceSet], target: Binary) -> None:
        """`sets` is the training set, then the test sets."""
        self._sets, self.target, self._cv = sets, target, target.cv
        self._tokens, self._activations = list[_Entry](), list[_Entry]()
        self._reads_tokens = not sets[0].why_no_tokens
        self._knots = length_knots(sets[0].lengths, _LENGTH_PIECES)
        tamed = without_outliers(self._cheap(sets[0]))
        self._centre, self._spread = tamed.mean(0), tamed.std(0) + 1e-6
        self._standard = (self._cheap(sets[0]) - self._centre) / self._spread

    def offer(self, candidate: Candidate) -> None:
        """One that some traces lack is welcome too. One that cannot run live is not."""
        signal, _, pool = candidate.feature
        if runs_live(pool) and (signal != "topk" or self.target.learner.is_logistic):
            self._add(candidate)

    def _add(self, candidate: Candidate) -> None:
        if candidate.fit is None:
            return
        held_out, empty = candidate.outputs[0].values, np.isnan(candidate.outputs[0].values)
        inner = np.zeros((len(OUTER_FOLDS), len(held_out)))
        inner[:, ~empty] = candidate.fit.inner
        margins = bounded(np.where(self._cv.training[: len(OUTER_FOLDS)], inner, held_out)).astype(np.float16)
        tests = [Predictions(each.values, each.reason) for each in candidate.outputs[1:]]
        entry = _Entry(candidate.feature, candidate.fit.models, margins, empty, tests)
        (self._tokens if candidate.feature.signal == "topk" else self._activations).append(entry)

    def fit(self) -> None:
        logistic = copy(self.target)
        logistic.learner = Learner(self.target.learner.device)
        offered = {each.feature for each in self._tokens}
        for feature in (Feature("topk", None, pool) for pool in VECTOR_POOLS):  # `combined` is the same in every sweep
            if feature not in offered and not self._sets[0].why_missing(feature):
                self._add(fit_candidate(feature, self._sets, logistic))
        self._combined, self._levels = zip(*map(self._choose, OUTER_FOLDS), strict=True)
        self.combined = self._applied(self._combined)
        self.stacked = self._applied(self._levels)
        if reason := self._sets[0].why_no_tokens:
            self.combined = [Predictions.undefined(len(traces), reason) for traces in self._sets]

    def results(self) -> StackResults:
        entries, blend, _ = self._levels[FINAL]
        coefficients = blend.coefficients[self._free(entries) :].tolist()
        return {
            "uses_activations": _uses_activations(self._levels[FINAL]),
            "folds_with_activations": sum(map(_uses_activations, self._levels[:FINAL])),
            "untested": self._why_untested(FINAL),
            "trust": {
                traces.name: float(trust(self._novelty(self._levels[FINAL], traces)).mean())
                for traces, stacked in zip(self._sets[1:], self.stacked[1:], strict=True)
                if self._levels[FINAL].fallback and len(traces) and not stacked.reason
            },
            "members": [
                {**as_feature(*entry.feature), "coefficient": coefficient}
                for entry, coefficient in zip(entries, coefficients, strict=True)
            ],
        }

    def columns(self) -> list[dict[str, Any]]:
        """Those of `predictions.jsonl`."""
        return [
            {"stacked_margin": stacked.values, "stacked_score": stacked.scores, "combined_score": combined.scores}
            for stacked, combined in zip(self.stacked, self.combined, strict=True)
        ]

    def head(self, single: LinearHead, outer: int = FINAL) -> StackedHead:
        level = self._levels[outer]
        cheap = self._head(single, self._combined[outer], outer) if level.fallback else None
        return replace(self._head(single, level, outer), cheap=cheap, fallback=level.fallback)

    def _head(self, single: LinearHead, level: _Level, outer: int) -> StackedHead:
        entries, blend, _ = level
        cheap, absences, weights = np.split(blend.coefficients, [len(self._centre), self._free(entries)])
        absent = {each: 0.0 for each in entries if each.empty.any()}
        absent |= dict(zip(_marked(entries), absences.tolist(), strict=True))
        members = []
        for entry in entries:
            model = entry.models[outer]
            assert isinstance(model, LinearModel)
            window, bias = model.window if isinstance(model, AttentionModel) else None, float(model.bias[0])
            members.append(Member(entry.feature, model.centre, model.weight, absent.get(entry), window, bias))
        coefficients = np.append(cheap / self._spread, weights)
        intercept = blend.intercept - float(cheap / self._spread @ self._centre)
        return StackedHead(single, tuple(members), self._reads_tokens, self._knots, coefficients, intercept)

    def with_agreement(self) -> list[Predictions]:
        """One model over the stacked probe's log-odds and self-consistency."""
        train, *shares = map(agreement, self._sets)
        if train.reason:
            return [Predictions.undefined(len(traces), train.reason) for traces in self._sets]
        inner = [np.column_stack([logit(train.values), log_odds]) for log_odds in self._log_odds(self._levels)]
        blends = [Blender(self._cv, outer).fit(inner[outer], free=1) for outer in OUTER_FOLDS]
        tests = [
            Predictions(blends[FINAL](np.column_stack([logit(share.values), own.values])), share.reason or own.reason)
            for share, own in zip(shares, self.stacked[1:], strict=True)
        ]
        return [self._held_out([blend(each) for blend, each in zip(blends, inner, strict=True)]), *tests]

    def _choose(self, outer: int) -> tuple[_Level, _Level]:
        """The members and calibrated coefficients of `combined`, and of the stacked probe."""
        blender = Blender(self._cv, outer)

        def finished(entries: list[_Entry], blend: Blend) -> _Level:
            blend = blender.calibrated(blend, self._columns(entries, outer))
            free, marked = self._free(entries), _marked(entries)
            used = np.append(np.ones(free, bool), blend.coefficients[free:] > 0)
            used[free:] |= np.array([each in marked for each in entries], bool)
            return _Level(list(compress(entries, used[free:])), Blend(blend.coefficients[used], blend.intercept))

        entries, columns = self._tokens, self._columns(self._tokens, outer)
        blend = blender.fit(columns, self._free(entries))
        combined = finished(entries, blend)
        if self._why_untested(outer):
            return combined, combined
        margins = np.stack([each.margins[outer] for each in self._activations])
        if not self._adds(blender, blend, columns, margins, outer):
            return combined, combined
        for _ in range(_ROUNDS):
            evidence = blender.evidence(blend, columns, margins)
            ranked = (self._activations[index] for index in np.argsort(-evidence, kind="stable") if evidence[index] > 0)
            entries = entries + [each for each in ranked if each not in entries][:_EACH_ROUND]
            columns = self._columns(entries, outer)
            blend = blender.fit(columns, self._free(entries))
        level = finished(entries, blend)
        return combined, level._replace(fallback=self._fallback(level, outer))

    def _fallback(self, level: _Level, outer: int) -> Fallback | None:
        """Distance is measured in the weightiest member of activations, and if possible in one that no trace lacks."""
        weights = dict(zip(level.entries, level.blend.coefficients[self._free(level.entries) :], strict=True))
        members = [each for each in level.entries if each.feature.signal != "topk"]
        if not members:
            return None
        entry = max(members, key=lambda each: (each.feature.pool not in MAY_BE_EMPTY, weights[each]))
        rows, seed = self._cv.training[outer] & ~entry.empty, self.target.learner.seed
        if len(set(self._cv.problems[rows])) < FEWEST_PROBLEMS:
            return None
        centre, matrix = fit_novelty(self._sets[0].features(entry.feature)[rows], self._cv.problems[rows], seed)
        base = float(logit(base_rate(self._cv.labels[self._cv.training[outer]])))
        return Fallback(Projection(entry.feature, centre, matrix, of_whole=True), base)

    def _novelty(self, level: _Level, traces: TraceSet) -> np.ndarray:
        assert level.fallback
        return level.fallback.novelty(traces.features(level.fallback.novelty.feature))

    def _why_untested(self, outer: int) -> str | None:
        if not self._activations:
            return "no signal but topk and ig was probed"
        if self._cv.outcomes[outer].count < FEWEST_PROBLEMS:
            return f"there are under {FEWEST_PROBLEMS} problems"
        return None

    def _adds(self, blender: Blender, blend: Blend, columns: np.ndarray, margins: np.ndarray, outer: int) -> bool:
        """Whether a feature, or the mean of a signal's layers, clears a bar that allows for how many were tried.

        Cross-validating the second level would not do: each fold's labels have shaped the other folds' margins.
        """
        layers = defaultdict(list)
        for index, entry in enumerate(self._activations):
            layers[entry.feature.signal, entry.feature.pool].append(index)
        means = np.stack([margins[indices].mean(0, dtype=np.float32) for indices in layers.values()])
        problems = self._cv.outcomes[outer].count
        return any(
            blender.evidence(blend, columns, tried).max() > student.isf(_FALSE_ALARMS / 2 / len(tried), problems - 1)
            for tried in (means, margins)
        )

    def _cheap(self, traces: TraceSet) -> np.ndarray:
        pieces = length_pieces(traces.lengths, self._knots)
        return np.column_stack([traces.statistics, pieces]) if self._reads_tokens else pieces

    def _free(self, entries: list[_Entry]) -> int:
        """How many of the columns come before the margins."""
        return len(self._centre) + len(_marked(entries))

    def _columns(self, entries: list[_Entry], outer: int) -> np.ndarray:
        absences = (each.empty for each in _marked(entries))
        return np.column_stack([self._standard, *absences, *(each.margins[outer] for each in entries)])

    def _log_odds(self, levels: Sequence[_Level]) -> list[np.ndarray]:
        """Of the training set, by outer fold. The traces that one holds out meet its fallback."""
        found = [blend(self._columns(entries, outer)) for outer, (entries, blend, _) in enumerate(levels)]
        for outer, level in enumerate(levels[:FINAL]):
            if level.fallback:
                held, (entries, blend, _) = self._cv.folds == outer, self._combined[outer]
                cheap, novelty = blend(self._columns(entries, outer)), self._novelty(level, self._sets[0])
                found[outer][held] = level.fallback(found[outer], cheap, novelty)[held]
        return found

    def _applied(self, levels: Sequence[_Level]) -> list[Predictions]:
        tests = [self._on_test(levels[FINAL], index) for index in range(len(self._sets) - 1)]
        return [self._held_out(self._log_odds(levels)), *tests]

    def _held_out(self, log_odds: Sequence[np.ndarray]) -> Predictions:
        """Centred on each outer fold's training rows, or pooled AUC would rank the folds by their base rates."""
        cv, held_out = self._cv, np.choose(self._cv.folds, log_odds)
        means = np.array([log_odds[c][cv.training[c]].sum() / max(cv.training[c].sum(), 1) for c in OUTER_FOLDS])
        return Predictions(held_out - means[cv.folds], calibrated=expit(held_out))

    def _on_test(self, level: _Level, index: int) -> Predictions:
        traces, members = self._sets[1 + index], [each.tests[index] for each in level.entries]
        reasons = [traces.why_no_tokens if self._reads_tokens else None, *(each.reason for each in members)]
        reasons.append(self.combined[1 + index].reason if level.fallback else None)
        if reason := next(filter(None, reasons), None):
            return Predictions.undefined(len(traces), reason)
        standard = (self._cheap(traces) - self._centre) / self._spread
        absences = (np.isnan(each.tests[index].values) for each in _marked(level.entries))
        log_odds = level.blend(np.column_stack([standard, *absences, *(bounded(each.values) for each in members)]))
        for entry, margins in zip(level.entries, members, strict=True):
            missing = np.isnan(margins.values)
            if missing.any() and entry.empty.any():  # only an absence that training met is excused
                missing = traces.is_broken(entry.feature)
            log_odds[missing] = np.nan
        if level.fallback:
            log_odds = level.fallback(log_odds, self.combined[1 + index].values, self._novelty(level, traces))
        return Predictions(log_odds, calibrated=expit(log_odds))
