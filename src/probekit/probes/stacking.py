"""Choosing and fitting the stacked probe, and `combined`, which is the same model without activations.

Each context fits its second level to its inner margins, and applies that to the fold that it holds out.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy.special import expit
from scipy.stats import t as student

from probekit.core.stats.intervals import FEWEST_PROBLEMS
from probekit.probes.blending import Blend, Blender
from probekit.probes.crossfit import CONTEXTS, FINAL, NestedCV
from probekit.probes.dataset import TraceSet, why_no_tokens
from probekit.probes.outliers import without_outliers
from probekit.probes.results import StackResults, as_feature
from probekit.probes.screening import is_broken
from probekit.probes.stack import TOPK_TOKENS, Member, Stack, bounded, length_knots, length_pieces
from probekit.probes.sweep import Candidate, Margins

_ROUNDS, _EACH_ROUND = 2, 8  # members are added in rounds, so that the later ones complement the earlier
_FALSE_ALARMS = 0.05  # the chance that activations get in when they add nothing
_LENGTH_PIECES = 8


@dataclass(frozen=True, eq=False)
class _Entry:
    """The little that a stack needs of a candidate, since one is kept for every feature."""

    member: Member
    margins: np.ndarray  # [context, trace]: inner ones, but for the fold that the context holds out
    empty: np.ndarray  # [trace]: whether its span is
    tests: list[Margins]


def _marked(entries: Sequence[_Entry]) -> list[_Entry]:
    """Those that bring a column for their span being empty, which has a coefficient of its own. A span needs one."""
    first: dict[bytes, _Entry] = {}
    for entry in entries:
        if entry.empty.any():
            first.setdefault(entry.empty.tobytes(), entry)
    return list(first.values())


@dataclass(frozen=True)
class Blended:
    """A second-level model, under nested cross-validation."""

    log_odds: np.ndarray  # [context, trace] of the training set
    tests: list[Margins]  # log-odds too

    def margins(self, cv: NestedCV) -> list[Margins]:
        """Centred on each context's training rows, or pooled AUC would rank the folds by their base rates."""
        means = np.array([self.log_odds[c, cv.training[c]].sum() / max(cv.training[c].sum(), 1) for c in CONTEXTS])
        return [Margins(np.choose(cv.folds, self.log_odds) - means[cv.folds]), *self.tests]

    def probabilities(self, cv: NestedCV) -> list[np.ndarray]:
        return [expit(np.choose(cv.folds, self.log_odds)), *(expit(each.values) for each in self.tests)]


@dataclass(frozen=True)
class Stacking:
    combined: Blended
    stacked: Blended
    stack: Stack  # the final one
    folds_with_activations: int
    untested: str | None  # why activations had no chance to get in

    def results(self) -> StackResults:
        features = [member.feature for member in self.stack.members]
        coefficients = self.stack.coefficients[len(self.stack.coefficients) - len(features) :].tolist()
        return {
            "uses_activations": any(feature.signal != "topk" for feature in features),
            "folds_with_activations": self.folds_with_activations,
            "untested": self.untested,
            "members": [
                {**as_feature(*each), "coefficient": c} for each, c in zip(features, coefficients, strict=True)
            ],
        }


