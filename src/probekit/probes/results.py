"""What a study of probes stores in `results.json`."""

from typing import Literal, NotRequired, TypedDict

from probekit.core.stats.results import Aucs, CalibrationMetrics, Differences

FOLDS = 5
NO_RESPONSES = "the questions have no responses"
SINGLE_SAMPLES = "no problem has several samples"
COMBINED, SELF_CONSISTENCY, OWN = "combined", "self_consistency", "own:"  # baselines; the last begins a user's


class StoredFeature(TypedDict):
    signal: str
    layer: int | None
    pool: str | None


class ProbedLabel(TypedDict):
    column: str
    positive: list[str]


class SetCounts(TypedDict):
    name: str
    traces: int
    problems: int
    right: int
    wrong: int
    mixed_problems: int
    excluded: dict[str, int]  # by cause


class Baseline(Aucs, Differences):
    """The differences are the probe's AUCs minus this baseline's, on the traces that both can score."""

    traces: NotRequired[int]


class Verdict(TypedDict):
    outcome: Literal["better", "worse", "can't tell", "undefined"]
    best_baseline: str | None
    unmeasured: list[str]
    reason: str | None
    more_problems: NotRequired[int | None]  # that would probably tell, if the differences are as they seem
    tied: NotRequired[bool]  # exactly, with the best baseline


class TrainingSpread(TypedDict, total=False):
    training_sd: list[float | None]  # on a test set: how far the luck of training moves each kind of AUC


class CurvePoint(Aucs):
    problems: int  # that trained it


class Assessment(Aucs, CalibrationMetrics, TrainingSpread):
    unscored: int
    baselines: dict[str, Baseline]
    verdict: Verdict
    within_problem_verdict: Verdict


class StackedAssessment(Assessment):
    with_self_consistency: Baseline  # the AUCs of one model over both, and their lead over self-consistency alone


class Evaluation(SetCounts, Assessment):
    differences: NotRequired[list[str]]  # from how the first training store was made
    stacked: NotRequired[StackedAssessment]
    learning_curve: NotRequired[list[CurvePoint]]


class StackMember(StoredFeature):
    coefficient: float


class StackResults(TypedDict):
    uses_activations: bool
    folds_with_activations: int
    untested: str | None  # why activations had no chance to get in
    members: list[StackMember]


class SetAucs(Aucs, TrainingSpread):
    traces: int


class FeatureAucs(StoredFeature):
    sets: dict[str, SetAucs]


class SweptFeature(FeatureAucs):
    competes: bool
    undefined_traces: int
    constant_within_problems: bool


class SelectionResults(TypedDict):
    criterion: str
    reason: str
    C: float | None
    constant_within_problems: bool
    by_fold: list[StoredFeature]


class CrossPlace(TypedDict):
    train: str
    test: str
    selected: StoredFeature | None  # by the training store alone
    shared_problems: int  # each is scored by the fold's model that never saw it


class CrossCell(CrossPlace, Aucs):
    pass


class StudyResults(TypedDict):
    label: NotRequired[ProbedLabel | None]  # None for correctness
    selected: StoredFeature
    selection: SelectionResults
    evaluations: list[Evaluation]  # of the training set, held out, and then of each test set
    training_sets: list[Evaluation]
    signals: list[FeatureAucs]
    features: list[SweptFeature]
    stack: NotRequired[StackResults]
    cross: NotRequired[list[CrossCell]]


class TokensSeen(SetAucs, CalibrationMetrics):
    tokens: int
    right: int


class PartialSet(TypedDict):
    name: str
    reason: str | None
    by_tokens: list[TokensSeen]


class PartialResults(TypedDict):
    signal: NotRequired[str]  # the feature is named only if there are sets
    layer: NotRequired[int | None]
    pool: NotRequired[str | None]
    reason: str | None
    sets: list[PartialSet]


class LiveResults(TypedDict):
    selected: StoredFeature
    partial: PartialResults


def as_feature(signal: str, layer: int | None, pool: str | None) -> StoredFeature:
    return {"signal": signal, "layer": layer, "pool": pool}
