"""The grader that some options describe. Only a judge needs torch."""

from pathlib import Path
from typing import TYPE_CHECKING

from probekit.data.grading.function import FunctionGrader
from probekit.data.grading.grader import FallbackGrader, Grader
from probekit.data.grading.options import GRADERS, JUDGE, GraderOptions
from probekit.data.grading.rules import RuleGrader
from probekit.data.prompts import Templates
from probekit.engines.options import ServerOptions
from probekit.models.options import ModelOptions

if TYPE_CHECKING:
    from probekit.engines.engine import Engine

JUDGE_REPLIES = ".judge.jsonl"


def open_grader(
    options: GraderOptions,
    replies: Path,
    templates: Path | None = None,
    device: str = "auto",
    dtype: str = "auto",
    remote: ServerOptions = ServerOptions(),
    judge: "Engine | None" = None,
) -> Grader:
    """It loads no weights. The other arguments are for a judge, whose replies are kept in `replies`.

    `judge` is its engine, if the job already has one.
    """
    if not options.judging.judge:
        return _without_judge(options)
    from probekit.engines.judge import JudgeGrader
    from probekit.engines.registry import open_second_engine

    loading = ModelOptions(model=options.judging.judge, device=device, dtype=dtype)
    engine = judge or open_second_engine(options.judging.names, loading, None, remote)
    assert engine
    judging = JudgeGrader(engine, Templates(templates), replies, options.judging.constrain)
    return judging if options.grader == JUDGE else FallbackGrader(_without_judge(options), judging)


def _without_judge(options: GraderOptions) -> Grader:
    if options.grader in GRADERS:
        return RuleGrader(options.grader, options.tolerance)
    return FunctionGrader(options.grader)
