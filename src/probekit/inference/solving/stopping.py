"""The rules that stop early, and the choice of their thresholds by Learn-then-Test (Angelopoulos et al. 2021).

With probability 1 - delta over the calibration problems, the threshold's risk on problems like them is at most
the tolerated one. The tests are exact binomial ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import betainc

from probekit.core.errors import ProbekitError
from probekit.core.stats.risk import fewest_trials, p_value
from probekit.data.grading.groups import group_answers
from probekit.inference.solving.results import Threshold
from probekit.inference.solving.voting import Decision, Sample, Strategy

# Fixed before any data is seen, each from the most cautious on.
THRESHOLDS = {
    "abandon": (0.001, 0.002, 0.005, *(percent / 100 for percent in range(1, 100))),
    "settle": tuple(float(f"{lead:.3g}") for lead in 2 ** np.arange(6, -4.1, -0.125)),
    "abstain": (0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05, 0.0),
}
# For `settle` under a majority. A single vote already has a probability of 0.75, so the last two are leads in votes.
_POSTERIORS = (0.9999, 0.999, 0.998, 0.995, *(percent / 100 for percent in range(99, 75, -1)), 2.0, 1.0)
FIXED = "fixed"  # the rival of `settle`: the same vote with fewer samples, whose number is its threshold


def thresholds_of(rule: str, strategy: Strategy, most: int) -> Sequence[float]:
    if rule == FIXED:
        return range(most, 0, -1)
    return _POSTERIORS if (rule, strategy.name) == ("settle", "majority") else THRESHOLDS[rule]


def is_settled(decision: Decision, strategy: Strategy, threshold: float, most: int) -> bool:
    """The threshold is a lead in the strategy's weights. For a majority, one below 1 is a probability."""
    unbeatable = strategy.name in ("majority", "probe-weighted") and decision.lead > most - decision.samples
    by_posterior = strategy.name == "majority" and threshold < 1 and decision.lead > 0
    margin = _chance_of_leading(decision) if by_posterior else decision.lead
    return margin >= threshold or unbeatable or decision.samples == most


def _chance_of_leading(decision: Decision) -> float:
    """That the model gives the leader more often than the runner-up: the Beta rule of Aggarwal et al. (2023)."""
    votes = round(decision.agreement * decision.samples)
    return float(betainc(votes - decision.lead + 1, votes + 1, 0.5))


def abstained(decision: Decision, threshold: float | None, scored: bool) -> Decision:
    """With no threshold, every answer is withheld."""
    sure = threshold is not None and (decision.assurance if scored else decision.agreement) >= threshold
    return decision if sure else replace(decision, answer=None, right=False)


class StoppingSimulation:
    """One problem's full samples, under any rule but `think`, at any threshold."""

    def __init__(self, samples: Sequence[Sample], strategy: Strategy) -> None:
        self._samples, self._strategy = samples, strategy
        self._so_far = [strategy(samples[:count]) for count in range(1, len(samples) + 1)]
        self.full = self._so_far[-1]

    def under(self, rule: str, threshold: float | None) -> Decision:
        if rule == "abstain":
            return abstained(self.full, threshold, self._strategy.scored)
        if threshold is None:
            return self.full
        if rule == FIXED:
            return self._so_far[int(threshold) - 1]
        if rule == "abandon":
            cuts = ((sample, sample.crossings.get((rule, threshold))) for sample in self._samples)
            return self._strategy([Sample(None, None, False, n, cut_off=True) if n else each for each, n in cuts])
        return next(each for each in self._so_far if is_settled(each, self._strategy, threshold, len(self._samples)))


def count_losses(rule: str, decisions: Sequence[Decision], full: Sequence[Decision]) -> tuple[int, int]:
    """For `abstain`, wrong answers of those given. Otherwise, problems whose right answer was lost, of all.

    What may be a loss counts as one, so the guarantee holds whatever the answers that could not be judged are.
    """
    if rule == "abstain":
        answered = [decision for decision in decisions if decision.answer is not None]
        return sum(not decision.right for decision in answered), len(answered)
    return sum(_may_be_lost(decision, whole) for decision, whole in zip(decisions, full, strict=True)), len(full)


def _may_be_lost(decision: Decision, whole: Decision) -> bool:
    if decision.right or whole.right is False:
        return False
    return decision.right is False or len(set(group_answers([decision.answer, whole.answer]))) > 1


def require_enough(rule: str, problems: int, risk: float, delta: float, name: str = "") -> None:
    """Refuse a risk that even a calibration with no losses could not show. `name` is of what is tested as `rule` is."""
    needed, name = _fewest(rule, risk, delta), name or rule
    if problems < needed:
        raise ProbekitError(
            f"{problems} calibration problem(s) cannot support --risk {risk:g} at --delta {delta:g}: {name} needs at "
            f"least {needed}, with reference answers and unseen by the probe. Give more, or tolerate more risk."
        )


def choose_threshold(
    rule: str, losses_at: Callable[[float], tuple[int, int]], risk: float, delta: float, among: Sequence[float] = ()
) -> Threshold:
    """The least cautious threshold that passes, among these or else the rule's usual ones.

    Thresholds are tested in their order, until one fails. The first of `abstain` answer too few problems to pass,
    so it tests all, and shares delta among them.
    """
    passed, failed = [], []
    for value in among or THRESHOLDS[rule]:
        losses, trials = losses_at(value)
        chance = p_value(losses, trials, risk)
        if chance <= _level(rule, delta):
            passed.append(Threshold(value=value, losses=losses, trials=trials, reason=None))
        else:
            failed.append((chance, -trials, losses))
            if rule != "abstain":
                break
    if passed:
        return passed[-1]
    _, fewer, losses = min(failed)
    reason = f"the calibration problems cannot support a risk of {risk:g}: at best, {losses} of {-fewer} were losses"
    if not losses:
        reason += f", and it takes {_fewest(rule, risk, delta)} without any"
    return Threshold(value=None, losses=losses, trials=-fewer, reason=reason)


def _fewest(rule: str, risk: float, delta: float) -> int:
    return fewest_trials(risk, _level(rule, delta))


def _level(rule: str, delta: float) -> float:
    return delta / len(THRESHOLDS[rule]) if rule == "abstain" else delta
