"""The options of `report`."""

from pathlib import Path

from probekit.core.options import Options, option


class ReportOptions(Options):
    """Draw the figures and the HTML page."""

    folder: Path = option(
        "a folder that `probe`, `run`, `compare`, `solve`, `steer`, `eval` or `train` wrote", positional=True
    )
    skip_embeddings: bool = option(
        "leave out the t-SNE and UMAP pictures, which take about ten seconds for each signal", False
    )
