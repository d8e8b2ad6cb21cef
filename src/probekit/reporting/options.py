"""The options of `report`."""

from pathlib import Path

from probekit.core.options import Options, option


class ReportOptions(Options):
    """Draw the figures and the HTML page."""

    folder: Path = option("a folder that `probe`, `run`, `compare`, `solve`, `eval` or `train` wrote", positional=True)
