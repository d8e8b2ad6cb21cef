"""Where a job's model runs: in this process, or on Ray (see `commands/cluster.py`)."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

from probekit.models.model import Model

Item = TypeVar("Item")
Result = TypeVar("Result")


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
