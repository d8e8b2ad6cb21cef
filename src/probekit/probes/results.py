"""What a study of probes stores in `results.json`."""

from typing import Any, Literal, NotRequired, TypedDict

FOLDS = 5
UNIT = "unit"  # the key that only a study of steps or tokens has
NO_RESPONSES = "the questions have no responses"
SINGLE_SAMPLES, MOSTLY_SINGLE = "no problem has several samples", "most traces are their problem's only sample"
COMBINED, SELF_CONSISTENCY, USER_SCORE = "combined", "self_consistency", "own:"  # baselines; the last is a prefix
P_TRUE, EMBEDDING, OTHER_MODEL = "p_true", "embedding", "other_model"  # the controls
Metrics = dict[str, Any]  # the target's own, as `stored` writes them, with any counts, baselines and verdicts


class StoredFeature(TypedDict):
    signal: str
    layer: int | None
    pool: str | None


class ProbedLabel(TypedDict):
    column: str
    positive: list[str]
    kind: NotRequired[str]  # number or classes; absent for two classes
    unit: NotRequired[str]  # step or token; absent for a trace


class Verdict(TypedDict):
    outcome: Literal["better", "worse", "can't tell", "undefined"]
    best_baseline: str | None
    unmeasured: list[str]
    reason: str | None
    more_problems: NotRequired[int | None]  # that would probably tell, if the differences are as they seem
    tied: NotRequired[bool]  # exactly, with the best baseline


class StackMember(StoredFeature):
    coefficient: float


class StackResults(TypedDict):
    uses_activations: bool
    folds_with_activations: int
    untested: str | None  # why activations had no chance to get in
    members: list[StackMember]
    trust: NotRequired[dict[str, float]]  # by test set: its own mean share in the scores, beside the fallback's


class FeatureMetrics(StoredFeature):
    sets: dict[str, Metrics]


class SweptFeature(FeatureMetrics):
    competes: bool
    undefined_traces: int
    constant_within_problems: bool


class SelectionResults(TypedDict):
    criterion: str
    reason: str
    C: float | None
    constant_within_problems: bool
    by_fold: list[StoredFeature]


class StudyResults(TypedDict):
    label: ProbedLabel | None  # None for correctness
    selected: StoredFeature
    evaluations: list[Metrics]  # of the training set, held out, and then of each test set
    training_sets: list[Metrics]
    signals: list[FeatureMetrics]
    features: list[SweptFeature]
    cross: NotRequired[list[Metrics]]
    # Two classes have the first two of these, and any other target the last two.
    selection: NotRequired[SelectionResults]
    stack: NotRequired[StackResults]
    target: NotRequired[str]
    classes: NotRequired[list[str]]


class PartialSet(TypedDict):
    name: str
    reason: str | None
    by_tokens: list[Metrics]


class PartialResults(TypedDict):
    signal: NotRequired[str]  # the feature is named only if there are sets
    layer: NotRequired[int | None]
    pool: NotRequired[str | None]
    reason: str | None
    sets: list[PartialSet]


class LiveResults(TypedDict):
    selected: StoredFeature
    partial: PartialResults


def runs_live(pool: str | None) -> bool:
    """Whether a feature can be read as the model writes. One with no pool, such as `ig`, needs the whole response."""
    return pool is not None


def as_feature(signal: str, layer: int | None, pool: str | None) -> StoredFeature:
    return {"signal": signal, "layer": layer, "pool": pool}
