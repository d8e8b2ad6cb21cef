"""Our own sampler on Ray, with one copy of the model in each worker."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from probekit.core.resources import ResourceEstimate
from probekit.engines.batch import sampling_memory
from probekit.engines.engine import Engine, EngineSetup, NamedRequests
from probekit.engines.interface import Completion, Sampling, Step
from probekit.engines.kinds.local import LocalEngine
from probekit.models.model import Model
from probekit.models.runtime.workers import open_workers


class RayEngine(Engine):
    def __init__(self, setup: EngineSetup) -> None:
        self._started = ExitStack()
        self._workers = setup.workers or self._started.enter_context(open_workers(setup.loading, setup.ray))
        super().__init__(replace(setup, opened=self._workers.model))

    def fingerprint(self) -> dict[str, Any]:
        return self._workers.ask(attrgetter("weight_settings"))

    def memory(self, lengths: Sequence[int]) -> ResourceEstimate:
        rows = min(len(lengths), self._batch_size(len(lengths)))
        estimate = self._workers.ask(partial(sampling_memory, rows=rows, longest=max(lengths, default=0)))
        return replace(estimate, workers=self._workers.count)

    def close(self) -> None:
        self._started.close()

    def _settings(self) -> dict[str, Any]:
        return {"dtype": self.model.dtype_name}

    def _sample(self, requests: NamedRequests, sampling: Sampling) -> Iterator[Step]:
        if not requests:
            return
        named, size, seen = list(requests.items()), self._batch_size(len(requests)), set[str]()
        batches = (dict(named[start : start + size]) for start in range(0, len(named), size))
        for completions in self._workers.map(partial(_sample_on_worker, sampling, self.setup.batch_size), batches):
            new = {name: each for name, each in completions.items() if name not in seen}
            seen.update(new)  # the batch of a worker that died is sampled again
            yield Step(sum(len(each.token_ids) for each in new.values()), new)

    def _batch_size(self, requests: int) -> int:
        each = max(1, -(-requests // self._workers.count))
        return self.setup.batch_size or min(self._workers.ask(attrgetter("batch_rows")), each)


def _sample_on_worker(
    sampling: Sampling, width: int | None, model: Model, batches: Iterable[NamedRequests]
) -> Iterator[dict[str, Completion]]:
    for batch in batches:
        yield from (step.finished for step in LocalEngine(model, width).generate(batch, sampling) if step.finished)
