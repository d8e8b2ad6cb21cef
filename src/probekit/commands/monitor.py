"""`monitor`: a probe's score while the model writes."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, Self

from probekit.commands.options import MonitorOptions
from probekit.commands.schema import command
from probekit.commands.watched import asking_like, watched_model
from probekit.core.console import say, warn
from probekit.core.errors import ProbekitError
from probekit.data.problems import Problem, question_hash
from probekit.data.sets import load_prompts
from probekit.data.traces import Trace
from probekit.generation.client import HttpClient
from probekit.generation.interface import Completion
from probekit.generation.requests import GenerationConfig, Requests
from probekit.generation.server import ServerGenerator
from probekit.models.loaded import unwrap
from probekit.models.text import decode
from probekit.monitoring.attached import attached
from probekit.monitoring.checks import load_live_probe, require_same_weights
from probekit.monitoring.generator import MonitoredGenerator
from probekit.monitoring.projector import ProbeProjector
from probekit.monitoring.replay import follow_server
from probekit.monitoring.tracker import FAR, ScoreTracker, Token
from probekit.runtime.budget import check_resources

Event = dict[str, Any]
EVENT_VERSION = 1


@command(MonitorOptions)
def monitor(options: MonitorOptions) -> "Monitor | dict[str, int]":
    """Follow generation with a probe.

    With a prompt, iterate over the result: it gives a dict for each token, and then one for the finished trace.
    With a loaded model and no prompt, use it in a `with` block around your own `model.generate`. Either way, its
    `traces` are the finished ones, and `on_event` sees each dict as it is made. A dry run returns its estimate.
    """
    watch = Monitor(options)
    return watch._needs if options.dry_run else watch


class Monitor:
    def __init__(self, options: MonitorOptions) -> None:
        self.traces: list[Event] = []
        self._options, self._probe = options, load_live_probe(options.probe, of_correctness=False)
        if label := self._probe.label:
            say(f"Scores are the probability that {label['column']} is {' or '.join(label['positive'])}.")
        self._projector, self._warned = ProbeProjector(self._probe), False
        self._unread: deque[Event] = deque()
        self._events: Iterator[Event] | None = None
        self._needs: dict[str, int] = {}
        if options.prompt is None and options.prompts is None:
            self._model = watched_model(options, self._probe)
            self._block, self._numbers = ExitStack(), count()
        else:
            self._prepare(asking_like(self._probe, options, options.samples))
        if not options.dry_run:
            require_same_weights(self._probe, self._model, self._model.fingerprint)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if self._events is None:
            raise ProbekitError("There is nothing to answer. Give prompt or prompts, or use a `with` block.")
        return next(self._events)

    def __enter__(self) -> Self:
        if self._events is not None:
            raise ProbekitError("A `with` block follows your own model.generate. Leave the prompt out, or iterate.")
        self._block.enter_context(attached(unwrap(self._options.model)[1], self._model, self._projector, self._begin))
        return self

    def __exit__(self, *_: object) -> None:
        self._block.close()

    def _prepare(self, generation: GenerationConfig) -> None:
        options = self._options
        if options.prompts is None:
            problems = [Problem(question_hash(options.prompt or ""), options.prompt or "", None)]
        else:
            problems = load_prompts(options.prompts, options.limit, generation.seed, options.question_column)
        client = HttpClient(options.server, options.retries, options.timeout) if options.server else None
        self._model = model = watched_model(options, self._probe)
        local = MonitoredGenerator(model, self._probe, options.batch_size)
        server = client and ServerGenerator(model.checkpoint, client, options.server_model, 1)
        requests = Requests(server or local, problems, generation)
        limit = generation.sampling.max_new_tokens
        lengths = [min(len(requests[name].prompt_ids) + limit, model.context) for name in requests.wanted]
        estimate, capacity = local.memory(lengths)
        self._needs = check_resources("monitor", estimate, None, capacity)
        work = self._from_server(server, requests, generation) if server else self._locally(local, requests, generation)
        self._events = self._drained(work)

    def _drained(self, work: Iterator[None]) -> Iterator[Event]:
        for _ in work:
            while self._unread:
                yield self._unread.popleft()

    def _locally(
        self, generator: MonitoredGenerator, requests: Requests, generation: GenerationConfig
    ) -> Iterator[None]:
        names, size = list(requests.wanted), self._options.batch_size
        requests.settings["weights"] = self._model.fingerprint
        for start in range(0, len(names), size):
            batch = {name: requests[name] for name in names[start : start + size]}
            for event in generator.stream(batch, generation.sampling, self._on_token):
                if not isinstance(event, int):
                    self._on_trace(requests.trace(*event))
                yield None

    def _from_server(self, server: ServerGenerator, requests: Requests, generation: GenerationConfig) -> Iterator[None]:
        model, projector = self._model, self._projector
        if projector.reads_topk and projector.layer is not None:
            warn(
                "this probe's running score reads top-k probabilities, so every layer is replayed. To stop at "
                f"layer {projector.layer}, add the steps pool to its stores, and run `probekit probe` again."
            )
        for name in requests.wanted:
            request = requests[name]
            tracker = ScoreTracker(self._probe, model, request.prompt_ids, partial(self._on_token, name))
            for completion in follow_server(server, model, projector, tracker, request, generation.sampling):
                if completion:
                    self._on_trace(requests.trace(name, completion))
                yield None

    def _begin(self, prompt: list[int]) -> tuple[ScoreTracker, Callable[[Completion], None]]:
        """A row of the user's own batch. Its question is not known apart from its prompt."""
        name, tokenizer, place = str(next(self._numbers)), self._model.tokenizer, len(self.traces)
        text = decode(tokenizer, prompt)
        trace = Trace(name, question_hash(text), text, "", prompt=text, prompt_token_ids=prompt)
        self.traces.append(trace.to_record())  # so that traces are in the order of the rows, whichever ends first

        def end(completion: Completion) -> None:
            ids = completion.token_ids
            ended = replace(trace, response=decode(tokenizer, ids), response_token_ids=ids)
            self._on_trace(replace(ended, finish_reason=completion.finish_reason, extra=completion.fields), place)

        return ScoreTracker(self._probe, self._model, prompt, partial(self._on_token, name)), end

    def _on_token(self, name: str, token: Token) -> None:
        if token.far and not self._warned:
            self._warned = True
            warn(f"in trace {name}, {FAR}. Each such trace says so under `warnings`.")
        self._emit({"format_version": EVENT_VERSION, "event": "token", "id": name, **vars(token)})

    def _on_trace(self, trace: Trace, place: int | None = None) -> None:
        record = trace.to_record() | {"event": "trace", "cut_off": trace.cut_off}
        if place is None:
            self.traces.append(record)
        else:
            self.traces[place] = record
        self._emit(record)

    def _emit(self, event: Event) -> None:
        event |= {"probe_label": self._probe.label} if self._probe.label else {}
        if callable(self._options.on_event):
            self._options.on_event(event)
        if self._events is not None:
            self._unread.append(event)
