"""What `solve` and `steer` share: a set's problems, asked as the probe's traces were, and their graded samples."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import chain, islice

from probekit.core import VERSION
from probekit.core.cache import Cache
from probekit.core.job import complete
from probekit.data.grading.accuracy import are_right
from probekit.data.grading.grader import Grader
from probekit.data.options import joined_names
from probekit.data.problems import Problem
from probekit.data.trace_files import read_traces
from probekit.data.traces import Trace
from probekit.engines.graders import JUDGE_REPLIES, open_grader
from probekit.engines.job import GenerationJob
from probekit.engines.options import ServerOptions
from probekit.engines.registry import open_engine
from probekit.inference.held_out import ProblemSet
from probekit.inference.monitoring.checks import (
    generation_like,
    loading_like,
    open_probed_model,
    prefer_set_systems,
    require_as_trained,
    require_same_weights,
)
from probekit.inference.options import ProblemOptions
from probekit.probes.saved import Probe
from probekit.store.results import SAMPLES, Provenance, ResultsJob

_GRADED_AT_ONCE = 128


class ProblemJob(ResultsJob):
    recorded: Sequence[str]  # the options that go into the results

    def __init__(self, options: ProblemOptions, probe: Probe | None) -> None:
        super().__init__(options.out)
        self._given, self._probe = options, probe
        generation = generation_like(probe, options.sampling, options.samples)
        self._seed = generation.seed
        self._set = ProblemSet(options.problems, options.sets, self._seed, probe)
        self._generation = prefer_set_systems(generation, options.sampling.prompting, self._set.problems)
        loading, remote = options.loading, ServerOptions.of(options.keywords())
        replies, templates = self.out / JUDGE_REPLIES, options.sampling.mode.templates
        self._grader = open_grader(options.grading, replies, templates, loading.device, loading.dtype, remote)
        self._model = open_probed_model(loading, probe) if probe else None  # the one that the probe reads
        self._engine = open_engine(options, loading_like(probe, loading), self._model)

    def prepare(self) -> None:
        if self._probe and self._model:
            self._note_all(require_same_weights(self._probe, self._model, self._model.weight_settings))

    def close(self) -> None:
        self._grader.unload()
        self._engine.close()

    @cached_property
    def _cache(self) -> Cache:
        """Of what the model works out from finished samples."""
        return Cache(self.out / SAMPLES / ".cache")

    def _require_as_trained(self, problems: Sequence[Problem]) -> None:
        if self._probe and self._model:
            self._note_all(require_as_trained(self._probe, self._model, self._generation, problems))

    def _note_all(self, notes: Iterable[str]) -> None:
        for note in notes:
            self.note(note)

    def _note_any(self, count: int, what: str) -> None:
        if count:
            self.note(f"{count} {what}")

    def _provenance(self, model: str, **more: object) -> Provenance:
        """For when all is graded, since it takes over the grader's notes."""
        self.notes += self._grader.notes
        more |= {"problems": joined_names(self._given.problems), "grader": self._grader.name}
        options = self._given.recorded(self.recorded) | more | {"sampling": asdict(self._generation)}
        return {"probekit": VERSION, "model": model, "options": options}


def graded_samples(
    jobs: Sequence[GenerationJob], names: Collection[str], grader: Grader
) -> Iterator[tuple[list[Trace], list[bool | None]]]:
    """Draw those of the named samples that the jobs' files lack. Then give all of them in batches, with their labels.

    They are read as they are asked for, since they may not fit in memory.
    """
    files = [complete(job.only(names)) for job in jobs]
    traces = (trace for trace in chain.from_iterable(map(read_traces, files)) if trace.id in names)
    batches = iter(lambda: list(islice(traces, _GRADED_AT_ONCE)), [])
    return ((batch, are_right(batch, grader)) for batch in batches)
