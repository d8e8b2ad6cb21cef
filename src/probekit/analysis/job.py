"""`compare`: runs side by side."""

from probekit.analysis.comparison import compare_runs
from probekit.analysis.options import CompareOptions
from probekit.core.job import ResultsJob
from probekit.core.results import COMPARISON
from probekit.data.sets import set_names


class CompareJob(ResultsJob):
    name, kind = "compare", COMPARISON

    def __init__(self, options: CompareOptions) -> None:
        super().__init__(options.out)
        names = set_names([folder.resolve() for folder in options.folders])
        # Here, because only comparing the runs shows whether they can be compared.
        self._comparison = compare_runs(dict(zip(names, options.folders, strict=True)), options.seed)

    def run(self) -> None:
        self.save(self._comparison)
