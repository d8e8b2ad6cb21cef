"""What the two runners share: their interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from probekit.models.parts import Parts
from probekit.models.runners.attention import Observe

TokenIds = tuple[int, ...]


class Layout(Protocol):
    """The tokens of a batch of traces, as one pass takes them."""

    slots: list[np.ndarray]  # for each trace, where each of its positions is among the tokens of the pass
    size: int


class Cache(Protocol):
    """Rows are padded on the left, so that every row writes its next token to one column."""

    @property
    def length(self) -> int: ...

    @property
    def tokens(self) -> int:
        """That it has memory for, over all rows and with their padding."""

    @property
    def positions(self) -> Tensor:
        """[row, column], and negative in each row's padding."""

    def drop(self, finished: list[int]) -> list[int]:
        """Remove these rows, and return each remaining row's old index."""


class Fork(NamedTuple):
    """Where a branch leaves a trace."""

    trace: int
    length: int  # of the prompt and the response so far


Extend = Callable[[Mapping[int, Sequence[int]]], Tensor]  # from more ids, by branch, to its last [branch, hidden] state


class Branches(ABC):
    """Other tokens after some places in a batch of traces. Each branch has the number of its fork."""

    needs_replay = False  # whether `keep` must first see each layer's attention in a replay of the traces

    def keep(self, call: Any) -> None:
        raise NotImplementedError

    @abstractmethod
    def groups(self) -> Iterator[tuple[Sequence[int], Extend]]:
        """The branches that can grow together, and how. Finish with one group before asking for the next."""


class Runner(ABC):
    """A way to run tokens through a network. States are those that the decoder gives to the head."""

    name: str
    can_join = False  # whether new rows may join those in a cache
    notes: Sequence[str] = ()  # what the user should know of its limits on this model

    def __init__(self, parts: Parts, batch_tokens: int) -> None:
        self.parts, self.batch_tokens = parts, batch_tokens

    def passes(self, lengths: Sequence[int]) -> list[list[int]]:
        """The traces of these lengths, by index, in groups that may share a pass."""
        return [list(range(len(lengths)))]

    def read_prefix(self, ids: np.ndarray) -> Cache | None:
        """A cache of the tokens that many traces begin with, if this runner can lay them out after one."""
        return None

    @abstractmethod
    def lay_out(self, traces: Sequence[tuple[np.ndarray, np.ndarray]], prefix: Any = None) -> Layout:
        """`traces` holds the whole prompt ids and response ids of each. `prefix` is from `read_prefix`."""

    @abstractmethod
    def replay(self, layout: Any, observe: Observe | None = None) -> Tensor:
        """[token, hidden] states."""

    @abstractmethod
    def branches(self, traces: Sequence[np.ndarray], forks: Sequence[Fork], prefix: Any = None) -> Branches:
        """`traces` holds all the ids of each, and the forks are in order. `prefix` is that of their replay."""

    def sampled_together(self, prompts: Sequence[TokenIds]) -> list[int]:
        """The indices of the prompts that can be in a batch with the first."""
        return list(range(len(prompts)))

    @abstractmethod
    def prefill(self, prompts: list[TokenIds], max_new_tokens: int) -> tuple[Cache, Tensor]:
        """A cache of the prompts, and the [row, hidden] state at each one's last token."""

    def join(self, cache: Any, new: Any) -> Cache:
        raise NotImplementedError

    def rewind(self, cache: Any, row: int, tokens: int) -> bool:
        """Take a row's last tokens out of the cache, if that can be done. A recurrent state cannot be wound back."""
        return False

    @abstractmethod
    def empty_cache(self, max_new_tokens: int) -> Cache:
        """For one row."""

    @abstractmethod
    def most_tokens(self, cache: Any) -> int:
        """How many tokens `extend` may add to this cache at once, if it has one row."""

    @abstractmethod
    def extend(self, cache: Any, ids: Tensor, observe: Observe | None = None) -> Tensor:
        """[row, token, hidden] states of ids that follow those in the cache, and join it.

        The pass may hold earlier tokens too, so hooks and `observe` must take the last ones.
        """
