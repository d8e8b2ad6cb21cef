"""Where a job's model runs: in this process, or on Ray with one model in each actor.

Actors only compute. The command's own process reads the input and writes every result, so they need no shared
file system, and the work of one that dies is simply handed to another. Ray's own `max_task_retries` and `ActorPool`
keep a task with its actor, so it would wait for a lost machine while the other workers stood idle.
"""

import logging
import os
import signal
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from probekit.core.console import warn
from probekit.core.errors import ProbekitError, missing_extra
from probekit.core.resources import Capacity
from probekit.models.devices import Item, Result, free_memory
from probekit.models.loaded import open_model
from probekit.models.model import Model
from probekit.models.options import ModelOptions
from probekit.models.runtime.options import RayOptions

_Function = Callable[[Model], Iterable[Any]]
_TRIES = 5
_WARN_AFTER = 60  # seconds without a worker, before the user is told
_IDENTITY = attrgetter("fingerprint", "checkpoint.config_settings", "tokenizer_fingerprint", "dtype_name")


@dataclass(frozen=True)
class InProcess:
    """One worker. A `Cluster` has the same methods, but may run a function twice, and in another process."""

    model: Model  # in this process; callers may use only its config and tokenizer
    count: int = 1

    def ask(self, question: Callable[[Model], Result]) -> Result:
        """The answer of any one worker."""
        return question(self.model)

    def map(self, task: Callable[[Model, Iterable[Item]], Iterator[Result]], items: Iterable[Item]) -> Iterator[Result]:
        """The task's results, in any order. Each worker runs it on some of the items."""
        return task(self.model, items)


