"""What a study of early exits stores in `results.json`."""

from typing import Any, NotRequired, TypedDict

from probekit.probes.results import Metrics, StoredFeature, SweptFeature
from probekit.store.results import Provenance

EXIT, PROBE_RULE, COMBINED_RULE = "early_exit", "probe", "probe_with_confidence"


class RuleOnSet(TypedDict):
    """It also has intervals: `tokens`, `saved`, `more_tokens` than the probe, `risk`, `agreement`, `accuracy`, and
    `accuracy_change`.
    """

    name: str
    threshold: float | None
    curve: list[list[float]]  # tokens, and accuracy or else agreement, over all its thresholds


class ExitSet(TypedDict):
    name: str
    problems: int
    full: Metrics  # the same intervals, if nothing is stopped
    rules: list[RuleOnSet]
    recalibrations: NotRequired[list[Metrics]]  # of a test set: the same, under a threshold from its own `prompts`


class ExitSummary(TypedDict):
    guarantee: dict[str, Any]  # as the saved probe has it
    training_problems: int
    sets: list[ExitSet]  # the calibration problems, and then each test set


class ExitResults(Provenance):
    inputs: str
    notes: list[str]
    selected: StoredFeature
    evaluations: list[Metrics]  # of steps: of the training problems, held out, and then of each of `sets`
    features: list[SweptFeature]
    early_exit: ExitSummary
