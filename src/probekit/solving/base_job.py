"""What the two ways to `solve` share."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from probekit.core import VERSION
from probekit.core.job import ResultsJob
from probekit.core.results import SOLVE
from probekit.data.sets import load_problems
from probekit.monitoring.checks import generation_like, load_live_probe
from probekit.solving.options import SolveOptions


class SolveJob(ResultsJob):
    name, kind = "solve", SOLVE

    def __init__(self, options: SolveOptions) -> None:
        super().__init__(options.out)
        self._options, self._probe = options, load_live_probe(options.probe) if options.probe else None
        self._generation = generation_like(self._probe, options.sampling, options.samples)
        self._problems = load_problems(options.problems, options.sets, self._generation.seed)

    def _header(self, model: str, recorded: Iterable[str], **more: object) -> dict[str, Any]:
        """The first keys of the results."""
        probe = self._probe
        return {
            "probekit": VERSION,
            "model": model,
            "probe": probe and {"signal": probe.signal, "layer": probe.layer, "pool": probe.pool},
            "options": self._options.recorded(recorded) | more | {"sampling": asdict(self._generation)},
            "problems": len(self._problems),
        }
