"""What the analyses store in `results.json`, and the whole of that file for `probe` and for `compare`."""

from typing import NotRequired, TypedDict

from probekit.core.results import Provenance
from probekit.probing.results import LiveResults, ProbedLabel, StoredFeature, StudyResults
from probekit.stats.results import Aucs, Differences, Mean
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
    live: NotRequired[LiveResults | None]
    confidence: ConfidenceResults
    geometry: list[Geometry]


class Run(TypedDict):
    name: str
    model: str
    selected: StoredFeature


class PairedAucs(Differences):
    reference: Aucs
    other: Aucs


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
