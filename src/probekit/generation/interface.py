"""What a generator is asked for, and what it gives back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol


@dataclass(frozen=True)
class Sampling:
    """The whole distribution: nothing is added from the checkpoint. Temperature 0 is greedy."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...]
    seed: int  # its own stream of random numbers, whichever batch it lands in


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]  # without the closing end-of-sequence token
    finish_reason: Literal["stop", "length"]


OnStep = Callable[[int], object]  # told how many tokens were just drawn


class Generator(Protocol):
    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_step: OnStep | None = None
    ) -> Iterator[Completion]:
        """One completion for each request, in order, as they become ready."""
