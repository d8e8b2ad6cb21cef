"""`monitor`: a probe's score while the model writes."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NotRequired, Self, TypedDict, cast

from probekit.core.console import say, warn
from probekit.core.errors import ProbekitError
from probekit.core.job import Job
from probekit.core.resources import ResourceEstimate
from probekit.data.grading.answers import answer_lead
from probekit.data.problems import Problem, question_hash
from probekit.data.sets import load_prompts
from probekit.data.traces import Trace
from probekit.engines.engine import Engine
from probekit.engines.interface import Completion, Request, Sampling
from probekit.engines.projector import Projector
from probekit.engines.registry import open_engine
from probekit.engines.requests import GenerationConfig, Requests
from probekit.engines.scheduling import in_order
from probekit.inference.monitoring.attached import attached
from probekit.inference.monitoring.checks import (
    exit_rule,
    generation_like,
    load_live_probe,
    open_probed_model,
    prefer_set_systems,
    prompt_differences,
    require_as_trained,
    require_same_weights,
    trained_settings,
)
from probekit.inference.monitoring.observer import ProbeObserver, projections_of
from probekit.inference.monitoring.options import MonitorOptions
from probekit.inference.monitoring.tracker import FAR, ScoreTracker, Token
from probekit.models.extraction.prompts import PromptReader
from probekit.models.loaded import unwrap
from probekit.models.text import decode
from probekit.probes.saved import Probe
from probekit.probes.transfer import require_transfer

EVENT_VERSION = 1


class _EventHeader(TypedDict):
    format_version: int
    id: str  # of the trace
    probe_label: NotRequired[dict[str, Any]]


class TokenEvent(_EventHeader, Token):
    event: Literal["token"]


class TraceEvent(_EventHeader):
    """It also has the trace's other fields, and any further columns of its problem."""

    event: Literal["trace"]
    response: str
    response_token_ids: list[int]
    cut_off: bool
    score: float | None
    scores: list[float | None] | dict[str, float] | None  # by token; with a probe of classes, by class
    confidences: list[float | None]


Event = TokenEvent | TraceEvent


class MonitorJob(Job["Monitor"]):
    """It only makes the monitor ready. The model writes when that is iterated over."""

    name = "monitor"

    def __init__(self, options: MonitorOptions) -> None:
        self._probe = probe = load_live_probe(options.probe, options.transfer, "exit" if options.stop else None)
        if probe.label:
            say(f"Scores are {probe.meaning}.")
        self._monitor = Monitor(options, probe)

    def estimate(self) -> ResourceEstimate | None:
        return self._monitor.estimate

    def run(self) -> None:
        for difference in require_same_weights(self._probe, self._monitor.model, self._monitor.model.weight_settings):
            say(difference)

    def finish(self) -> "Monitor":
        return self._monitor


