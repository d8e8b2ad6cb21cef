"""`run`: every stage in turn."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Self

from probekit.api.pipeline.exit import ExitJob
from probekit.api.pipeline.given import GivenRunJob
from probekit.api.pipeline.options import RunOptions
from probekit.api.pipeline.probe import ProbeJob
from probekit.core.console import say
from probekit.core.errors import ProbekitError
from probekit.core.job import complete, execute
from probekit.core.resources import ResourceEstimate
from probekit.data.grading.job import IncrementalGradeJob
from probekit.data.options import TraceOptions
from probekit.data.overlap import Copies
from probekit.data.problems import Problem
from probekit.data.sets import load_problems, load_prompts, set_names
from probekit.data.steps import BLANK_LINE
from probekit.engines.graders import JUDGE_REPLIES, open_grader
from probekit.engines.job import GenerationJob
from probekit.engines.kinds.vllm import with_vllm_dtype
from probekit.engines.registry import open_engine
from probekit.engines.requests import GenerationConfig
from probekit.models.extraction.estimate import Workload, estimate_extraction
from probekit.models.extraction.job import ExtractionJob, wanted_features
from probekit.models.extraction.options import ExtractOptions, SignalOptions
from probekit.models.runtime.workers import Workers, open_workers
from probekit.models.text import thinking_format
from probekit.probes.controls import open_controls
from probekit.probes.exits.calibration import require_enough
from probekit.probes.labels import check_before_sampling
from probekit.probes.options import ATTENTION, StudyOptions
from probekit.probes.setup import user_scores
from probekit.store.layout import Feature, grids_for
from probekit.store.reader import Store
from probekit.store.results import EXIT_PROBE, PROBE, PROBE_OUTPUTS, ResultsJob, claim, require_free

_FOLDERS = ("traces", "graded")  # a store protects itself


def _check_study(study: StudyOptions, problems: Mapping[str, Sequence[Problem]]) -> None:
    """So that a mistake in these shows before the sampling."""
    user_scores(study)
    open_controls(study)
    if study.cross and len(problems) < 2:
        raise ProbekitError("--cross trains on each set and tests on each, so it needs two or more. Add one.")
    check_before_sampling(study, [problem for own in problems.values() for problem in own])


def open_run(options: RunOptions) -> AbstractContextManager[ResultsJob]:
    return (RunJob if options.study.unit == "trace" and not options.response_column else GivenRunJob).open(options)


class RunJob(ResultsJob):
    name, kind = "run", PROBE
    outputs = PROBE_OUTPUTS

    def __init__(self, options: RunOptions, held: ExitStack) -> None:
        """`held` keeps the workers up. Every set is checked before the weights load."""
        require_free(options.out, _FOLDERS)
        super().__init__(options.out)
        grading_dtype = options.loading.dtype  # the probe takes vLLM's, so that it can be served as it was sampled
        options = replace(options, loading=with_vllm_dtype(options.loading, options.vllm))
        if early_exit := options.exit.early_exit:
            require_free(options.out, [EXIT_PROBE])
            pool = (*options.capture.pool, "steps")
            options = replace(options, capture=replace(options.capture, pool=pool, force_answers=True))
        if options.study.method == ATTENTION:
            options = replace(options, capture=replace(options.capture, pool=(*options.capture.pool, "tokens")))
        self._options, self._held, sampling = options, held, options.sampling
        sources = [*options.train, *options.test]
        self._sources = dict(zip(set_names(sources), sources, strict=True))
        load = load_prompts if early_exit else load_problems
        problems = {name: load(source, options.sets, sampling.seed) for name, source in self._sources.items()}
        loading, replies = options.loading, self.out / JUDGE_REPLIES
        self._grader = grader = open_grader(
            options.grading, replies, sampling.mode.templates, loading.device, grading_dtype, options.remote
        )
        self._ungraded = [
            name for name, own in problems.items() if grader.needs_references and not any(p.answer for p in own)
        ]
        if self._ungraded and not early_exit:
            source = self._sources[self._ungraded[0]]
            raise ProbekitError(f"{source} has no reference answers to grade by. Name them with --answer-column.")
        _check_study(options.study, problems)
        self._workers = held.enter_context(open_workers(options.loading, options.ray, options.capture.backend))
        if early_exit:
            self._check_exit([problem for name in list(problems)[: len(options.train)] for problem in problems[name]])
        self._engine = engine = open_engine(options, workers=self._workers)
        generation = GenerationConfig.of(sampling, options.reply)
        self._sampling = {
            name: GenerationJob(engine, own, self.out / "traces" / f"{name}.jsonl", generation, skips_refused=True)
            for name, own in problems.items()
        }

    def _check_exit(self, training: Sequence[Problem]) -> None:
        options = self._options
        require_enough(len(set(Copies(training).group.values())), options.exit.risk, options.exit.delta)
        if not thinking_format(self._workers.model.tokenizer, options.sampling.mode.marks.thinking_tags or ()):
            raise ProbekitError(
                "--early-exit needs a model that thinks, and this one has no thinking tags that probekit knows. "
                "Name them with --thinking-tags."
            )
        if options.sampling.mode.thinking == "none" or set(options.capture.signals) <= {"attention", "ig"}:
            raise ProbekitError("--early-exit needs thinking turned on, and --signals such as mlp or residual.")

    @classmethod
    @contextmanager
    def open(cls, options: RunOptions) -> Iterator[Self]:
        with ExitStack() as held:
            yield cls(options, held)

    def estimate(self) -> ResourceEstimate:
        """For the traces still to be sampled. Each extraction is estimated again once its traces exist."""
        capture, jobs = self._options.capture, self._sampling.values()
        features = wanted_features(self._workers.model, capture)
        workloads = [Workload(grids, capture.settings) for grids in grids_for(features)]
        for workload, lengths in product(workloads, [each for job in jobs for each in job.longest_traces()]):
            workload.add(*lengths)
        extraction = estimate_extraction(self._workers, workloads, self._options.replay.batch_tokens)
        sampling = [job.estimate() for job in jobs]
        return replace(
            extraction,
            disk=extraction.disk + 2 * sum(each.disk for each in sampling),  # traces, and their graded copy
            disk_is_a_limit=True,
            weights=extraction.weights + self._grader.weight_bytes(),
            working=max(each.working for each in (extraction, *sampling)),
            least_working=max(each.least_working for each in sampling),
        )

    def lock(self) -> AbstractContextManager[object]:
        return nullcontext()  # each stage takes its own

    def run(self) -> None:
        claim(self.out, _FOLDERS)
        sampled = self._sample_all() if self._engine.fills_memory else {}
        for number, (name, source) in enumerate(self._sources.items(), 1):
            say(f"Set {number} of {len(self._sources)}: {source}")
            traces = sampled.get(name) or complete(self._sampling[name])
            if name not in self._ungraded:
                complete(IncrementalGradeJob(traces, self._graded(name), self._grader))
            self._grader.unload()
            self._extract(name, self._options.capture, self._workers)
        self._held.close()
        del self._sampling, self._engine, self._workers  # and with them the model, before the probes need the memory
        self._probe()
        if self.results.get("live") and self._add_steps(Feature(**self.results["live"]["selected"])):
            self._probe()  # these results were there before, from `probe` alone

    def _sample_all(self) -> dict[str, Path]:
        """vLLM starts once for every set, and has gone before a judge or the extraction needs the memory."""
        try:
            return {name: complete(job) for name, job in self._sampling.items()}
        finally:
            self._engine.unload()

    def _extract(self, name: str, capture: SignalOptions, workers: Workers) -> None:
        options = self._options
        extraction = ExtractOptions(
            source=TraceOptions(traces=(self._graded(name),)),
            loading=options.loading,
            prompting=options.sampling.prompting,
            capture=capture,
            replay=options.replay,
        )
        execute(ExtractionJob(extraction, workers, self._store(name), role="only source"))

    def _probe(self) -> None:
        options, is_exit = self._options, self._options.exit.early_exit
        probing = options.probing(list(map(self._store, self._sources)))
        workers = partial(open_workers, options.loading, options.ray)
        self.results = execute(ExitJob(probing) if is_exit else ProbeJob(probing, self._add_steps, workers))

    def _add_steps(self, live: Feature) -> bool:
        """Store step ends for the running score. At every layer they would take far more room than the other pools."""
        options, steps = self._options, live._replace(pool="steps")
        lacking = [name for name in self._sources if steps not in Store(self._store(name)).stored]
        if live.layer is None or not lacking:
            return False
        training = (Store(self._store(name)) for name in list(self._sources)[: len(options.train)])
        stepped = [bool(BLANK_LINE.search(text.rstrip())) for store in training for _, _, text in store.texts()]
        if 2 * sum(stepped) < len(stepped):  # too few for the running score to use
            return False
        say(f"Adding the step ends of {live.signal}, layer {live.layer}, for scores on unfinished responses.")
        only = replace(
            options.capture, signals=(live.signal,), layers=(live.layer,), pool=("steps",), attention_rows=False
        )
        with open_workers(options.loading, options.ray, only.backend) as workers:
            for name in lacking:
                self._extract(name, only, workers)
        return True

    def _graded(self, name: str) -> Path:
        return self.out / ("traces" if name in self._ungraded else "graded") / f"{name}.jsonl"

    def _store(self, name: str) -> Path:
        return self.out / "activations" / f"{name}.zarr"
