"""Continuous batching on a local model: rows leave as they finish, and waiting ones take their place."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter

import torch

from probekit.engines.batch import Batch, Observer
from probekit.engines.interface import Completion, OnStep, Request, Sampling
from probekit.engines.rows import Finished, Row, Step, in_order, stream
from probekit.models.devices import require_divisible
from probekit.models.model import Model


class LocalGenerator:
    def __init__(self, model: Model) -> None:
        self.model = model
        share = 0.25 if model.device.type == "cpu" else 0.6
        self.room = max(1, int(share * model.spare_bytes / model.sizes.cache_bytes))  # in tokens

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_step: OnStep | None = None
    ) -> Iterator[Completion]:
        """The completions, in order."""
        for event in in_order(self.stream(requests, len(requests), sampling)):
            if not isinstance(event, int):
                yield from event.values()
            elif on_step:
                on_step(event)

    def stream(self, requests: Iterable[Request], width: int, sampling: Sampling) -> Iterator[Finished | int]:
        """Completions as they end, and between them the number of tokens just drawn. At most `width` run at once."""
        rows = (Row.of(index, each, sampling, self.model.context) for index, each in enumerate(requests))
        return stream(LocalScheduler(self, width), rows)


class LocalScheduler:
    """A batch starts large, since most responses are far shorter than their limit. When the KV cache is full, the
    last rows are preempted, and resumed later from the tokens that they have.

    With an `observer`, every row must be watched. An `interactive` scheduler admits each row as soon as it has a place.
    """

    def __init__(
        self, generator: LocalGenerator, width: int, observer: Observer | None = None, interactive: bool = False
    ) -> None:
        self._generator, self._model, self._interactive = generator, generator.model, interactive
        self._width = self._ceiling = width
        self._batch, self._waiting = Batch(self._model, observer), deque[Row]()
        self.context = self._model.context

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._batch.rows)

    @property
    def wanted(self) -> int:
        return max(0, self._width - len(self._waiting))

    def add(self, row: Row) -> None:
        self._waiting.append(row)

    def abort(self, row: Row) -> None:
        if row in self._waiting:
            self._waiting.remove(row)
        else:
            self._batch.keep([each for each in self._batch.rows if each is not row])

    def step(self) -> Step:
        batch, generator = self._batch, self._generator
        drawn, joining = 0, self._admitted()
        rows = sorted([*batch.rows, *joining], key=attrgetter("index"))
        try:
            if joining:
                batch.admit(joining)
            drawn = batch.advance()
            staying = [row for row in rows if not row.completion]
            if sum(row.length for row in staying) * batch.tokens > generator.room * sum(row.length for row in rows):
                staying = staying[: -(-len(staying) // 2)]
            batch.keep(staying)
        except torch.OutOfMemoryError as error:
            require_divisible(len(rows), error)
            if 4 * batch.tokens > generator.room:  # something else is using the memory
                generator.room = min(generator.room, 3 * batch.tokens // 4)
            self._ceiling = len(rows) // 2
            batch.keep([])
        if not drawn:
            torch.cuda.empty_cache()  # past the handler, whose traceback held the failed attempt's tensors
        kept, finished = set(batch.rows), {row.index: row.completion for row in rows if row.completion}
        self._waiting.extendleft(row for row in reversed(rows) if not (row.completion or row in kept))
        self._ceiling = min(self._width, self._ceiling + len(finished))
        return Step(drawn, finished)

    def _admitted(self) -> list[Row]:
        """Take rows from the queue, if enough can join to be worth a pass. Half of the room stays free for growth."""
        batch, waiting = self._batch, self._waiting
        free, least = (
            self._ceiling - len(batch.rows),
            1 if self._interactive else min(len(waiting), -(-len(batch.rows) // 4)),
        )
        if free < max(1, least) or not batch.is_open:
            return []
        rows, longest = list[Row](), 0
        for row in islice(waiting, free):
            longest = max(longest, row.length + self._model.sizes.state_tokens)
            if batch.tokens + (len(rows) + 1) * longest > self._generator.room // 2 and (rows or batch.rows):
                break
            rows.append(row)
        if not rows or len(rows) < least:
            return []
        rows = [rows[index] for index in self._model.runner.sampled_together([row.ids for row in rows])]
        for row in rows:
            waiting.remove(row)
        return rows
