"""One response while it is sampled, and the schedulers that sample many at once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np

from probekit.engines.interface import Completion, OnStep, Request, Sampling
from probekit.models.checkpoints import Checkpoint
from probekit.models.model import Model
from probekit.models.text import decode

Finished = dict[int, Completion]  # by the index of the row
# From a response's tokens, their new readings and whether it has finished: where to cut it off.
Take = Callable[[list[int], np.ndarray, bool], int | None]


@dataclass(eq=False)
class Row:
    """A row with a `take` is watched: each of its tokens, the last too, goes through the model and gives a reading."""

    index: int
    request: Request
    sampling: Sampling
    limit: int
    tokens: list[int]
    take: Take | None = None
    completion: Completion | None = None
    ending: Literal["stop", "length"] = "length"  # why it ends at its limit, which a stop string brings forward
    logprobs: list[float] | None = None  # of its request's candidates

    @classmethod
    def of(cls, index: int, request: Request, sampling: Sampling, context: int, take: Take | None = None) -> Self:
        return cls(index, request, sampling, request.room(sampling, context), list(request.opening), take)

    @property
    def ids(self) -> tuple[int, ...]:
        return (*self.request.prompt_ids, *self.tokens)

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.tokens)

    @property
    def steps_left(self) -> int:
        return self.limit - len(self.tokens) + bool(self.take)

    @cached_property
    def uniforms(self) -> np.ndarray:
        """One for each of its tokens, whichever batch it is in by then."""
        return np.random.default_rng(self.request.seed).random(self.limit + 1)

    def accept(self, drawn: list[int], readings: np.ndarray, model: Model | Checkpoint) -> None:
        """Each reading is of the token before the one that its step drew."""
        before = len(self.tokens)
        self._extend(drawn, model)
        if self.take:
            count = len(self.tokens) - before + bool(self.completion)
            if cut := self.take(self.tokens, readings[:count], bool(self.completion)):
                self.completion = Completion(self.tokens[:cut], "length")
        elif len(self.tokens) == self.limit:
            self.completion = Completion(self.tokens, self.ending)
        if self.completion and self.logprobs:
            self.completion = replace(self.completion, extra={"logprobs": self.logprobs})

    def _extend(self, drawn: list[int], model: Model | Checkpoint) -> None:
        stop_at = self.sampling.stop_at
        reach = 1 + max((len(text.encode()) for text in stop_at), default=0)  # a token is at least a byte
        for token in drawn:
            if len(self.tokens) == self.limit:
                self.completion = Completion(self.tokens, self.ending)
                return
            if token in model.stop_ids:
                self.completion = Completion(self.tokens, "stop", closing=token)
                return
            self.tokens.append(token)
            if stop_at and any(map(decode(model.tokenizer, self.tokens[-reach:]).__contains__, stop_at)):
                self.limit, self.ending = len(self.tokens), "stop"


class Step(NamedTuple):
    drawn: int  # tokens
    finished: Finished


class Scheduler(Protocol):
    """Rows may be added and aborted between steps. One thread at a time may use it."""

    context: int  # the most tokens in a row, with its prompt

    @property
    def is_idle(self) -> bool: ...

    @property
    def wanted(self) -> int:
        """How many more rows would keep it busy."""

    def add(self, row: Row) -> None: ...

    def abort(self, row: Row) -> None: ...

    def step(self) -> Step: ...


def stream(scheduler: Scheduler, rows: Iterable[Row]) -> Iterator[Finished | int]:
    """Completions as they end, and between them the number of tokens just drawn."""
    rows = iter(rows)
    while True:
        for row in islice(rows, scheduler.wanted):
            scheduler.add(row)
        if scheduler.is_idle:
            return
        drawn, finished = scheduler.step()
        yield drawn
        if finished:
            yield finished


def complete_batches(
    scheduler: Callable[[], Scheduler], batches: Iterable[Mapping[str, Request]], sampling: Sampling, on_step: OnStep
) -> Iterator[dict[str, Completion]]:
    """Completions under their requests' names. The scheduler is made only if there is a request."""
    requests, names = (pair for batch in batches for pair in batch.items()), dict[int, str]()
    if (first := next(requests, None)) is None:
        return
    running = scheduler()

    def rows() -> Iterator[Row]:
        for index, (name, request) in enumerate(chain([first], requests)):
            names[index] = name
            yield Row.of(index, request, sampling, running.context)

    for event in stream(running, rows()):
        if isinstance(event, int):
            on_step(event)
        else:
            yield {names.pop(index): completion for index, completion in event.items()}


def in_order(events: Iterable[Finished | int]) -> Iterator[Finished | int]:
    """The same events, with each completion held back until those of all earlier rows have come."""
    held, due = Finished(), 0
    for event in events:
        if isinstance(event, int):
            yield event
            continue
        held |= event
        while due in held:
            yield {due: held.pop(due)}
            due += 1
