"""The generator whose models are probekit's own: one in this process, or one in each worker."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from probekit.core.digests import Identity
from probekit.core.resources import ResourceEstimate
from probekit.engines.interface import Completion, OnStep, Request, Sampling
from probekit.engines.local import LocalGenerator, LocalScheduler
from probekit.engines.rows import complete_batches
from probekit.models.model import Model
from probekit.models.runtime.workers import InProcess, Workers, capacity


class PoolGenerator:
    def __init__(self, workers: Workers, batch_size: int | None) -> None:
        self._workers, self._batch_size = workers, batch_size
        self.checkpoint = workers.model.checkpoint
        self.is_here = isinstance(workers, InProcess)

    def settings(self) -> dict[str, Any]:
        return {"dtype": self._workers.model.dtype_name}

    def fingerprint(self) -> Identity[Any]:
        return self._workers.ask(attrgetter("identity"))

    def unload(self) -> None:
        self._workers.model.unload()

    def batch_size(self, requests: int) -> int:
        each = max(1, -(-requests // self._workers.count))
        return self._batch_size or min(self._workers.ask(attrgetter("batch_rows")), each)

    def memory(self, lengths: Sequence[int]) -> ResourceEstimate:
        rows = min(len(lengths), self.batch_size(len(lengths)))
        estimate = self._workers.ask(partial(_memory, rows, max(lengths, default=0)))
        return replace(estimate, workers=self._workers.count)

    def complete(
        self, batches: Iterable[Mapping[str, Request]], sampling: Sampling, on_step: OnStep
    ) -> Iterator[dict[str, Completion]]:
        task, seen = partial(_complete, sampling, self._batch_size, on_step if self.is_here else None), set[str]()
        for completions in self._workers.map(task, batches):
            if not self.is_here:  # the batch of a worker that died is sampled again
                completions = {name: each for name, each in completions.items() if name not in seen}
                seen.update(completions)
                on_step(sum(len(each.token_ids) for each in completions.values()))
            yield completions


def _complete(
    sampling: Sampling,
    width: int | None,
    on_step: OnStep | None,
    model: Model,
    batches: Iterable[Mapping[str, Request]],
) -> Iterator[dict[str, Completion]]:
    def scheduler() -> LocalScheduler:
        return LocalScheduler(LocalGenerator(model), width or model.batch_rows)

    return complete_batches(scheduler, batches, sampling, on_step or (lambda _: None))


def _memory(rows: int, longest: int, model: Model) -> ResourceEstimate:
    logits = 3 * 4 * model.config.vocab_size
    tokens = rows * (longest + model.sizes.state_tokens)
    cache = int(1.25 * min(tokens, LocalGenerator(model).room) * model.sizes.cache_bytes)
    blocks = min(rows * longest, max(longest, model.batch_tokens)) * model.sizes.block_bytes
    return ResourceEstimate(capacity(model), 0, cache + rows * logits + blocks, logits, model.weight_bytes)
