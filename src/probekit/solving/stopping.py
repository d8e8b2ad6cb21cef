"""The rules that stop early, and what each would have done with samples that ran to their end."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from probekit.solving.voting import Decision, Sample, Strategy

# Fixed before any data is seen, each from the most cautious on.
THRESHOLDS = {
    "abandon": (0.001, 0.002, 0.005, *(percent / 100 for percent in range(1, 100))),
    "settle": tuple(float(f"{lead:.3g}") for lead in 2 ** np.arange(6, -4.1, -0.125)),
    "think": (0.99, 0.975, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3),
    "abstain": (0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05, 0.0),
}


def abandoned(samples: Sequence[Sample], threshold: float) -> list[Sample]:
    return [
        Sample(None, None, False, count) if (count := sample.crossings.get(("abandon", threshold))) else sample
        for sample in samples
    ]


def is_settled(decision: Decision, strategy: Strategy, threshold: float, most: int) -> bool:
    unbeatable = strategy.name in ("majority", "probe-weighted") and decision.lead > most - decision.samples
    return decision.lead >= threshold or unbeatable or decision.samples == most


def abstained(decision: Decision, threshold: float | None, scored: bool) -> Decision:
    """With no threshold, every answer is withheld."""
    sure = threshold is not None and (decision.assurance if scored else decision.agreement) >= threshold
    return decision if sure else replace(decision, answer=None, right=False)


class StoppingSimulation:
    """One problem's full samples, under `abandon`, `settle` or `abstain` at any threshold."""

    def __init__(self, samples: Sequence[Sample], strategy: Strategy, scored: bool) -> None:
        self.samples, self._strategy, self._scored = samples, strategy, scored
        self._so_far = [strategy(samples[:count]) for count in range(1, len(samples) + 1)]
        self.full = self._so_far[-1]

    def under(self, rule: str, threshold: float | None) -> Decision:
        if rule == "abstain":
            return abstained(self.full, threshold, self._scored)
        if threshold is None:
            return self.full
        if rule == "abandon":
            return self._strategy(abandoned(self.samples, threshold))
        return next(each for each in self._so_far if is_settled(each, self._strategy, threshold, len(self.samples)))
