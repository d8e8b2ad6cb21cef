"""Our own sampler, with continuous batching: sequences leave as they finish, and waiting ones take their place."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, Self

import torch

from probekit.core.resources import ResourceEstimate
from probekit.engines.batch import Batch, ObservedStep, cache_room, sampling_memory
from probekit.engines.engine import EngineSetup, NamedRequests, ScheduledEngine
from probekit.engines.interface import Intervention, Observer, Sampling, Step
from probekit.engines.projector import Projector
from probekit.engines.scheduling import Scheduler, SequenceState
from probekit.models.devices import require_divisible
from probekit.models.model import Model
from probekit.models.options import ModelOptions


class LocalEngine(ScheduledEngine):
    def __init__(self, model: Model, batch_size: int | None = None) -> None:
        super().__init__(EngineSetup(ModelOptions(model=model.name), batch_size, opened=model))
        self._intervention: Intervention | None = None

    @classmethod
    def of(cls, setup: EngineSetup) -> Self:
        return cls(setup.model, setup.batch_size)

    def with_intervention(self, intervention: Intervention) -> Self:
        steered = copy.copy(self)
        steered._intervention = intervention
        return steered

    def generate(self, requests: NamedRequests, sampling: Sampling) -> Iterator[Step]:
        with self._intervention.applied(self.model) if self._intervention else nullcontext():
            yield from super().generate(requests, sampling)

    def scheduler(self, width: int) -> Scheduler:
        assert not self._intervention, "it is applied only within `generate`"
        return super().scheduler(width)

    def fingerprint(self) -> dict[str, Any]:
        return self.model.weight_settings

    def memory(self, lengths: Sequence[int]) -> ResourceEstimate:
        rows = min(len(lengths), self.setup.batch_size or self.model.batch_rows)
        return sampling_memory(self.model, rows, max(lengths, default=0))

    def unload(self) -> None:
        self.model.unload()

    def _settings(self) -> dict[str, Any]:
        steering = {"steering": self._intervention.settings} if self._intervention else {}
        return {"dtype": self.model.dtype_name, **steering}

    def _scheduler(self, observer: Observer | None, width: int | None, interactive: bool = False) -> Scheduler:
        observe = partial(Projector(observer.projections).step, self.model) if observer else None
        return LocalScheduler(self.model, width or self.model.batch_rows, observe, interactive)


class LocalScheduler(Scheduler):
    """A batch starts large, since most responses are far shorter than their limit. When the KV cache is full, the
    newest sequences are preempted, and resumed later from the tokens that they have.

    With `observe`, each sequence needs a tracker. An `interactive` scheduler admits each as soon as it has a place.
    """

    def __init__(
        self, model: Model, width: int, observe: ObservedStep | None = None, interactive: bool = False
    ) -> None:
        self._model, self._interactive, self._room = model, interactive, cache_room(model)
        self._width = self._ceiling = width
        self._batch, self._waiting = Batch(model, observe), deque[SequenceState]()
        self.context_length = model.context_length

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._batch.rows)

    @property
    def wanted(self) -> int:
        return max(0, self._width - len(self._waiting))

    def add(self, sequence: SequenceState) -> None:
        self._waiting.append(sequence)

    def abort(self, sequence: SequenceState) -> None:
        if sequence in self._waiting:
            self._waiting.remove(sequence)
        else:
            self._batch.keep([row for row in self._batch.rows if row is not sequence])

    def step(self) -> Step:
        batch = self._batch
        drawn, joining = 0, self._admitted()
        rows = sorted([*batch.rows, *joining], key=attrgetter("number"))
        try:
            if joining:
                batch.admit(joining)
            drawn = batch.advance()
            staying = [row for row in rows if not (row.completion or row.is_overrun)]
            if sum(row.length for row in staying) * batch.tokens > self._room * sum(row.length for row in rows):
                staying = staying[: -(-len(staying) // 2)]
            batch.keep(staying)
        except torch.OutOfMemoryError as error:
            require_divisible(len(rows), error)
            if 4 * batch.tokens > self._room:  # something else is using the memory
                self._room = min(self._room, 3 * batch.tokens // 4)
            self._ceiling = len(rows) // 2
            batch.keep([])
        if not drawn:
            torch.cuda.empty_cache()  # past the handler, whose traceback held the failed attempt's tensors
        kept, finished = set(batch.rows), {row.name: row.result() for row in rows if row.completion}
        self._waiting.extendleft(row for row in reversed(rows) if not (row.completion or row in kept))
        self._ceiling = min(self._width, self._ceiling + len(finished))
        return Step(drawn, finished)

    def _admitted(self) -> list[SequenceState]:
        """Take rows from the queue, if enough can join to be worth a pass. Half of the room stays free for growth."""
        batch, waiting = self._batch, self._waiting
        free = self._ceiling - len(batch.rows)
        least = 1 if self._interactive else min(len(waiting), -(-len(batch.rows) // 4))
        if free < max(1, least) or not batch.is_open:
            return []
        rows, longest = list[SequenceState](), 0
        for row in islice(waiting, free):
            longest = max(longest, row.length + self._model.sizes.state_tokens)
            if batch.tokens + (len(rows) + 1) * longest > self._room // 2 and (rows or batch.rows):
                break
            rows.append(row)
        if not rows or len(rows) < least:
            return []
        rows = [rows[index] for index in self._model.runner.sampled_together([row.ids for row in rows])]
        for row in rows:
            waiting.remove(row)
        return rows
