"""The options of `report`."""

from pathlib import Path

from probekit.core.options import Options, option, same_as
from probekit.pipeline.options import RunOptions


class ReportOptions(Options):
    """Draw the figures and the HTML page."""

    folder: Path = option(
        "a folder that `probe`, `run`, `compare`, `solve`, `steer`, `eval` or `train` wrote", positional=True
    )
    skip_embeddings: bool = same_as(RunOptions, "skip_embeddings")
