"""What the options of `solve` and `steer` have in common."""

from pathlib import Path

from probekit.core.options import Options, option
from probekit.data.grading.options import GraderOptions
from probekit.data.memory import MemoryTable
from probekit.data.options import SETS, SetOptions
from probekit.inference.monitoring.options import ProbeSamplingOptions
from probekit.models.options import ModelOptions


class ProblemOptions(Options):
    problems: tuple[str | MemoryTable, ...] = option(SETS, positional=True)
    out: Path = option("the folder for the samples, the results and the report")
    samples: int = option("responses for each problem", 1, least=1)
    sets: SetOptions
    loading: ModelOptions
    sampling: ProbeSamplingOptions
    grading: GraderOptions
