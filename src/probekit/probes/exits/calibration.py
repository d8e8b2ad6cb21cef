"""What a rule does to whole traces at each threshold, the threshold that keeps to a risk, and how well that serves.

A threshold is chosen by Learn-then-Test: from the most cautious on, until an exact binomial test fails. So that the
trials are independent, a set has one trace of each problem. None of them trained or chose a rule.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.stats.intervals import RESAMPLES, Interval, clopper_pearson, resample, stored
from probekit.core.stats.risk import fewest_trials, p_value
from probekit.probes.dataset import TraceSet
from probekit.probes.exits.results import ExitSet
from probekit.probes.exits.rules import Rule, thinking_of
from probekit.probes.heads.exit import Guarantee, Loss
from probekit.probes.results import Metrics

CALIBRATION = "calibration problems"  # the name of a store has no space


def require_enough(problems: int, risk: float, delta: float) -> None:
    """Half of them calibrate, and each of those is measured under a threshold from the others."""
    needed = 2 * (fewest_trials(risk, delta) + 1)
    if problems < needed:
        raise ProbekitError(
            f"{problems} different training problem(s) cannot support --risk {risk:g} at --delta {delta:g}. Half train "
            f"the exit probe and half calibrate it, which takes at least {needed}, and some hundreds to save much. "
            "Give more problems, or tolerate more risk. More samples of each do not help."
        )


def halves(traces: TraceSet, seed: int) -> tuple[TraceSet, TraceSet]:
    """A seeded half of the problems to train on, and one trace of each of the rest to calibrate."""
    names = sorted(set(traces.problems), key=lambda name: digest(CALIBRATION, seed, name))
    held = np.isin(traces.problems, names[: len(names) // 2])
    calibration = replace(traces, name=CALIBRATION, table=traces.table[held], cross_validated=False)
    return replace(traces, table=traces.table[~held].reset_index(drop=True)), one_of_each(calibration, seed)


def one_of_each(traces: TraceSet, seed: int) -> TraceSet:
    table = traces.table
    ranks = [digest(CALIBRATION, seed, *place) for place in zip(table["store"], table["id"], strict=True)]
    kept = table.iloc[np.argsort(ranks)].drop_duplicates("problem").sort_index()
    return replace(traces, table=kept.reset_index(drop=True))


def is_graded(traces: TraceSet) -> bool:
    return bool(traces.table["correct"].notna().any())


class Outcomes(NamedTuple):
    """Each is [threshold, trace], whose first row is of never stopping."""

    tokens: np.ndarray  # of thinking, and of the answers forced on the way. The one that it stops with is the reply
    agrees: np.ndarray  # with the answer after the whole thinking
    right: np.ndarray  # NaN if the trace has no label
    losses: np.ndarray


def replayed(rule: Rule, traces: TraceSet, loss: Loss) -> Outcomes:
    """A trace that was cut off is wrong, if the set is graded. What may be a loss counts as one."""
    spans, moments, count = thinking_of(traces), rule.moments, len(traces)
    start, whole = np.zeros((2, count))
    start[spans["trace"]], whole[spans["trace"]] = spans["start"], spans["end"] - spans["start"]
    owners = moments["trace"].to_numpy(int)
    paid = np.where(rule.forces, moments["forced_tokens"].to_numpy(float, na_value=0), 0)
    at_stop = moments["end"].to_numpy(float) - start[owners] + pd.Series(paid).groupby(owners).cumsum() - paid

    stops = np.full((1 + len(rule.thresholds), count), -1)  # the moment, or -1 for none
    for trace, rows in pd.Series(owners).groupby(owners).indices.items():
        highest = np.maximum.accumulate(np.nan_to_num(rule.scores[rows], nan=-np.inf))
        stops[1:, trace] = np.append(rows, -1)[np.searchsorted(highest, rule.thresholds)]
    unstopped = whole + np.bincount(owners, paid, count) * (np.arange(len(stops)) > 0)[:, None]
    tokens = np.where(stops < 0, unstopped, np.append(at_stop, 0)[stops])

    agrees, forced_right = (
        np.append(moments[name].to_numpy(bool, na_value=False), True)[stops] for name in ("agrees", "forced_correct")
    )
    final = traces.table["correct"].astype("Float64").to_numpy(float, na_value=np.nan)
    final = np.where(traces.table["cut_off"].to_numpy(bool) & is_graded(traces), 0, final)
    right = np.where(agrees | np.isnan(final), final, forced_right)
    return Outcomes(tokens, agrees, right, ~agrees if loss == "changed" else ~agrees & ~forced_right & (final != 0))


@dataclass(frozen=True)
class Calibration:
    """Of one rule. It gives thresholds as rows of its `Outcomes`."""

    losses: np.ndarray  # [threshold, problem]
    risk: float
    delta: float

    def _last_to_pass(self, counts: np.ndarray, trials: int) -> np.ndarray:
        """From [threshold, ...] counts of losses."""
        passes = p_value(np.arange(trials + 1), trials, self.risk) <= self.delta
        return passes[counts[1:].astype(int)].cumprod(0).sum(0)

    @property
    def chosen(self) -> int:
        return int(self._last_to_pass(self.losses.sum(1), self.losses.shape[1]))

    def without_each(self) -> np.ndarray:
        """[problem]: what the others would choose."""
        return self._last_to_pass(self.losses.sum(1, keepdims=True) - self.losses, self.losses.shape[1] - 1)

    def resampled(self, seed: int) -> np.ndarray:
        """[resample]: what other problems like these might choose."""
        return self._last_to_pass(self.losses @ resample(self.losses.shape[1], seed), self.losses.shape[1])

    def on_fewer(self, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """As `without_each` and `resampled`, if only so many of the problems calibrate."""
        generator, count = np.random.default_rng(seed), self.losses.shape[1]
        others = ((own + 1 + generator.permutation(count - 1)[:size]) % count for own in range(count))
        held_out = np.column_stack([self.losses[:, each].sum(1) for each in others])
        drawn = generator.multinomial(size, np.full(count, 1 / count), RESAMPLES).T.astype(np.float32)
        return self._last_to_pass(held_out, size), self._last_to_pass(self.losses @ drawn, size)

    def guarantee(self, rule: Rule, traces: TraceSet, loss: Loss) -> Guarantee:
        losses, cut_off = int(self.losses[self.chosen].sum()), int(traces.table["cut_off"].sum())
        return Guarantee(threshold_of(rule, self), self.risk, self.delta, loss, losses, len(traces), cut_off)


def threshold_of(rule: Rule, calibration: Calibration) -> float | None:
    return float(rule.thresholds[calibration.chosen - 1]) if calibration.chosen else None


def effects(outcomes: Outcomes, rows: np.ndarray | int, drawn: np.ndarray | int, seed: int) -> dict[str, Interval]:
    """Of the threshold in `rows` for each problem, and in `drawn` for each resample.

    Intervals are paired, and allow for the luck of the calibration as well as that of these problems.
    """
    counts, everyone = resample(outcomes.tokens.shape[1], seed), np.arange(outcomes.tokens.shape[1])

    def mean(values: np.ndarray) -> Interval:
        known = ~np.isnan(values[0])
        if not known.any():
            return Interval(reason="there are no references")
        sums = (values[:, known] @ counts[known])[drawn, np.arange(counts.shape[1])]
        with np.errstate(invalid="ignore"):
            return Interval.from_draws(float(values[rows, everyone][known].mean()), sums / counts[known].sum(0))

    def share(values: np.ndarray) -> Interval:
        count = int(values[rows, everyone].sum())
        return Interval(count / len(counts), clopper_pearson(count, len(counts)))

    tokens, full = mean(outcomes.tokens), outcomes.tokens[0]
    assert tokens.value is not None and tokens.draws is not None
    with np.errstate(invalid="ignore", divide="ignore"):
        saved = Interval.from_draws(1 - tokens.value / full.mean(), 1 - tokens.draws * len(full) / (full @ counts))
    change = mean(outcomes.right - outcomes.right[0])
    if change.ci == [0, 0] and np.any(rows):  # a bootstrap cannot see what none of these problems showed
        unseen = clopper_pearson(0, int((~np.isnan(outcomes.right[0])).sum()))[1]
        change = replace(change, ci=[-unseen, unseen])
    found = {"tokens": tokens, "saved": saved, "risk": share(outcomes.losses), "agreement": share(outcomes.agrees)}
    return found | {"accuracy": mean(outcomes.right), "accuracy_change": change}


def recalibrations(rule: Rule, traces: TraceSet, guarantee: Guarantee, seed: int) -> list[Metrics]:
    """What a threshold from so many `prompts` of this set does to its others: from the fewest that can do, to all."""
    outcomes, most = replayed(rule, traces, guarantee.loss), len(traces) - 1
    own = Calibration(outcomes.losses, guarantee.risk, guarantee.delta)
    fewest = fewest_trials(guarantee.risk, guarantee.delta)
    sizes = sorted({min(fewest * 2**power, most) for power in range(most.bit_length())}) if most >= fewest else []
    return [{"prompts": size} | stored(**effects(outcomes, *own.on_fewer(size, seed + 1), seed)) for size in sizes]


def measure(
    traces: TraceSet,
    rules: Mapping[str, Rule],
    calibrations: Mapping[str, Calibration],
    saved_rule: str,
    loss: Loss,
    seed: int,
) -> ExitSet:
    outcomes, found = {name: replayed(rule, traces, loss) for name, rule in rules.items()}, {}
    for name, own in calibrations.items():
        rows = own.without_each() if traces.name == CALIBRATION else own.chosen
        found[name] = effects(outcomes[name], rows, own.resampled(seed + 1), seed)
    return {
        "name": traces.name,
        "problems": len(traces),
        "full": stored(**effects(outcomes[saved_rule], 0, 0, seed)),
        "rules": [
            {"name": name, "threshold": threshold_of(rules[name], calibrations[name]), "curve": _curve(outcomes[name])}
            | stored(**own, more_tokens=own["tokens"] - found[saved_rule]["tokens"])
            for name, own in found.items()
        ],
    }


def _curve(outcomes: Outcomes) -> list[list[float]]:
    known = ~np.isnan(outcomes.right[0])
    quality = outcomes.right[:, known] if known.any() else outcomes.agrees
    points = np.column_stack([outcomes.tokens.mean(1), quality.mean(1)])[1:].round(4)
    return points[np.append(True, np.diff(points, axis=0).any(1))].tolist()
