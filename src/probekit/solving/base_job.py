"""What the two ways to `solve` share."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict

from probekit.core import VERSION
from probekit.core.job import ResultsJob
from probekit.core.results import SOLVE
from probekit.data.sets import load_problems
from probekit.monitoring.checks import generation_like, load_live_probe
from probekit.probing.results import as_feature
from probekit.solving.loop import Attempt
from probekit.solving.options import SolveOptions
from probekit.solving.results import SolveHeader
from probekit.solving.voting import Decision


class SolveJob(ResultsJob):
    name, kind = "solve", SOLVE

    def __init__(self, options: SolveOptions) -> None:
        super().__init__(options.out)
        self._options, self._probe = options, load_live_probe(options.probe) if options.probe else None
        self._generation = generation_like(self._probe, options.sampling, options.samples)
        self._problems = load_problems(options.problems, options.sets, self._generation.seed)

    def _header(
        self, model: str, recorded: Iterable[str], answers: Sequence[Attempt | Decision], **more: object
    ) -> SolveHeader:
        """The first keys of the results."""
        probe = self._probe
        return {
            "probekit": VERSION,
            "model": model,
            "probe": as_feature(probe.signal, probe.layer, probe.pool) if probe else None,
            "options": self._options.recorded(recorded) | more | {"sampling": asdict(self._generation)},
            "problems": len(self._problems),
            "graded": sum(bool(problem.answer) for problem in self._problems),
            "answered": sum(each.answer is not None for each in answers),
            "tokens": sum(each.tokens for each in answers),
        }
