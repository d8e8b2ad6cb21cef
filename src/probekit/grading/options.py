"""The options of `grade`."""

from pathlib import Path

from probekit.core.options import Options, option
from probekit.data.options import TraceOptions

GRADERS = ("auto", "math", "choice", "exact")


class GradeOptions(Options):
    """Label each trace right or wrong."""

    source: TraceOptions
    out: Path = option("the JSONL file of labelled traces")
    grader: str = option("auto uses choice for multiple choice, and math otherwise", "auto", choices=GRADERS)
