"""Accuracy against tokens, and risk against coverage. Intervals are 95%, over problems."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from probekit.solving.voting import Decision, Sample, Strategy
from probekit.stats.auc import FEWEST_PROBLEMS, resample
from probekit.stats.shares import exact_interval

ORACLE, SINGLE = "pass@N", "pass@1"


class AccuracyCost:
    """Figures of one list of problems, all on the same resamples."""

    def __init__(self, problems: int, seed: int, reference: Sequence[Decision] | None) -> None:
        """Differences are from `reference`."""
        self._counts = resample(problems, seed) if problems >= FEWEST_PROBLEMS else None
        self._reference = None if reference is None else np.array([each.right for each in reference], dtype=float)

    def of(self, decisions: Sequence[Decision]) -> dict[str, Any]:
        answered = np.mean([decision.answer is not None for decision in decisions])
        return self._figures(np.array([[each.right, each.tokens] for each in decisions])) | {
            "coverage": float(answered)
        }

    def curves(self, samples: Sequence[Sequence[Sample]], strategies: Sequence[Strategy]) -> list[dict[str, Any]]:
        """With n of N samples, a problem's figure is the mean over its N // n disjoint runs of samples."""
        most = len(samples[0])
        counts = sorted({*(2**power for power in range(most.bit_length())), most})

        def point(right: Callable[[Sequence[Sample]], bool], count: int) -> dict[str, Any]:
            runs = [slice(start, start + count) for start in range(0, most - count + 1, count)]
            found = [[[right(each[run]), sum(s.tokens for s in each[run])] for run in runs] for each in samples]
            return {"samples": count, **self._figures(np.mean(found, axis=1))}

        def voting(strategy: Strategy) -> Callable[[Sequence[Sample]], bool]:
            return lambda drawn: strategy(drawn).right

        def any_right(drawn: Sequence[Sample]) -> bool:
            return any(sample.right for sample in drawn)

        return [
            {"name": SINGLE, "points": [point(any_right, 1)]},
            *({"name": each.name, "points": [point(voting(each), count) for count in counts]} for each in strategies),
            {"name": ORACLE, "points": [point(any_right, count) for count in counts]},
        ]

    def _figures(self, values: np.ndarray) -> dict[str, Any]:
        right, tokens = values.astype(float).T
        figures = {
            "accuracy": float(right.mean()),
            "accuracy_ci": exact_interval(right.sum(), len(right)),
            "tokens": float(tokens.mean()),
            "tokens_ci": self._interval(tokens),
        }
        if self._reference is None:
            return figures | {"difference": None, "difference_ci": None}
        gap = right - self._reference
        return figures | {"difference": float(gap.mean()), "difference_ci": self._interval(gap)}

    def _interval(self, values: np.ndarray) -> list[float] | None:
        counts = self._counts
        return None if counts is None else np.quantile(values @ counts / len(values), [0.025, 0.975]).tolist()


def risk_by_coverage(decisions: Sequence[Decision], scored: bool) -> list[dict[str, Any]]:
    """The share of wrong answers, as ever less certain ones are given. Ties are given together."""
    answered = [decision for decision in decisions if decision.answer is not None]
    wrong, curves = np.array([not decision.right for decision in answered]), []
    for name in ("assurance", "agreement") if scored else ("agreement",):
        values, points = np.array([getattr(decision, name) for decision in answered]), []
        levels = np.unique(np.quantile(values, np.linspace(0, 1, 51), method="lower")) if answered else values
        for level in levels[::-1]:
            given = wrong[values >= level]
            points.append(
                {
                    "threshold": float(level),
                    "coverage": len(given) / len(decisions),
                    "risk": float(given.mean()),
                    "risk_ci": exact_interval(given.sum(), len(given)),
                }
            )
        curves.append({"name": name, "points": points})
    return curves
