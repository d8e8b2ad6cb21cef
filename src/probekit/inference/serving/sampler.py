"""The one thread that samples for every request, and how the event loop talks to it."""

import asyncio
import queue
import threading
import time
import traceback
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import NamedTuple

from probekit.core.console import say
from probekit.core.errors import ProbekitError
from probekit.engines.engine import Engine
from probekit.engines.interface import Completion, Sampling, TokenLogprobs
from probekit.engines.scheduling import SequenceState
from probekit.inference.monitoring.tracker import FAR, EarlyStop, ScoreTracker, Token
from probekit.inference.serving.metrics import Metrics
from probekit.inference.serving.prompts import Prompt
from probekit.inference.serving.protocol import ApiError
from probekit.probes.saved import Probe

_MOST_FAILURES = 3  # in a row, as after a fault that leaves a GPU unusable


class Update(NamedTuple):
    """What is new of one of a request's responses."""

    sample: int
    tokens: list[Token]
    completion: Completion | None
    listed: Mapping[int, TokenLogprobs]  # its sequence's own, which may run ahead of these tokens


@dataclass(eq=False)
class _Response:
    sample: int
    sequence: SequenceState
    unsent: list[Token]
    updates: asyncio.Queue[Update | ApiError]
    is_streamed: bool
    asked_at: float | None = field(default_factory=time.monotonic)  # None once it has a token


class Sampler:
    """At most `width` responses are sampled at once. The rest wait in the order in which they came."""

    def __init__(self, engine: Engine, width: int, probe: Probe) -> None:
        self._engine, self._width, self.probe = engine, width, probe
        self._scheduler, self.metrics = engine.scheduler(width), Metrics()
        self.context_length = min(self._scheduler.context_length, engine.checkpoint.context_length)
        self._orders = queue.SimpleQueue[Callable[[], object]]()
        self._waiting: dict[str, _Response] = {}  # by the sequence's name
        self._running: dict[str, _Response] = {}
        self._names, self._is_stopping = count(), False
        self._loop: asyncio.AbstractEventLoop | None = None
        self.failure: ProbekitError | None = None  # after which nothing can be sampled
        self._failures = 0  # since a step last worked
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._is_stopping = True
        self._orders.put(lambda: None)
        self._thread.join()

    async def sample(
        self, prompts: Iterable[Prompt], sampling: Sampling, cut: EarlyStop | None, streamed: bool
    ) -> AsyncGenerator[Update, None]:
        """Unless it is `streamed`, a response comes in one update. Closing this frees the responses' places."""
        self._loop, updates = asyncio.get_running_loop(), asyncio.Queue[Update | ApiError]()
        named = {str(next(self._names)): prompt for prompt in prompts}

        def add() -> None:
            for sample, (name, prompt) in enumerate(named.items()):
                unsent: list[Token] = []
                request, checkpoint = prompt.request, self._engine.checkpoint
                tracker = ScoreTracker(
                    self.probe if prompt.is_scored else None, checkpoint, request, unsent.append, cut
                )
                sequence = SequenceState(name, request, sampling, self.context_length, tracker, checkpoint.tokenizer)
                self._waiting[name] = _Response(sample, sequence, unsent, updates, streamed)

        self._orders.put(add)
        try:
            unfinished = len(named)
            while unfinished:
                update = await updates.get()
                if isinstance(update, ApiError):
                    raise update
                unfinished -= bool(update.completion)
                yield update
        finally:
            self._orders.put(partial(self._abort, named))

    def _abort(self, names: Iterable[str]) -> None:
        for name in names:
            response = self._waiting.pop(name, None) or self._running.get(name)
            if response:
                self.metrics.responses.labels("disconnected").inc()
                if self._running.pop(name, None):
                    self._scheduler.abort(response.sequence)

    def _run(self) -> None:
        while not self._is_stopping:
            try:
                self._obey()
                self._step()
            except Exception as error:
                self._fail(error)
            self.metrics.running.set(len(self._running))
            self.metrics.waiting.set(len(self._waiting))

    def _obey(self) -> None:
        """With nothing to do, it waits for an order, and looks at vLLM once a second."""
        with suppress(queue.Empty):
            self._orders.get(not (self._running or self._waiting), 1)()
            while True:
                self._orders.get_nowait()()

    def _step(self) -> None:
        self._scheduler.require_running()
        for name in list(islice(self._waiting, self._width - len(self._running))):
            self._running[name] = self._waiting.pop(name)
            self._scheduler.add(self._running[name].sequence)
        if not self._running:
            return
        (drawn, finished), ready = self._scheduler.step(), []
        self._failures = 0
        self.metrics.tokens.inc(drawn)
        for name, response in list(self._running.items()):
            if response.asked_at is not None and response.unsent:
                self.metrics.first_token.observe(time.monotonic() - response.asked_at)
                response.asked_at = None
            completion = finished.get(name)
            if completion:
                del self._running[name]
                reason = "abandoned" if completion.extra.get("abandoned") else completion.finish_reason
                far = FAR in completion.warnings if "score" in completion.extra else None
                self.metrics.count_response(reason, completion.extra.get("score"), far)
            if completion or (response.is_streamed and response.unsent):
                update = Update(response.sample, response.unsent.copy(), completion, response.sequence.listed)
                ready.append((response, update))
                response.unsent.clear()
        self._deliver(ready)

    def _fail(self, error: Exception) -> None:
        """The running responses are lost. Our own sampler then starts afresh, unless it keeps failing."""
        lost, self._running = list(self._running.values()), {}
        self._failures += 1
        if not self._scheduler.can_restart or self._failures >= _MOST_FAILURES:
            self.failure = self.failure or ProbekitError(f"Sampling cannot go on. {error}")
            lost, self._waiting = [*lost, *self._waiting.values()], {}
        else:
            say(f"error: {error}" if isinstance(error, ProbekitError) else traceback.format_exc())
            self._scheduler = self._engine.scheduler(self._width)
        self.metrics.responses.labels("error").inc(len(lost))
        self._deliver([(each, ApiError(500, "Sampling failed. The server's log says why.")) for each in lost])

    def _deliver(self, ready: Sequence[tuple[_Response, Update | ApiError]]) -> None:
        def deliver() -> None:
            for response, update in ready:
                response.updates.put_nowait(update)

        if ready and self._loop:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(deliver)
