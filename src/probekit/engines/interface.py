"""What a generator is asked for, and what it gives back."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from probekit.core.digests import Identity
from probekit.core.resources import ResourceEstimate
from probekit.models.checkpoints import Checkpoint


@dataclass(frozen=True)
class Sampling:
    """The whole distribution: nothing is added from the checkpoint. Temperature 0 is greedy."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    stop_at: tuple[str, ...] = ()  # a response keeps the token that completes one of these, and ends there


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...]
    seed: int  # its own stream of random numbers, whichever batch it lands in
    messages: Sequence[Mapping[str, Any]] = ()  # the same prompt for a server that takes no ids, if they can say it
    opening: tuple[int, ...] = ()  # tokens that the response must begin with; local models only
    limit: int | None = None  # of new tokens, if below that of the sampling
    choices: tuple[str, ...] = ()  # of its problem, by which a watcher finds the answer
    lead: str = ""  # of its prefill, likewise
    thinking_tags: tuple[str, ...] = ()  # the user's own, likewise
    question: str = ""  # likewise
    forced: int | None = None  # the only token that may be drawn; vLLM only
    candidates: tuple[int, ...] = ()  # the completion's `logprobs` are those of these tokens, as the first one
    schema: str = ""  # of the JSON that a chat server must reply with

    def too_long(self, context: int) -> str | None:
        length = len(self.prompt_ids)
        return f"The prompt's {length} tokens leave no room in a context of {context}." if length >= context else None

    def room(self, sampling: Sampling, context: int) -> int:
        return min(self.limit or sampling.max_new_tokens, context - len(self.prompt_ids))


@dataclass(frozen=True)
class Completion:
    """The fields with defaults come from servers, or from watching the response."""

    token_ids: list[int]  # without the closing end-of-sequence token
    finish_reason: Literal["stop", "length"]
    text: str | None = None  # if it is not simply what the ids spell
    reasoning: str | None = None
    prompt_ids: list[int] | None = None  # if the server rendered the prompt
    warnings: tuple[str, ...] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)  # further fields of the trace
    closing: int | None = None  # the end-of-sequence token that a local model drew
    refusal: str | None = None  # why there is no response. Such a completion is never stored

    @classmethod
    def refused(cls, why: str) -> "Completion":
        return cls([], "length", refusal=why)

    def within(self, context: int, request: Request, checkpoint: Checkpoint) -> "Completion":
        """With a warning, if it was cut off by a server's or an engine's context that is below the model's own."""
        filled = len(request.prompt_ids) + len(self.token_ids) >= context
        if not (filled and self.finish_reason == "length" and context < checkpoint.context - 1):
            return self
        return replace(self, warnings=(*self.warnings, f"the response was cut off by a context of {context} tokens"))

    @property
    def fields(self) -> dict[str, Any]:
        return {**self.extra, **({"warnings": list(self.warnings)} if self.warnings else {})}


OnStep = Callable[[int], object]  # told how many tokens were just drawn


class Generator(Protocol):
    checkpoint: Checkpoint
    is_here: bool  # whether it samples in this process

    def settings(self) -> dict[str, Any]:
        """What, beside the sampling options, decides the samples. No weights are loaded for it."""

    def fingerprint(self) -> Identity[Any]:
        """Of the weights, if they can be seen."""

    def unload(self) -> None:
        """Free the memory that it samples with. It loads again when it is next asked."""

    def batch_size(self, requests: int) -> int: ...

    def memory(self, lengths: Sequence[int]) -> ResourceEstimate:
        """What sampling traces of up to these lengths takes."""

    def complete(
        self, batches: Iterable[Mapping[str, Request]], sampling: Sampling, on_step: OnStep
    ) -> Iterator[dict[str, Completion]]:
        """Completions under their requests' names, as they become ready."""
