"""What every engine does. A kind needs only `_settings` and `_sample`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch

from probekit.core.errors import ProbekitError
from probekit.core.resources import ResourceEstimate
from probekit.engines.batch import sampling_memory
from probekit.engines.client import KEY_NAME
from probekit.engines.interface import Completion, Intervention, Observer, Request, Sampling, Step
from probekit.engines.options import EngineOptions, ServerOptions
from probekit.engines.projector import Projector
from probekit.engines.replay import replay_response
from probekit.engines.scheduling import Scheduler, SequenceState
from probekit.models.checkpoints import Checkpoint
from probekit.models.loaded import open_model
from probekit.models.model import Model
from probekit.models.options import ModelOptions
from probekit.models.runtime.options import RayOptions
from probekit.models.runtime.workers import Workers, device_capacity

NamedRequests = Mapping[str, Request]


@dataclass
class EngineSetup:
    """All that an engine of any kind is made from."""

    loading: ModelOptions
    batch_size: int | None = None
    choice: EngineOptions = field(default_factory=EngineOptions)
    remote: ServerOptions = field(default_factory=ServerOptions)
    ray: RayOptions = field(default_factory=RayOptions)
    opened: Model | None = None  # the model, if the job has it already
    workers: Workers | None = None  # likewise
    key_names: Sequence[str] = (KEY_NAME,)  # the variables that may hold the server's key

    @cached_property
    def model(self) -> Model:
        return self.opened or open_model(self.loading)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """An engine that has the weights elsewhere may run a model that probekit itself could not."""
        if self.opened or self.loading.is_loaded:
            return self.model.checkpoint
        return Checkpoint(self.loading.model, self.loading.revision)


class Engine(ABC):
    """Making one loads no weights. Unless its kind can do better, it observes a response by replaying it here."""

    is_remote = False  # whether it is a server's, with weights and habits that we cannot see
    fills_memory = False  # whether it must be unloaded before another model can run
    serving_width = 32  # responses that it samples at once for `serve`, by default

    def __init__(self, setup: EngineSetup) -> None:
        self.setup, self.checkpoint = setup, setup.checkpoint
        self.observer: Observer | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def model(self) -> Model:
        """In this process."""
        return self.setup.model

    def with_observer(self, observer: Observer) -> Self:
        """The same engine, on the same weights. Its completions carry what the observer's trackers found."""
        if observer.may_stop and not isinstance(self, ScheduledEngine):
            raise ProbekitError("Stopping a response early needs live scores. Use our own sampler, or --engine vllm.")
        observed = copy.copy(self)
        observed.observer = observer
        return observed

    def with_intervention(self, intervention: Intervention) -> Self:
        """The same engine, on the same weights, with their activations changed."""
        raise ProbekitError("Steering needs our own sampler. Leave --engine, --server and --workers out.")

    def generate(self, requests: NamedRequests, sampling: Sampling) -> Iterator[Step]:
        """Each completion comes as soon as it is ready."""
        if self.observer is None:
            yield from self._sample(requests, sampling)
        else:
            yield from self._sample_observed(requests, sampling, self.observer)

    def complete(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """All the completions, in order."""
        named, found = {str(index): request for index, request in enumerate(requests)}, dict[str, Completion]()
        for step in self.generate(named, sampling):
            found |= step.finished
        return [found[name] for name in named]

    def scheduler(self, width: int) -> Scheduler:
        """For requests that come and go while others run. With an observer, each needs a tracker."""
        raise ProbekitError("Serving needs our own sampler, or --engine vllm.")

    def settings(self) -> dict[str, Any]:
        """What, beside the sampling options and the weights, decides the samples. No weights are loaded for it."""
        return self._settings() | (self.observer.settings if self.observer else {})

    def fingerprint(self) -> dict[str, Any]:
        """What a file records of the weights, under `weights`. That is None if they cannot be seen."""
        return self.model.weight_settings if self._has_projections else {"weights": None}

    def context_limit(self) -> int:
        """The most tokens in a trace, which may be fewer than the model takes. It may have to start to know."""
        return self.checkpoint.context_length

    def memory(self, lengths: Sequence[int]) -> ResourceEstimate:
        """What sampling traces of up to these lengths takes."""
        if self._has_projections:  # our own copy reads one response at a time
            return sampling_memory(self.model, 1, max(lengths, default=0))
        return ResourceEstimate(device_capacity(torch.device("cpu")))

    def reserve(self, weight_bytes: int) -> None:  # noqa: B027
        """Leave room for other models of this size, which run while it does."""

    def unload(self) -> None:  # noqa: B027
        """Free the memory that it samples with. It loads again when it is next asked."""

    def close(self) -> None:
        """Stop all that it started."""
        self.unload()

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The kind's own part of `settings`."""

    @abstractmethod
    def _sample(self, requests: NamedRequests, sampling: Sampling) -> Iterator[Step]:
        """With no observer. If there is no request, it starts nothing."""

    @property
    def _has_projections(self) -> bool:
        return bool(self.observer and self.observer.projections)

    def _sample_observed(self, requests: NamedRequests, sampling: Sampling, observer: Observer) -> Iterator[Step]:
        projector = Projector(observer.projections)

        def replayed(name: str, completion: Completion) -> Completion:
            if completion.refusal:
                return completion
            prompt = tuple(completion.prompt_ids or requests[name].prompt_ids)
            if len(prompt) + len(completion.token_ids) > self.checkpoint.context_length:
                return Completion.refused(f"The server's response outgrew the context of {self.checkpoint.name}.")
            tracker = observer.watch(name, replace(requests[name], prompt_ids=prompt), sampling)
            projected = replay_response(self.model, projector, prompt, completion.token_ids, all_layers=True)
            tracker.take(completion.token_ids, projected, True)
            return tracker.annotate(completion)

        for drawn, finished in self._sample(requests, sampling):
            yield Step(drawn, {name: replayed(name, each) for name, each in finished.items()})


class ScheduledEngine(Engine):
    """One that is stepped from here, and observes each token as it is drawn."""

    def scheduler(self, width: int) -> Scheduler:
        return self._scheduler(self.observer, width, interactive=True)

    @abstractmethod
    def _scheduler(self, observer: Observer | None, width: int | None, interactive: bool = False) -> Scheduler:
        """At most `width` responses run at once. None is as many as suit it."""

    def _sample(self, requests: NamedRequests, sampling: Sampling) -> Iterator[Step]:
        return self._sample_observed(requests, sampling, None)

    def _sample_observed(
        self, requests: NamedRequests, sampling: Sampling, observer: Observer | None
    ) -> Iterator[Step]:
        if not requests:
            return
        scheduler = self._scheduler(observer, self.setup.batch_size)

        def begin(name: str) -> SequenceState:
            tracker = observer.watch(name, requests[name], sampling) if observer else None
            tokenizer = self.checkpoint.tokenizer
            return SequenceState(name, requests[name], sampling, scheduler.context_length, tracker, tokenizer)

        yield from scheduler.run(map(begin, requests))
