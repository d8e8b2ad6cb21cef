"""`grade`, with whichever grader its options name."""

from contextlib import AbstractContextManager, nullcontext

from probekit.api.pipeline.options import GradeOptions
from probekit.data.grading.job import GradeJob
from probekit.engines.graders import JUDGE_REPLIES, open_grader


def open_grade(options: GradeOptions) -> AbstractContextManager[GradeJob]:
    replies = options.out.with_name(f".{options.out.stem}{JUDGE_REPLIES}")
    grader = open_grader(options.grading, replies, options.templates, options.device, options.dtype)
    return nullcontext(GradeJob(options.source, options.out, grader))
