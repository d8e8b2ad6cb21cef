"""The resumable files of monitored samples behind `solve`, and the little that a vote needs of each."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from probekit.core.job import complete
from probekit.core.resources import ResourceEstimate
from probekit.data.problems import Problem
from probekit.data.traces import Trace, read_traces
from probekit.generation.job import GenerationJob
from probekit.generation.requests import GenerationConfig, sample_name
from probekit.grading.grader import is_right, read_answer
from probekit.models.model import Model
from probekit.monitoring.generator import EarlyStop, MonitoredGenerator, crossing
from probekit.probing.saved import Probe
from probekit.solving.stopping import THRESHOLDS
from probekit.solving.voting import Sample, group_answers, trace_confidence


@dataclass(frozen=True)
class SampleConfig:
    model: Model
    probe: Probe | None
    generation: GenerationConfig
    batch_size: int | None
    grader: str
    confidence_measure: str
    confidence_window: int


class SampleFile:
    """Making one checks the prompts and the file, and loads no weights."""

    def __init__(
        self, setup: SampleConfig, problems: Sequence[Problem], path: Path, cut: EarlyStop | None = None
    ) -> None:
        self._setup, self._problems, self.path = setup, problems, path
        self._generator = MonitoredGenerator(setup.model, setup.probe, setup.batch_size, cut)
        self._job = GenerationJob(self._generator, problems, path, setup.generation)
        self.samples: dict[str, Sample] = {}  # by name, not yet grouped
        self.undecided: set[str] = set()

    def names(self, problem: Problem, count: int | None = None) -> list[str]:
        return [sample_name(problem, sample) for sample in range(count or self._setup.generation.samples)]

    def estimate(self, problems: Sequence[Problem]) -> ResourceEstimate:
        estimate = self._job.only({name for problem in problems for name in self.names(problem)}).estimate()
        return replace(estimate, disk=estimate.disk * 7 // 3)  # a token has a score and a confidence too

    def with_cut(self, cut: EarlyStop) -> "SampleFile":
        return SampleFile(
            self._setup, self._problems, self.path.with_stem(f"{self.path.stem}-{cut.rule}-{cut.threshold:g}"), cut
        )

    def draw(self, problems: Sequence[Problem], count: int | None = None) -> list[list[Sample]]:
        """The first samples of each problem, or all of them."""
        names = [self.names(problem, count) for problem in problems]
        self._fill({name for each in names for name in each})
        return [grouped([self.samples[name] for name in each]) for each in names]

    def closed_early(self, threshold: float, counts: dict[str, int]) -> dict[str, Sample]:
        """These samples, had their thinking been closed after so many tokens. That has to be tried to be known."""
        other = self.with_cut(EarlyStop("think", threshold))
        for trace in read_traces(self.path):
            if trace.id in counts:
                other._generator.openings[trace.id] = (trace.response_token_ids or [])[: counts[trace.id]]
        other._fill(counts.keys())
        return other.samples

    def _fill(self, names: Collection[str]) -> None:
        if missing := {name for name in names if name not in self.samples}:
            complete(self._job.only(missing))
            self.samples |= {trace.id: self._sample(trace) for trace in read_traces(self.path) if trace.id in missing}

    def _sample(self, trace: Trace) -> Sample:
        setup, extra = self._setup, trace.extra
        answer = read_answer(trace, setup.grader)
        right = bool(trace.answer) and is_right(trace, trace, setup.grader)
        if right is None:
            self.undecided.add(trace.id)
        scores = np.array(extra.get("scores", [])[:-1], dtype=float)
        thinking = extra.get("thinking_tokens", ())
        room = self._generator.room_to_close(len(trace.prompt_token_ids or ()), setup.generation.sampling)
        crossings = {
            (rule, threshold): count
            for rule in ("abandon", "think")
            for threshold in THRESHOLDS[rule]
            if (count := crossing(rule, threshold, scores, thinking, room))
        }
        confidence = trace_confidence(extra["confidences"], setup.confidence_measure, setup.confidence_window)
        return Sample(answer, None, bool(right), len(extra["confidences"]), extra.get("score"), confidence, crossings)


def grouped(samples: Sequence[Sample]) -> list[Sample]:
    groups = group_answers([sample.answer for sample in samples])
    return [replace(sample, group=group) for sample, group in zip(samples, groups, strict=True)]
