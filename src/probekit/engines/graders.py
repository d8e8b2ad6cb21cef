"""The grader that some options describe. Only a judge needs torch."""

from pathlib import Path
from typing import TYPE_CHECKING

from probekit.data.grading.fallback import FallbackGrader
from probekit.data.grading.function import FunctionGrader
from probekit.data.grading.grader import Grader
from probekit.data.grading.options import GRADERS, JUDGE, GraderOptions
from probekit.data.grading.rules import RuleGrader
from probekit.data.prompts import Templates
from probekit.engines.options import ServerOptions
from probekit.models.options import ModelOptions

if TYPE_CHECKING:
    from probekit.engines.interface import Generator

JUDGE_REPLIES = ".judge.jsonl"


def open_grader(
    options: GraderOptions,
    replies: Path,
    templates: Path | None = None,
    device: str = "auto",
    dtype: str = "auto",
    remote: ServerOptions = ServerOptions(),
    judge: "Generator | None" = None,
) -> Grader:
    """It loads no weights. The other arguments are for a judge, whose replies are kept in `replies`.

    `judge` is its generator, if the job already has one.
    """
    if not options.judging.judge:
        return _without_judge(options)
    from probekit.engines.generators import second_generator
    from probekit.engines.judge import JudgeGrader

    loading = ModelOptions(model=options.judging.judge, device=device, dtype=dtype)
    generator = judge or second_generator(options.judging.names, loading, None, remote)
    assert generator
    judging = JudgeGrader(generator, Templates(templates), replies, options.judging.constrain)
    return judging if options.grader == JUDGE else FallbackGrader(_without_judge(options), judging)


def _without_judge(options: GraderOptions) -> Grader:
    if options.grader in GRADERS:
        return RuleGrader(options.grader, options.tolerance)
    return FunctionGrader(options.grader)