@contextmanager
def open_workers(loading: ModelOptions, options: RayOptions, backend: str | None = "hooks") -> Iterator["Workers"]:
    if not options.enabled:
        model = open_model(loading, backend)
        try:
            yield InProcess(model)
        finally:
            model.unload()  # a later stage may load its own
        return
    if loading.is_loaded:
        raise ProbekitError("Workers cannot share a loaded model. Give its name or folder, or leave workers out.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if not options.ray_address:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, keeps Ray on loopback
    try:
        import ray
    except ImportError:
        raise missing_extra("--workers or --ray-address", "ray") from None
    here = Model(loading.model, loading.revision, "cpu", backend=backend)  # so a mistake shows before Ray starts
    joined = ray.is_initialized()  # by the user, who will also shut it down
    with ExitStack() as cleanup:
        if not joined:
            cleanup.callback(ray.shutdown)
            _start(ray, options)
        with closing(Cluster(ray, loading, options, here, alone=not (joined or options.ray_address))) as cluster:
            yield cluster


def _start(ray: Any, options: RayOptions) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    if options.ray_address:
        try:
            ray.init(options.ray_address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise ProbekitError(
                f"Cannot join a Ray cluster at {options.ray_address}: {error} Check --ray-address with `ray status`."
            ) from None
    else:
        cpus = (options.workers or 1) * (options.cpus_per_worker or 1)
        ray.init(
            "local",
            num_cpus=max(cpus, torch.get_num_threads()),
            object_store_memory=2**30,
            include_dashboard=False,
            logging_level=logging.ERROR,
        )
    if signal.getsignal(signal.SIGTERM) != on_sigterm:  # Ray puts in a handler of its own
        signal.signal(signal.SIGTERM, on_sigterm or signal.SIG_DFL)


class _Actor:
    def __init__(self, load: Callable[[], Model], threads: int) -> None:
        torch.set_num_threads(threads)
        self._model = cache(load)  # not called here, where an error would pass for a crash

    def call(self, function: _Function) -> Iterator[Any]:
        """As a generator, so that Ray hands over each result as it comes."""
        yield from (result for result in function(self._model()))  # Ray drives it with `send`


class Cluster:
    """An actor gets work only once it has shown the same model as the others. One that dies is replaced, and
    while its replacement waits for a machine, the rest carry on.
    """

    def __init__(self, ray: Any, loading: ModelOptions, options: RayOptions, here: Model, alone: bool) -> None:
        self._ray = ray
        resources = ray.cluster_resources()
        has_gpus = loading.device != "cpu" and (resources.get("GPU") or loading.device != "auto")
        gpus = float(bool(has_gpus)) if options.gpus_per_worker is None else options.gpus_per_worker
        if not (alone or gpus) and loading.device == "auto" and options.gpus_per_worker is None:
            warn("the Ray cluster has no GPU now, so its CPUs are used. --device cuda would wait for one.")
        self.count = options.workers or (max(1, int(resources.get("GPU", 0) / gpus)) if gpus else 1)
        if alone and self.count * gpus > resources.get("GPU", 0):
            raise ProbekitError(
                f"{self.count} workers with {gpus:g} GPU(s) each need more than the {resources.get('GPU', 0):g} "
                "here. Lower --workers or --gpus-per-worker, or join a cluster with --ray-address."
            )
        cpus = options.cpus_per_worker or (int(resources["CPU"]) // self.count if alone else 1)
        folder = Path(loading.model).expanduser()
        name = str(folder.resolve()) if folder.is_dir() else loading.model
        device = loading.device if gpus else "cpu"
        there = partial(Model, name, here.revision, device, loading.dtype, here.backend_name, spread=gpus > 1)
        self._launch = partial(ray.remote(num_cpus=cpus, num_gpus=gpus)(_Actor).remote, there, cpus)
        self._actors = [self._launch() for _ in range(self.count)]
        self._identity: object = None
        self.model = Model(here.checkpoint, None, "cpu", self.ask(attrgetter("dtype_name")), here.backend_name)

    def close(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor)

    def ask(self, question: Callable[[Model], Result]) -> Result:
        return next(self._schedule(partial(_answer, question), ()))[1]

    def map(self, task: Callable[[Model, Iterable[Item]], Iterator[Result]], items: Iterable[Item]) -> Iterator[Result]:
        self._identity = self._identity or self.ask(_IDENTITY)
        identify = partial(_answer, _IDENTITY)
        for function, result in self._schedule(identify, (partial(_on_one, task, item) for item in items)):
            if function is not identify:
                yield result
            elif result != self._identity:
                raise ProbekitError(
                    f"The workers differ in their weights, config, tokenizer or dtype: {self._identity} and {result}. "
                    "Give every machine the same model, and name the --dtype."
                )

    def _schedule(self, first: _Function, tasks: Iterable[_Function]) -> Iterator[tuple[_Function, Any]]:
        """Each result, with its function. Every actor runs `first` before any task, and a task runs on one actor."""
        fresh, again, deaths = iter(tasks), deque[_Function](), Counter[_Function]()
        running = {actor.call.remote(first): (actor, first) for actor in self._actors}
        idle: list[Any] = []
        while True:
            while call := (again.popleft() if again else next(fresh, None)):
                if not idle:
                    again.appendleft(call)  # so the next task is ready before an actor is
                    break
                actor = idle.pop()
                running[actor.call.remote(call)] = actor, call
            working = any(call is not first for _, call in running.values())
            if idle and not working:
                return
            done = self._next(running, idle=not working)
            actor, call = running.pop(done)
            try:
                result = self._ray.get(next(done))
            except StopIteration:
                idle.append(actor)
                deaths.pop(call, None)
            except self._ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, ProbekitError):
                    raise error.cause from None
                raise RuntimeError("A task failed on a Ray worker.") from error
            except self._ray.exceptions.RayError as error:
                deaths[call] += 1
                actor = self._replace(actor, deaths[call], error)
                running[actor.call.remote(first)] = actor, first
                if call is not first:
                    again.append(call)
            else:
                running[done] = actor, call
                yield call, result

    def _next(self, running: Iterable[Any], idle: bool) -> Any:
        done, _ = self._ray.wait(list(running), timeout=_WARN_AFTER)
        if idle and not done:
            warn("no Ray worker is ready yet. They may be loading; `ray status` shows if they lack resources.")
        return (done or self._ray.wait(list(running))[0])[0]

    def _replace(self, actor: Any, deaths: int, error: Exception) -> Any:
        if deaths >= _TRIES + self.count:
            raise ProbekitError(
                f"Ray workers died {deaths} times on the same work ({type(error).__name__}). They may lack "
                "memory: use fewer --workers or smaller batches. Finished work is kept."
            ) from error
        warn("a Ray worker died. Another takes over its work.")
        self._ray.kill(actor)
        self._actors[self._actors.index(actor)] = replacement = self._launch()
        return replacement


Workers = InProcess | Cluster


def _on_one(task: Callable[[Model, Iterable[Item]], Iterator[Result]], item: Item, model: Model) -> Iterator[Result]:
    return task(model, [item])


def _answer(question: Callable[[Model], Result], model: Model) -> list[Result]:
    return [question(model)]


def device_capacity(*devices: torch.device, weights_loaded: bool = False) -> Capacity:
    return Capacity(devices[0].type == "cuda", sum(map(free_memory, devices)), weights_loaded)


def capacity(model: Model) -> Capacity:
    return device_capacity(*model.devices, weights_loaded=model.is_loaded)
