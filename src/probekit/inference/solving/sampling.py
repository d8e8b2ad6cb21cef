"""The resumable files of monitored samples behind a vote, drawn in full or under a stopping rule."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from probekit.core.errors import ProbekitError
from probekit.core.resources import ResourceEstimate
from probekit.core.vocabulary import CONFIDENCE_STRATEGIES
from probekit.data.grading.grader import Grader
from probekit.data.problems import Problem
from probekit.data.traces import Trace
from probekit.engines.engine import Engine
from probekit.engines.job import GenerationJob
from probekit.engines.requests import GenerationConfig, sample_name
from probekit.inference.monitoring.observer import ProbeObserver
from probekit.inference.monitoring.tracker import EarlyStop
from probekit.inference.problem_job import graded_samples
from probekit.inference.solving.options import SolveOptions
from probekit.inference.solving.stopping import THRESHOLDS, is_settled
from probekit.inference.solving.voting import Sample, Strategy, grouped, trace_confidence
from probekit.probes.analysis.confidence import is_enough
from probekit.probes.saved import Probe


@dataclass
class SampleFile:
    """Making one checks the prompts and the file, and loads no weights."""

    options: SolveOptions
    grader: Grader
    engine: Engine
    probe: Probe | None
    generation: GenerationConfig
    problems: Sequence[Problem]
    path: Path
    cut: EarlyStop | None = None

    def __post_init__(self) -> None:
        observed = self.engine.with_observer(ProbeObserver(self.probe, self.engine.checkpoint, self.cut))
        self._job = GenerationJob(observed, self.problems, self.path, self.generation, skips_refused=True)
        self.samples: dict[str, Sample] = {}  # by name, not yet grouped

    @property
    def refused(self) -> Collection[str]:
        return self._job.refused

    def names(self, problem: Problem, count: int | None = None) -> list[str]:
        return [sample_name(problem, sample) for sample in range(count or self.generation.samples)]

    def served(self, problems: Sequence[Problem]) -> list[Problem]:
        """Those of which no sample was refused. The vote of any other is of fewer samples than it claims."""
        return [problem for problem in problems if not any(name in self.refused for name in self.names(problem))]

    def unjudged(self, problems: Sequence[Problem]) -> int:
        drawn = (self.samples.get(name) for problem in problems for name in self.names(problem))
        return sum(sample is not None and sample.right is None for sample in drawn)

    def estimate(self, problems: Sequence[Problem]) -> ResourceEstimate:
        estimate = self._job.only({name for problem in problems for name in self.names(problem)}).estimate()
        return replace(estimate, disk=estimate.disk * 7 // 3)  # a token has a score and a confidence too

    def with_cut(self, rule: str, threshold: float) -> "SampleFile":
        path = self.path.with_stem(f"{self.path.stem}-{rule}-{threshold:g}")
        return replace(self, path=path, cut=EarlyStop(rule, threshold))

    def draw(self, problems: Sequence[Problem], count: int | None = None) -> list[list[Sample]]:
        """The first samples of each problem, or all of them."""
        names = [self.names(problem, count) for problem in problems]
        self._fill({name for each in names for name in each})
        return [grouped([self.samples[name] for name in each]) for each in names]

    def draw_until_settled(self, problems: Sequence[Problem], strategy: Strategy, lead: float) -> list[list[Sample]]:
        """In rounds of one sample for each open problem, so that batches stay wide."""
        samples: dict[int, list[Sample]] = {}
        going, count = list(range(len(problems))), 0
        while going:
            count += 1
            samples |= zip(going, self.draw([problems[index] for index in going], count), strict=True)
            going = [i for i in going if not is_settled(strategy(samples[i]), strategy, lead, self.options.samples)]
        return list(samples.values())

    def _fill(self, names: Collection[str]) -> None:
        missing = {name for name in names if name not in self.samples}
        if not missing:
            return
        for traces, labels in graded_samples([self._job], missing, self.grader):
            self.samples |= {trace.id: self._sample(trace, label) for trace, label in zip(traces, labels, strict=True)}
        self.samples |= dict.fromkeys(missing.intersection(self.refused), Sample(None, None, None, 0))

    def _sample(self, trace: Trace, right: bool | None) -> Sample:
        options, extra = self.options, trace.extra
        answer = self.grader.answer(trace)
        tokens, confidence = len(trace.response_token_ids or ()), None
        known = [each for each in extra.get("confidences", ()) if each is not None]
        if not tokens or is_enough(len(known), tokens):
            confidence = trace_confidence(known, options.confidence_measure, options.confidence_window)
        if answer and confidence is None and options.strategy in CONFIDENCE_STRATEGIES:
            raise ProbekitError(
                f"{options.strategy} needs each token's top 20 raw log-probabilities, and the server did not give "
                f"them for {trace.id}. Choose another --strategy, or give --probe, which reads them here."
            )
        crossings = self._crossings(trace) if options.risk else {}
        score = None if self.probe and self.probe.guarantee else extra.get("score")  # that is not of correctness
        tokens += extra.get("discarded_tokens", 0)
        return Sample(answer, None, right, tokens, score, confidence, crossings, trace.cut_off)

    def _crossings(self, trace: Trace) -> dict[tuple[str, float], int]:
        scores = np.array(trace.extra.get("scores", [])[:-1], dtype=float)
        counts = {("abandon", at): EarlyStop("abandon", at).crossing(scores) for at in THRESHOLDS["abandon"]}
        return {stop: count for stop, count in counts.items() if count}
