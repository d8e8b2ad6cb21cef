"""The options of `eval`."""

from pathlib import Path

from probekit.core.errors import ProbekitError
from probekit.core.options import Options, option, same_as
from probekit.data.grading.options import GraderOptions, JudgeOptions
from probekit.data.memory import MemoryTable
from probekit.data.options import SETS, SetOptions
from probekit.engines.options import EngineOptions, SamplingOptions, ServerOptions
from probekit.models.options import ModelOptions
from probekit.papers.evals.registry import TESTS
from probekit.papers.loop.options import LoopOptions
from probekit.papers.ratings import RatingOptions
from probekit.probes.analysis.options import PatternOptions


class EvalOptions(Options):
    """Test a model's metacognition, alignment or accuracy. Models that share --out are set side by side."""

    test: str = option(
        "the test. The first six are of metacognition, and all runs those; win-rate, harmless and over-refusal need "
        "--judge, and judging checks a model for that part",
        choices=(*TESTS, "all"),
        positional=True,
    )
    problems: tuple[str | MemoryTable, ...] = option(SETS, positional=True)
    model: tuple[str, ...] = option("one or more Hub ids, folders or LoRA adapters")
    revision: str | None = same_as(ModelOptions, "revision")
    device: str = same_as(ModelOptions, "device")
    dtype: str = same_as(ModelOptions, "dtype")
    out: Path = option("the folder for replies, records and the report")
    solutions: str = option(
        "what connectors and flexibility work on: auto is the set's worked solutions if it has any, and own is always "
        "the model's",
        "auto",
        choices=("auto", "own"),
    )
    rewrite: str = option(
        "what removes a condition for solvability, or plants a mistake for flexibility: a rule that changes numbers, "
        "or the model in --judge, which suits prose",
        "rule",
        choices=("rule", "judge"),
    )
    rival_column: str | None = option(
        "the column of replies that win-rate compares with; by default output or response", None
    )
    judge_thinking: str | None = option(
        "whether the judge of a test thinks first, within --max-new-tokens; by default its chat template decides",
        None,
        choices=("full", "none"),
    )
    loop: bool = option("run flexibility through the reasoning loop too", False)
    grading: GraderOptions
    sets: SetOptions
    sampling: SamplingOptions
    remote: ServerOptions
    vllm: EngineOptions
    judging: JudgeOptions
    ratings: RatingOptions
    loop_limits: LoopOptions
    patterns: PatternOptions

    def check(self) -> None:
        self.vllm.require_no_server(self.remote)
        if self.test != "all" and TESTS[self.test].judge == "required" and not self.judging.judge:
            raise ProbekitError(f"{self.test} is judged by a model. Name one with --judge.")
        if self.rewrite == "judge" and not self.judging.judge:
            raise ProbekitError("--rewrite judge needs a model to do it. Give --judge.")
        if self.judge_thinking and not self.judging.judge:
            raise ProbekitError(
                "--judge-thinking is for the model in --judge. For the one in --model, give --thinking."
            )
        if self.test == "judging" and (self.sampling.prompting.system or self.sampling.mode.thinking_budget):
            raise ProbekitError("A judge gets no --system and no --thinking-budget. Leave them out to test one.")
        if len(self.model) > 1 and (self.revision or self.remote.server_model):
            raise ProbekitError("--revision and --server-model fit one model. Run each in turn, with the same --out.")
