"""Where a job's model runs: in this process, or on Ray (see `cluster.py`)."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from probekit.models.devices import Item, Result
from probekit.models.loaded import open_model
from probekit.models.model import Model
from probekit.models.options import ModelOptions
from probekit.runtime.cluster import on_ray
from probekit.runtime.options import RayOptions


class Workers(Protocol):
    """Functions, items and results may cross to another process, and a function may run twice on one item."""

    @property
    def model(self) -> Model:
        """The model in this process. Only its config and tokenizer may be used."""

    @property
    def count(self) -> int: ...

    def ask(self, question: Callable[[Model], Result]) -> Result:
        """The answer of any one worker."""

    def map(self, task: Callable[[Model, Iterable[Item]], Iterator[Result]], items: Iterable[Item]) -> Iterator[Result]:
        """The task's results, in any order. Each worker runs it on some of the items."""


@dataclass(frozen=True)
class InProcess:
    model: Model
    count: int = 1

    def ask(self, question: Callable[[Model], Result]) -> Result:
        return question(self.model)

    def map(self, task: Callable[[Model, Iterable[Item]], Iterator[Result]], items: Iterable[Item]) -> Iterator[Result]:
        return task(self.model, items)


def open_workers(
    loading: ModelOptions, ray: RayOptions, backend: str | None = "hooks"
) -> AbstractContextManager[Workers]:
    return on_ray(loading, ray, backend) if ray.enabled else nullcontext(InProcess(open_model(loading, backend)))
