"""What `eval` stores in `results.json`."""

from typing import Any, Literal, NotRequired, TypedDict

from probekit.core.stats.shares import Metric
from probekit.papers.replies import ReplyCounts
from probekit.probes.analysis.results import ConfidenceResults

CONSTRAINED = " (constrained)"  # in a model's name


class ParsingCounts(ReplyCounts):
    cut_off: int
    too_long: int
    examples: list[str]  # of replies that could not be parsed


class Confusion(TypedDict):
    classes: list[str]
    counts: list[list[int]]  # [actual][said]
    unparsed: list[int]


class RatingLength(TypedDict):
    rating: int
    problems: int
    mean: float  # words
    deviation: float
    left_out: bool


class EvalDetails(TypedDict, total=False):
    solutions: Literal["reference", "own"]
    confusion: Confusion
    lengths: list[RatingLength]
    confidence: ConfidenceResults


class EvalScores(EvalDetails):
    reason: str | None  # why nothing could be scored
    items: int
    headline: list[str]  # the names of the main metrics
    metrics: dict[str, Metric]
    replies: dict[str, ParsingCounts]  # by kind
    notes: list[str]


class Grading(TypedDict):
    grader: str
    tolerance: float | None
    judge: str | None
    identity: str


class EvalRun(EvalScores):
    """One test of one model."""

    records: str  # the path of its items
    set: str
    problems: int
    problems_digest: str  # of their ids
    content_digest: NotRequired[str]  # of all that they hold
    model_digest: NotRequired[str]  # of its weights, or its name on a server
    rivals_digest: NotRequired[str]  # of the replies that a win rate is against
    grading: NotRequired[Grading]  # if the test grades solutions
    judge: str | None
    sampling: dict[str, Any]


class ModelPair(TypedDict):
    """One model's metrics in a test minus another's, problem by problem."""

    model: str
    minus: str
    metrics: dict[str, Metric]


class EvalResults(TypedDict):
    probekit: str
    models: dict[str, dict[str, EvalRun]]  # by model, and then by test
    pairs: NotRequired[list[ModelPair]]  # in `accuracy`
    judged_pairs: NotRequired[dict[str, list[ModelPair]]]  # by test, in those that need a judge
