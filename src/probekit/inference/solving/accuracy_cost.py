"""Accuracy against tokens, and risk against coverage. Intervals are 95%, over problems."""

from collections.abc import Callable, Sequence

import numpy as np

from probekit.core.stats.intervals import Mean, bootstrap_mean, clopper_pearson, resample
from probekit.core.vocabulary import CONFIDENCE_STRATEGIES, PROBE_STRATEGIES, STRATEGIES
from probekit.data.grading.accuracy import Accuracy, accuracy, accuracy_difference, any_right
from probekit.inference.solving.results import Performance, RiskCurve, RiskPoint, StrategyComparison, StrategyCurve
from probekit.inference.solving.voting import Decision, Sample, Strategy

ORACLE, SINGLE = "pass@N", "pass@1"


class AccuracyCost:
    """Metrics of one list of problems, all on the same resamples."""

    def __init__(self, problems: int, seed: int, samples: Sequence[Sequence[Sample]] | None) -> None:
        """Differences are from a majority of each problem's `samples`."""
        self._counts, self._seed, majority = resample(problems, seed), seed, Strategy("majority")
        self._reference = None if samples is None else _by_problem([[majority(each).right] for each in samples])

    def of(self, decisions: Sequence[Decision]) -> Performance:
        coverage = float(np.mean([decision.answer is not None for decision in decisions]))
        measured = self._measure([[each.right] for each in decisions], [each.tokens for each in decisions])
        return measured | {"coverage": coverage}

    def curves(self, samples: Sequence[Sequence[Sample]], strategies: Sequence[Strategy]) -> list[StrategyCurve]:
        """With n of N samples, a problem's value is the mean over its N // n disjoint runs of samples."""
        most = len(samples[0])
        counts = sorted({*(2**power for power in range(most.bit_length())), most})

        def point(right: Callable[[Sequence[Sample]], bool | None], count: int) -> Performance:
            runs = [slice(start, start + count) for start in range(0, most - count + 1, count)]
            labels = [[right(each[run]) for run in runs] for each in samples]
            tokens = [sum(sample.tokens for sample in each[: runs[-1].stop]) / len(runs) for each in samples]
            return {"samples": count, **self._measure(labels, tokens)}

        def curve(strategy: Strategy) -> StrategyCurve:
            return {"name": strategy.name, "points": [point(lambda run: strategy(run).right, n) for n in counts]}

        oracle = [point(lambda run: any_right(sample.right for sample in run), count) for count in counts]
        return [{"name": SINGLE, "points": oracle[:1]}, *map(curve, strategies), {"name": ORACLE, "points": oracle}]

    def _measure(self, labels: Sequence[Sequence[bool | None]], tokens: Sequence[float]) -> Performance:
        labelled, cost = _by_problem(labels), bootstrap_mean(np.array(tokens, dtype=float), self._counts)
        gap: Mean = {"value": None, "ci": None}
        if self._reference is not None:
            gap = accuracy_difference("", labelled, self._reference, self._seed)
        if gap["ci"] and labelled == self._reference:
            gap["ci"] = [0.0, 0.0]
        found = as_performance(accuracy("", labelled), {"value": cost.value, "ci": cost.ci})
        return found | {"difference": gap["value"], "difference_ci": gap["ci"]}


def _by_problem(labels: Sequence[Sequence[bool | None]]) -> list[tuple[str, bool | None]]:
    return [(str(problem), label) for problem, its in enumerate(labels) for label in its]


def as_performance(right: Accuracy, cost: Mean) -> Performance:
    found = Performance(accuracy=right["value"], accuracy_ci=right["ci"], tokens=cost["value"], tokens_ci=cost["ci"])
    if "unjudged" in right:
        found["unjudged"] = right["unjudged"]
    return found


def compare_strategies(samples: list[list[Sample]], chosen: Strategy, on: str, seed: int) -> StrategyComparison:
    lacking: tuple[str, ...] = () if chosen.scored else PROBE_STRATEGIES
    if any(sample.answer and sample.confidence is None for each in samples for sample in each):
        lacking += CONFIDENCE_STRATEGIES
    strategies = [Strategy(name, chosen.keep) for name in STRATEGIES if name not in lacking]
    return {
        "on": on,
        "problems": len(samples),
        "strategies": AccuracyCost(len(samples), seed, samples).curves(samples, strategies),
        "risk_by_coverage": risk_by_coverage(list(map(chosen, samples)), chosen.scored),
    }


def risk_by_coverage(decisions: Sequence[Decision], scored: bool) -> list[RiskCurve]:
    """The share of wrong answers, as ever less certain ones are given. Ties are given together."""
    decisions = [decision for decision in decisions if decision.right is not None]
    answered = [decision for decision in decisions if decision.answer is not None]
    wrong = np.array([not decision.right for decision in answered])

    def point(threshold: float, given: np.ndarray) -> RiskPoint:
        coverage, bounds = len(given) / len(decisions), clopper_pearson(given.sum(), len(given))
        return {"threshold": float(threshold), "coverage": coverage, "risk": float(given.mean()), "risk_ci": bounds}

    def curve(name: str) -> RiskCurve:
        values = np.array([getattr(decision, name) for decision in answered])
        levels = np.unique(np.quantile(values, np.linspace(0, 1, 51), method="lower")) if answered else values
        return {"name": name, "points": [point(level, wrong[values >= level]) for level in levels[::-1]]}

    return [curve("assurance"), curve("agreement")] if scored else [curve("agreement")]
