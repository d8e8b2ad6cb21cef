"""Learn-then-Test (Angelopoulos et al. 2021), with exact binomial tests.

With probability 1 - delta over the calibration problems, the threshold's risk on problems like them is at most
the tolerated one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scipy.stats import binom

from probekit.core.errors import ProbekitError
from probekit.solving.stopping import THRESHOLDS
from probekit.solving.voting import Decision


@dataclass(frozen=True)
class Threshold:
    value: float | None
    losses: int  # among the calibration problems, at this threshold or else at the most promising
    trials: int
    reason: str | None = None  # why there is none


def count_losses(rule: str, decisions: Sequence[Decision], full: Sequence[Decision]) -> tuple[int, int]:
    """For `abstain`, wrong answers of those given. Otherwise, problems whose right answer was lost, of all."""
    if rule == "abstain":
        answered = [decision for decision in decisions if decision.answer is not None]
        return sum(not decision.right for decision in answered), len(answered)
    return sum(whole.right and not decision.right for decision, whole in zip(decisions, full, strict=True)), len(full)


def require_enough(rule: str, problems: int, risk: float, delta: float) -> None:
    """Refuse a risk that even a calibration with no losses could not show."""
    if problems < (needed := _fewest(rule, risk, delta)):
        raise ProbekitError(
            f"{problems} calibration problem(s) cannot support --risk {risk:g} at --delta {delta:g}: {rule} needs at "
            f"least {needed}, with reference answers and unseen by the probe. Give more, or tolerate more risk."
        )


def choose_threshold(rule: str, losses_at: Callable[[float], tuple[int, int]], risk: float, delta: float) -> Threshold:
    """The least cautious threshold that passes.

    Thresholds are tested in their order, until one fails. The first of `abstain` answer too few problems to pass,
    so it tests all, and shares delta among them.
    """
    passed, failed = [], []
    for value in THRESHOLDS[rule]:
        losses, trials = losses_at(value)
        if (chance := binom.cdf(losses, trials, risk)) <= _level(rule, delta):
            passed.append(Threshold(value, losses, trials))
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
    return Threshold(None, losses, -fewer, reason)


def _fewest(rule: str, risk: float, delta: float) -> int:
    return math.ceil(math.log(_level(rule, delta)) / math.log1p(-risk))


def _level(rule: str, delta: float) -> float:
    return delta / len(THRESHOLDS[rule]) if rule == "abstain" else delta
