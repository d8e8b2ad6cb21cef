"""What the analyses store in `results.json`, and the whole of that file for `probe` and `compare`."""

from typing import Literal, NotRequired, TypedDict

from probekit.core.stats.intervals import Mean
from probekit.probes.results import LiveResults, Metrics, ProbedLabel, StoredFeature, StudyResults
from probekit.store.results import Provenance
from probekit.store.summary import StoreInfo


class OutcomeConfidence(TypedDict):
    traces: int
    segments: dict[str, Mean]
    patterns: dict[str, int]


class SetConfidence(TypedDict):
    name: str
    misalignment_rate: Mean
    right: OutcomeConfidence
    wrong: OutcomeConfidence


class ConfidenceResults(TypedDict):
    reason: NotRequired[str | None]  # why there are no sets
    window: NotRequired[int | None]
    thresholds: NotRequired[dict[str, float]]
    sets: list[SetConfidence]


class Separability(TypedDict, total=False):
    neighbour_auc: float
    null: str
    null_mean: float
    p_value: float


class Geometry(StoredFeature, Separability):
    selected: bool
    traces: int
    reason: str | None  # why there is no separability


class ProbeResults(StudyResults, Provenance):
    inputs: str  # a digest
    stores: dict[str, StoreInfo]
    notes: list[str]
    # The rest is for two classes.
    live: NotRequired[LiveResults | None]
    confidence: NotRequired[ConfidenceResults]
    geometry: NotRequired[list[Geometry]]


class TokenScores(TypedDict):
    """From the probe that scored the trace in the study, and so did not train on it."""

    texts: list[str]
    margins: NotRequired[list[float | None]]  # the log-odds, had it read this token alone; None if it reads none
    scores: list[float | None]  # the probe's, had the text ended there; or with `labels`, each piece's own
    labels: NotRequired[list[bool | None]]  # of a probe of steps or tokens: whether each is wrong, or in a span
    unit: NotRequired[Literal["step", "token"]]


class Example(TypedDict):
    """A trace on which the probe did badly."""

    set: str
    store: str
    id: str
    error: Literal["too high", "too low", "other class"]
    label: bool | float | str
    score: float  # the probability, the predicted number, or the probability of the trace's own class
    prediction: NotRequired[str]  # the likeliest class
    question: str
    response: str
    fold: NotRequired[int]  # that held it out; -1 in a test set
    reference: NotRequired[str | None]  # a store keeps this and the extracted answer if they are short
    extracted_answer: NotRequired[str | None]
    grade_reason: NotRequired[str | None]
    tokens: NotRequired[TokenScores]


class LensToken(TypedDict):
    text: str
    logit: float


class Lens(TypedDict):
    reason: str | None  # why there are no tokens
    promoted: list[LensToken]
    suppressed: list[LensToken]


class Explanation(TypedDict):
    """What takes the model to find."""

    probe: StoredFeature  # whose lens this is
    lens: Lens
    held_out: NotRequired[bool]  # without it, the tokens' values are from a probe that may have trained on them


class Viewer(TypedDict):
    """The `viewer.json` of `probe`."""

    format_version: int
    inputs: str  # those of the results that it goes with
    examples: list[Example]
    stacked_examples: NotRequired[list[Example]]
    explanation: Explanation | None


class Run(TypedDict):
    name: str
    model: str
    selected: StoredFeature


class PairedAucs(TypedDict):
    reference: Metrics
    other: Metrics
    difference: float | None  # the other's minus the reference's. Each has its `_ci` and its reason
    within_problem_difference: float | None


class PairedFeature(StoredFeature, PairedAucs):
    pass


class Comparison(TypedDict):
    run: str
    set: str
    reference_set: str
    problems: int
    accuracy: dict[str, float]  # of the "reference" and of the "other"
    selected: PairedAucs
    features: list[PairedFeature]


class ComparisonResults(TypedDict):
    runs: list[Run]
    comparisons: list[Comparison]
    label: NotRequired[ProbedLabel | None]
