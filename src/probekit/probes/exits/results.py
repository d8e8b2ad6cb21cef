"""What a study of early exits stores in `results.json`."""

from typing import Any, NotRequired, TypedDict

from probekit.probes.results import Metrics, StoredFeature, SweptFeature
from probekit.store.results import Provenance

EXIT = "early_exit"


class RuleOnSet(TypedDict):
    """It also has intervals: `tokens`, `saved`, `more_tokens` than the saved rule, `risk`, `agreement`, `accuracy`,
    and `accuracy_change`.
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


class ExampleStep(TypedDict):
    tokens: int  # of thinking, up to its end
    score: float  # the probe's
    combined: NotRequired[float]  # with the answer's confidence, where the saved rule forces one
    answer: str | None  # that is forced there
    agrees: bool  # with the answer after the whole thinking


class ExampleTrace(TypedDict):
    id: str
    tokens: int  # of the whole thinking
    stop: int  # of the thinking, where the probe closes it
    answer: str | None
    steps: list[ExampleStep]


class ExitSummary(TypedDict):
    guarantee: dict[str, Any]  # as the saved probe has it
    rule: NotRequired[str]  # that the saved probe stops by. Without it, that is `probe`
    training_problems: int
    sets: list[ExitSet]  # the calibration problems, and then each test set
    example: NotRequired[ExampleTrace]  # a calibration trace, if the probe stops any


class ExitResults(Provenance):
    inputs: str
    notes: list[str]
    selected: StoredFeature
    evaluations: list[Metrics]  # of steps: of the training problems, held out, and then of each of `sets`
    features: list[SweptFeature]
    early_exit: ExitSummary