class Monitor:
    def __init__(self, options: MonitorOptions, probe: Probe) -> None:
        self.traces: list[TraceEvent] = []
        self.estimate: ResourceEstimate | None = None  # of its own sampling
        self._options, self._probe, self._warned = options, probe, False
        self._projector = Projector(projections_of(probe))
        self._unread: deque[Event] = deque()
        self._events: Iterator[Event] | None = None
        if options.prompt is None and options.prompts is None:
            self.model = open_probed_model(options.loading, probe)
            self._block = ExitStack()
            self._reader = PromptReader(self.model.tokenizer, probe.sampling)
        else:
            self._prepare(generation_like(probe, options.sampling, options.samples))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if self._events is None:
            raise ProbekitError("There is nothing to answer. Give prompt or prompts, or use a `with` block.")
        return next(self._events)

    def __enter__(self) -> Self:
        if self._events is not None:
            raise ProbekitError("A `with` block follows your own model.generate. Leave the prompt out, or iterate.")
        self._block.enter_context(
            attached(unwrap(self._options.loading.model)[1], self.model, self._projector, self._begin)
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._block.close()

    def _prepare(self, generation: GenerationConfig) -> None:
        options = self._options
        if options.prompts is None:
            problems = [Problem(question_hash(options.prompt or ""), options.prompt or "", None)]
        else:
            problems = load_prompts(options.prompts, options.sets, generation.seed)
        generation = prefer_set_systems(generation, options.sampling.prompting, problems)
        self.model = model = open_probed_model(options.loading, self._probe)
        for difference in require_as_trained(self._probe, model, generation, problems):
            say(difference)
        cut = exit_rule(self._probe, generation.sampling) if options.stop else None
        observer = ProbeObserver(self._probe, model.checkpoint, cut, self._on_token)
        engine = open_engine(options, model=model).with_observer(observer)
        requests, limit = Requests(engine, problems, generation), generation.sampling.max_new_tokens
        self.estimate = engine.memory(
            [min(requests.prompt_tokens(name) + limit, model.context_length) for name in requests.wanted]
        )
        self._events = self._sampled(engine, requests, generation.sampling)

    def _sampled(self, engine: Engine, requests: Requests, sampling: Sampling) -> Iterator[Event]:
        names, size, projector = list(requests.wanted), self._options.batch_size, self._projector
        final_needs_topk = any(feature.signal == "topk" for feature in self._probe.features)
        if engine.is_remote and projector.reads_topk and not final_needs_topk:
            warn(
                "this probe's running score reads top-k probabilities, so every layer is replayed. To stop at "
                f"layer {projector.layer}, add the steps pool to its stores, and run `probekit probe` again."
            )
        if not engine.is_remote:
            requests.settings["weights"] = self.model.fingerprint
        with engine if engine.fills_memory else nullcontext():
            for start in range(0, len(names), size):
                batch = {name: requests[name] for name in names[start : start + size]}
                for step in in_order(engine.generate(batch, sampling), batch):
                    for name, completion in step.finished.items():
                        self._on_trace(requests.trace(name, completion))
                    while self._unread:
                        yield self._unread.popleft()

    def _begin(self, ids: list[int]) -> tuple[ScoreTracker, Callable[[Completion], None]]:
        """A row of the user's own batch. Its question, and how it was asked, are read from its prompt."""
        probe, tokenizer, place = self._probe, self.model.tokenizer, len(self.traces)
        text, tags = decode(tokenizer, ids), trained_settings(probe, {}).get("thinking_tags", [])
        settings, question = self._reader.recognise(text)
        found = prompt_differences(probe, tokenizer, [settings])
        require_transfer(found, "Your own `generate`", probe.transfer, "Build its prompts as the probe's were")
        name, extra = str(place), {"sampling": settings | ({"thinking_tags": tags} if tags else {})}
        trace = Trace(name, question_hash(text), question or text, "", prompt=text, prompt_token_ids=ids, extra=extra)
        self.traces.append(cast(TraceEvent, trace.to_record()))  # to keep the order of the rows, whichever ends first

        def end(completion: Completion) -> None:
            ended = replace(trace, response=decode(tokenizer, completion.token_ids), extra=extra | completion.fields)
            ended = replace(ended, response_token_ids=completion.token_ids, finish_reason=completion.finish_reason)
            self._on_trace(ended, place)

        request = Request(tuple(ids), 0, lead=answer_lead(trace.prefill), thinking_tags=tuple(tags), question=question)
        return ScoreTracker(probe, self.model.checkpoint, request, partial(self._on_token, name)), end

    def _on_token(self, name: str, token: Token) -> None:
        if token["far"] and not self._warned:
            self._warned = True
            warn(f"in trace {name}, {FAR}. Each such trace says so under `warnings`.")
        self._emit({"format_version": EVENT_VERSION, "event": "token", "id": name, **token})

    def _on_trace(self, trace: Trace, place: int | None = None) -> None:
        record = cast(TraceEvent, trace.to_record() | {"event": "trace", "cut_off": trace.cut_off})
        if place is None:
            self.traces.append(record)
        else:
            self.traces[place] = record
        self._emit(record)

    def _emit(self, event: Event) -> None:
        if self._probe.label:
            event["probe_label"] = self._probe.label
        if callable(self._options.on_event):
            self._options.on_event(event)
        if self._events is not None:
            self._unread.append(event)
