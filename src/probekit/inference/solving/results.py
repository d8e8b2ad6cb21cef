"""What `solve` stores in `results.json` and `viewer.json`."""

from typing import NotRequired, TypedDict

from probekit.core.stats.intervals import Bounds
from probekit.probes.results import StoredFeature
from probekit.store.results import Provenance


class Performance(TypedDict):
    accuracy: float | None
    accuracy_ci: Bounds
    tokens: float | None
    tokens_ci: Bounds
    difference: NotRequired[float | None]  # in accuracy, from a majority of all samples
    difference_ci: NotRequired[Bounds]
    unjudged: NotRequired[int]  # answers that are left out of the accuracy
    samples: NotRequired[int]  # on a strategy's curve
    coverage: NotRequired[float]  # elsewhere: the share of problems that got an answer


class Threshold(TypedDict):
    value: float | None
    losses: int  # among the calibration problems, at this threshold or else at the most promising
    trials: int
    reason: str | None  # why there is none


class RulePerformance(Performance):
    losses: int | None
    trials: int | None


class Rule(TypedDict):
    name: str
    threshold: float | None
    calibration: Threshold
    measured: RulePerformance | None
    rival: NotRequired["Rule"]  # of settle: the fewest samples for every problem that keep to the same risk


class StrategyCurve(TypedDict):
    name: str
    points: list[Performance]


class RiskPoint(TypedDict):
    threshold: float
    coverage: float
    risk: float
    risk_ci: list[float]


class RiskCurve(TypedDict):
    name: str
    points: list[RiskPoint]


class StrategyComparison(TypedDict):
    on: str  # "problems" or "calibration"
    problems: int
    strategies: list[StrategyCurve]
    risk_by_coverage: list[RiskCurve]


class SolveTotals(Provenance):
    probe: StoredFeature | None
    stacked_probe: NotRequired[bool]  # if so, `probe` is what its running score goes with
    problems: int
    graded: int  # those that the figures are of
    trained_on: NotRequired[int]  # those that trained the probe
    answered: int
    tokens: int
    notes: list[str]
    chosen: Performance | None


class SolveResults(SolveTotals):
    calibration_problems: int
    rules: list[Rule]
    comparison: StrategyComparison | None


class Attributions(TypedDict):
    target: str
    attributions: list[float]
    error: float | None
    reason: str | None


class TraceView(TypedDict):
    id: str
    reference: str | None
    cut_off: bool
    prompt_tokens: int
    texts: list[str]
    score: float | None
    scores: list[float | None]
    confidences: list[float | None]
    ig: Attributions
    answer: str | None
    right: bool | None
