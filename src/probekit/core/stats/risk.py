"""The exact binomial test behind Learn-then-Test (Angelopoulos et al. 2021), by which every threshold is calibrated."""

import math
from typing import Any

from scipy.stats import binom


def p_value(losses: Any, trials: int, risk: float) -> Any:
    """The chance of so few losses, if the true risk were above the tolerated one. `losses` may be an array."""
    return binom.cdf(losses, trials, risk)


def fewest_trials(risk: float, level: float) -> int:
    """That can pass a test at this level, if none is a loss."""
    return math.ceil(math.log(level) / math.log1p(-risk))
