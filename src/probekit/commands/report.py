"""`report`: results to figures and a page."""

from pathlib import Path

from probekit.commands.options import ReportOptions
from probekit.commands.schema import command
from probekit.reporting.report import write_report


@command(ReportOptions)
def report(options: ReportOptions) -> Path:
    """Write `report.html` and `figures/` from a folder's result files alone, and return the page's path."""
    return write_report(options.folder)
