"""Continuous batching on a local model: rows leave as they finish, and waiting ones take their place."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter

import torch

from probekit.generation.batch import Batch, Row, StepObserver
from probekit.generation.interface import Completion, OnStep, Request, Sampling
from probekit.models.devices import require_divisible
from probekit.models.model import Model

Finished = dict[int, Completion]  # by the index of the request


class LocalGenerator:
    """A batch starts large, since most responses are far shorter than their limit. When the KV cache is full, the
    last rows are preempted, and resumed later from the tokens that they have.
    """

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

    def stream(
        self, requests: Iterable[Request], width: int, sampling: Sampling, observer: StepObserver | None = None
    ) -> Iterator[Finished | int]:
        """Completions as they end, and between them the number of tokens just drawn. At most `width` run at once."""
        context, batch, ceiling = self.model.context, Batch(self.model, sampling, observer), width
        fresh = (Row(i, each, each.room(sampling, context), list(each.opening)) for i, each in enumerate(requests))
        waiting = deque[Row]()
        while True:
            waiting += islice(fresh, max(0, width - len(waiting)))
            if not (waiting or batch.rows):
                return
            drawn, joining = 0, self._admitted(batch, waiting, ceiling)
            rows = sorted([*batch.rows, *joining], key=attrgetter("index"))
            try:
                if joining:
                    batch.admit(joining)
                drawn = batch.advance()
                staying = [row for row in rows if not row.completion]
                if sum(row.length for row in staying) * batch.tokens > self.room * sum(row.length for row in rows):
                    staying = staying[: -(-len(staying) // 2)]
                batch.keep(staying)
            except torch.OutOfMemoryError as error:
                require_divisible(len(rows), error)
                if 4 * batch.tokens > self.room:  # something else is using the memory
                    self.room = min(self.room, 3 * batch.tokens // 4)
                ceiling = len(rows) // 2
                batch.keep([])
            if not drawn:
                torch.cuda.empty_cache()  # past the handler, whose traceback held the failed attempt's tensors
            kept, finished = set(batch.rows), {row.index: row.completion for row in rows if row.completion}
            waiting.extendleft(row for row in reversed(rows) if not (row.completion or row in kept))
            ceiling = min(width, ceiling + len(finished))
            yield drawn
            if finished:
                yield finished

    def _admitted(self, batch: Batch, waiting: deque[Row], ceiling: int) -> list[Row]:
        """Take rows from the queue, if enough can join to be worth a pass. Half of the room stays free for growth."""
        free, least = ceiling - len(batch.rows), min(len(waiting), -(-len(batch.rows) // 4))
        if free < max(1, least) or not batch.is_open:
            return []
        rows, longest = list[Row](), 0
        for row in islice(waiting, free):
            longest = max(longest, row.length + self.model.sizes.state_tokens)
            if batch.tokens + (len(rows) + 1) * longest > self.room // 2 and (rows or batch.rows):
                break
            rows.append(row)
        if not rows or len(rows) < least:
            return []
        rows = [rows[index] for index in self.model.runner.sampled_together([row.ids for row in rows])]
        for row in rows:
            waiting.remove(row)
        return rows


def in_order(events: Iterable[Finished | int]) -> Iterator[Finished | int]:
    """The same events, with each completion held back until those of all earlier requests have come."""
    held, due = Finished(), 0
    for event in events:
        if isinstance(event, int):
            yield event
            continue
        held |= event
        while due in held:
            yield {due: held.pop(due)}
            due += 1
