"""`run` on responses that it is given with their labels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Self

from probekit.api.pipeline.options import RunOptions
from probekit.api.pipeline.parts import UNREAD, PartsJob
from probekit.api.pipeline.probe import ProbeJob
from probekit.core.errors import ProbekitError
from probekit.core.job import execute
from probekit.core.resources import ResourceEstimate
from probekit.core.vocabulary import DEFAULT_POOLS, UNIT_POOLS
from probekit.data.options import TraceOptions
from probekit.data.parts import part_facts
from probekit.data.sets import set_names
from probekit.data.trace_files import read_traces
from probekit.data.traces import Trace, label_columns
from probekit.models.extraction.job import ExtractionJob
from probekit.models.extraction.options import ExtractOptions
from probekit.models.runtime.workers import open_workers
from probekit.models.signals.options import SignalOptions
from probekit.probes.controls import open_controls
from probekit.probes.labels import check_before_replay
from probekit.probes.options import ATTENTION
from probekit.probes.parts.labels import LABELS, cells_of
from probekit.probes.setup import user_scores
from probekit.store.results import PROBE, PROBE_OUTPUTS, ResultsJob


class GivenRunJob(ResultsJob):
    """The sets hold the responses that were labelled, so nothing is sampled or graded."""

    name, kind = "run", PROBE
    outputs = PROBE_OUTPUTS

    def __init__(self, options: RunOptions, held: ExitStack) -> None:
        super().__init__(options.out)
        self._options, self._held, given = options, held, [*options.train, *options.test]
        sources = {
            name: TraceOptions.of(options.keywords() | {"traces": [each]})
            for name, each in zip(set_names(given), given, strict=True)
        }
        traces = ((name, trace) for name, source in sources.items() for trace in read_traces(source, announce=True))
        self._capture = (_for_traces if options.study.unit == "trace" else _for_parts)(options, traces)
        workers = held.enter_context(open_workers(options.loading, options.ray, options.capture.backend))
        extraction = partial(
            ExtractOptions,
            loading=options.loading,
            prompting=options.sampling.prompting,
            capture=self._capture,
            replay=options.replay,
        )
        self._stores = [options.out / "activations" / f"{name}.zarr" for name in sources]
        self._extractions = [
            ExtractionJob(extraction(source=source), workers, store, role="only source")
            for source, store in zip(sources.values(), self._stores, strict=True)
        ]

    @classmethod
    @contextmanager
    def open(cls, options: RunOptions) -> Iterator[Self]:
        with ExitStack() as held:
            yield cls(options, held)

    def estimate(self) -> ResourceEstimate:
        needs = [job.estimate() for job in self._extractions]
        return replace(max(needs, key=lambda each: each.working + each.host), disk=sum(each.disk for each in needs))

    def lock(self) -> AbstractContextManager[object]:
        return nullcontext()  # each stage takes its own

    def run(self) -> None:
        while self._extractions:  # the model goes with the last, before the probes need the memory
            execute(self._extractions.pop(0))
        self._held.close()
        options = self._options
        probing = replace(options, capture=self._capture).probing(self._stores)
        workers = partial(open_workers, options.loading, options.ray)
        self.results = execute(ProbeJob(probing, None, workers) if options.study.unit == "trace" else PartsJob(probing))


def _for_traces(options: RunOptions, traces: Iterator[tuple[str, Trace]]) -> SignalOptions:
    """What to extract. Like `_for_parts`, it first checks the labels."""
    check_before_replay(options.study, (trace for _, trace in traces))
    user_scores(options.study)
    open_controls(options.study)
    return replace(options.capture, pool=(*options.capture.pool, *["tokens"] * (options.study.method == ATTENTION)))


def _for_parts(options: RunOptions, traces: Iterator[tuple[str, Trace]]) -> SignalOptions:
    cells = {
        (name, trace.id): cells_of(label_columns(trace), part_facts(trace, trace.response)) for name, trace in traces
    }
    LABELS[options.study.unit](options.study, cells)  # so that a mistake in them shows before the replay
    signals = [each for each in options.capture.signals if each not in UNREAD]
    if not signals:
        raise ProbekitError(f"--unit {options.study.unit} needs --signals such as mlp or residual.")
    pools = (
        *(() if options.capture.pool == DEFAULT_POOLS else options.capture.pool),
        UNIT_POOLS[options.study.unit],
    )
    return replace(options.capture, signals=(*signals, "topk"), pool=pools)
