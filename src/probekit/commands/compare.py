"""`compare`: runs side by side."""

from typing import Any

from probekit.analysis.comparison import compare_runs
from probekit.commands.options import CompareOptions
from probekit.commands.report import report
from probekit.commands.schema import command
from probekit.core.errors import ProbekitError
from probekit.core.results import COMPARISON, earlier_results, write_results, writing_results
from probekit.data.sets import set_names
from probekit.reporting.summary import Results


@command(CompareOptions)
def compare(options: CompareOptions) -> dict[str, Any]:
    """Give paired differences in AUC, by layer, between the first run and each of the others.

    Writes `results.json`, `report.html` and `figures/` in `out`, and returns the results.
    """
    if len(options.folders) < 2:
        raise ProbekitError("There is only one run to compare. Give the folders of at least two.")
    earlier_results(options.out, COMPARISON)
    names = set_names([str(folder.resolve()) for folder in options.folders])
    figures = compare_runs(dict(zip(names, options.folders, strict=True)), options.seed)
    with writing_results(options.out, COMPARISON):
        results = write_results(options.out, COMPARISON, figures)
    report(options.out)
    return Results(results, options.out)
