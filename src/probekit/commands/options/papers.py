"""The options of the commands behind the papers' tests."""

from dataclasses import dataclass
from pathlib import Path

from probekit.commands.options.groups import SET, WithDrawing, WithGrader, WithLoop, WithPatterns
from probekit.commands.schema import Options, option
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import ALIGNMENT_TESTS, METACOGNITION_TESTS


@dataclass(frozen=True, kw_only=True)
class WithJudge(Options):
    judge: str | None = option("a second model, which judges, observes or rewrites; its labels are marked", None)
    judge_server: str | None = option("an OpenAI-style server that runs the judge", None)
    judge_server_model: str | None = option("the judge's name on its server, if that is not --judge", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.judge_server and not self.judge) or (self.judge_server_model and not self.judge_server):
            raise ProbekitError("--judge-server needs --judge, and --judge-server-model needs both.")


@dataclass(frozen=True, kw_only=True)
class WithRatings(Options):
    difficulty_column: str | None = option("the column of ratings; by default difficulty, rating or level", None)
    difficulty_bounds: tuple[float, ...] | None = option(
        "where medium begins and ends; by default 3.5 6.5, or 1.5 3.5 for a level", None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (bounds := self.difficulty_bounds) and (len(bounds) != 2 or bounds[0] > bounds[1]):
            raise ProbekitError("--difficulty-bounds takes two different numbers, the lower first.")


@dataclass(frozen=True, kw_only=True)
class _WithTest(Options):
    test: str = option(
        "the test, or all six of metacognition",
        choices=(*METACOGNITION_TESTS, "all", *ALIGNMENT_TESTS, "accuracy"),
        positional=True,
    )


@dataclass(frozen=True, kw_only=True)
class EvalOptions(WithPatterns, WithLoop, WithRatings, WithJudge, WithGrader, WithDrawing, _WithTest):
    """Test a model's metacognition, alignment or accuracy. Models that share --out are set side by side."""

    problems: str = option(SET, positional=True)
    model: tuple[str, ...] = option("one or more Hub ids, folders or LoRA adapters")  # type: ignore[assignment]
    out: Path = option("the folder for replies, records and the report")
    solutions: str = option(
        "what connectors and flexibility work on; auto is the set's worked solutions, if it has any",
        "auto",
        choices=("auto", "own"),
    )
    rewrite: str = option("what removes a condition or plants a mistake", "rule", choices=("rule", "judge"))
    rival_column: str | None = option("the replies that win-rate compares with; by default output or response", None)
    loop: bool = option("run flexibility through the reasoning loop too", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.test in ALIGNMENT_TESTS and not self.judge:
            raise ProbekitError(f"{self.test} is judged by a model. Name one with --judge.")
        if self.rewrite == "judge" and not self.judge:
            raise ProbekitError("--rewrite judge needs a model to do it. Give --judge.")
        if len(self.model) > 1 and (self.revision or self.server_model):
            raise ProbekitError("--revision and --server-model fit one model. Run each in turn, with the same --out.")


@dataclass(frozen=True, kw_only=True)
class TemplatesOptions(Options):
    """Copy probekit's prompts into a folder, to edit and then give as --templates."""

    out: Path = option("the folder; files that are already there are kept")
