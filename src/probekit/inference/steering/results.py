"""What `steer` stores in `results.json` and `records/`."""

from typing import Literal, NotRequired, TypedDict

from probekit.core.stats.shares import Metric
from probekit.probes.results import ProbedLabel, StoredFeature
from probekit.store.results import Provenance

Kind = Literal["add", "ablate"]
Measure = Literal["accuracy", "tokens", "logprob", "repetition", "cut_off"]
MEASURES: tuple[Measure, ...] = ("accuracy", "tokens", "logprob", "repetition", "cut_off")
Metrics = dict[Measure, Metric]


class Response(TypedDict):
    """A line of `records/`. It has each measure, or None where that is undefined."""

    id: str
    problem_id: str
    has_reference: bool
    accuracy: bool | None
    tokens: int
    logprob: float | None  # of a token, on average, to the model as it is
    repetition: float | None  # the share of its runs of four tokens that it has written before
    cut_off: bool


class Effect(TypedDict):
    """The differences are paired by problem."""

    intervention: Kind
    strength: float
    log_odds: float | None  # what adding it does to the probe's log-odds, or to the number that it predicts
    steered: Metrics
    random: Metrics
    minus_plain: Metrics
    minus_random: Metrics
    random_minus_plain: Metrics


class SteerResults(Provenance):
    probe: StoredFeature
    label: ProbedLabel | None
    class_name: NotRequired[str]  # whose direction it was, of a probe of classes
    unit: float  # the length of the vector at strength 1
    problems: int  # those that were sampled
    trained_on: NotRequired[int]  # those that trained the probe, and were not
    notes: list[str]
    plain: Metrics
    effects: list[Effect]