class Stacker:
    def __init__(self, sets: Sequence[TraceSet], cv: NestedCV) -> None:
        """`sets` is the training set, then the test sets."""
        self._sets, self._cv = sets, cv
        self._tokens, self._activations = list[_Entry](), list[_Entry]()
        self._reads_tokens = not sets[0].why_missing(TOPK_TOKENS)
        self._knots = length_knots(sets[0].lengths, _LENGTH_PIECES)
        cheap = self._cheap(sets[0])
        self._centre, self._spread = (tamed := without_outliers(cheap)).mean(0), tamed.std(0) + 1e-6
        self._standard = (cheap - self._centre) / self._spread

    def offer(self, candidate: Candidate) -> None:
        """One that some traces lack is welcome too. Integrated Gradients is not, since it cannot run live."""
        if candidate.fit is None or candidate.feature.signal == "ig":
            return
        held_out, *tests = candidate.margins
        inner = np.zeros((len(CONTEXTS), len(held_out.values)))
        inner[:, ~np.isnan(held_out.values)] = candidate.fit.inner
        margins = bounded(np.where(self._cv.training[: len(CONTEXTS)], inner, held_out.values)).astype(np.float16)
        member = Member(candidate.feature, candidate.centre, candidate.weight)
        entry = _Entry(
            member, margins, np.isnan(held_out.values), [Margins(each.values, each.reason) for each in tests]
        )
        (self._tokens if candidate.feature.signal == "topk" else self._activations).append(entry)

    def fit(self) -> Stacking:
        combined, stacked = zip(*map(self._choose, CONTEXTS), strict=True)
        entries, blend = stacked[FINAL]
        cheap, absences, weights = np.split(blend.coefficients, [len(self._centre), self._free(entries)])
        absent = {each: 0.0 for each in entries if each.empty.any()}
        absent |= dict(zip(_marked(entries), absences.tolist(), strict=True))
        members = tuple(replace(each.member, absent=absent.get(each)) for each in entries)
        intercept = blend.intercept - float(cheap / self._spread @ self._centre)
        stack = Stack(members, self._reads_tokens, self._knots, np.append(cheap / self._spread, weights), intercept)
        folds = sum(any(each in self._activations for each in entries) for entries, _ in stacked[:FINAL])
        return Stacking(self._applied(combined), self._applied(stacked), stack, folds, self._why_untested(FINAL))

    def _choose(self, context: int) -> tuple[tuple[list[_Entry], Blend], tuple[list[_Entry], Blend]]:
        """The members and calibrated coefficients of `combined`, and of the stacked probe."""
        blender = Blender(self._cv, context)

        def finished(entries: list[_Entry], blend: Blend) -> tuple[list[_Entry], Blend]:
            blend = blender.calibrated(blend, self._columns(entries, context))
            free, marked = self._free(entries), _marked(entries)
            used = np.append(np.ones(free, bool), blend.coefficients[free:] > 0)
            used[free:] |= np.array([each in marked for each in entries], bool)
            return list(compress(entries, used[free:])), Blend(blend.coefficients[used], blend.intercept)

        entries, columns = self._tokens, self._columns(self._tokens, context)
        blend = blender.fit(columns, self._free(entries))
        combined = finished(entries, blend)
        if self._why_untested(context):
            return combined, combined
        margins = np.stack([each.margins[context] for each in self._activations])
        if not self._adds(blender, blend, columns, margins, context):
            return combined, combined
        for _ in range(_ROUNDS):
            evidence = blender.evidence(blend, columns, margins)
            ranked = (self._activations[index] for index in np.argsort(-evidence, kind="stable") if evidence[index] > 0)
            entries = entries + [each for each in ranked if each not in entries][:_EACH_ROUND]
            blend = blender.fit(columns := self._columns(entries, context), self._free(entries))
        return combined, finished(entries, blend)

    def _why_untested(self, context: int) -> str | None:
        if not self._activations:
            return "no signal but topk and ig was probed"
        return (
            f"there are under {FEWEST_PROBLEMS} problems"
            if self._cv.outcomes[context].count < FEWEST_PROBLEMS
            else None
        )

    def _adds(self, blender: Blender, blend: Blend, columns: np.ndarray, margins: np.ndarray, context: int) -> bool:
        """Whether a feature, or the mean of a signal's layers, clears a bar that allows for how many were tried.

        Cross-validating the second level would not do: each fold's labels have shaped the other folds' margins.
        """
        layers = defaultdict(list)
        for index, entry in enumerate(self._activations):
            layers[entry.member.feature.signal, entry.member.feature.pool].append(index)
        means = np.stack([margins[indices].mean(0, dtype=np.float32) for indices in layers.values()])
        problems = self._cv.outcomes[context].count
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

    def _columns(self, entries: list[_Entry], context: int) -> np.ndarray:
        absences = (each.empty for each in _marked(entries))
        return np.column_stack([self._standard, *absences, *(each.margins[context] for each in entries)])

    def _applied(self, models: Sequence[tuple[list[_Entry], Blend]]) -> Blended:
        log_odds = np.stack([blend(self._columns(entries, context)) for context, (entries, blend) in enumerate(models)])
        (entries, blend), tests = models[FINAL], []
        for index, traces in enumerate(self._sets[1:]):
            members = [each.tests[index] for each in entries]
            reasons = [why_no_tokens(traces)] if self._reads_tokens and traces.why_missing(TOPK_TOKENS) else []
            if reasons := reasons + [each.reason for each in members if each.reason]:
                tests.append(Margins.undefined(traces, reasons[0]))
            else:
                standard = (self._cheap(traces) - self._centre) / self._spread
                absences = (np.isnan(each.tests[index].values) for each in _marked(entries))
                found = blend(np.column_stack([standard, *absences, *(bounded(each.values) for each in members)]))
                for entry, margins in zip(entries, members, strict=True):
                    missing = np.isnan(margins.values)
                    if missing.any() and entry.empty.any():  # only an absence that training met is excused
                        missing = is_broken(traces, entry.member.feature)
                    found[missing] = np.nan
                tests.append(Margins(found))
        return Blended(log_odds, tests)
