"""What an engine is asked for, what it gives back, and what may observe or change its work."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from probekit.models.checkpoints import Checkpoint
from probekit.models.model import Model

CONFIDENCE = 0  # the first column of a token's projected values. Those of each `SignalProjection` follow, in order
_CUT_BY_CONTEXT = "the response was cut off by a context of {} tokens"


@dataclass(frozen=True)
class Sampling:
    """The whole distribution: nothing is added from the checkpoint. Temperature 0 is greedy."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    stop_at: tuple[str, ...] = ()  # a response keeps the token that completes one of these, and ends there
    thinking_budget: int | None = None  # tokens of thinking, after which its closing tag is forced


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...]
    seed: int  # its own stream of random numbers, whichever batch it lands in
    messages: Sequence[Mapping[str, Any]] = ()  # the same prompt for a server that takes no ids, if they can say it
    opening: tuple[int, ...] = ()  # tokens that the response must begin with; local models only
    limit: int | None = None  # of new tokens, if below that of the sampling
    choices: tuple[str, ...] = ()  # of its problem, by which a tracker finds the answer
    lead: str = ""  # of its prefill, likewise
    thinking_tags: tuple[str, ...] = ()  # the user's own, likewise
    question: str = ""  # likewise
    forced: int | None = None  # the only token that may be drawn; vLLM only
    candidates: tuple[int, ...] = ()  # the completion's `logprobs` are those of these tokens, as the first one
    schema: str = ""  # of the JSON that a chat server must reply with
    top_logprobs: int | None = None  # a scheduler then lists each token's log-probability, and this many of the top
    with_prompt_logprobs: bool = False  # and those of the prompt's tokens too

    def too_long(self, context_length: int) -> str | None:
        if len(self.prompt_ids) < context_length:
            return None
        return f"The prompt's {len(self.prompt_ids)} tokens leave no room in a context of {context_length}."

    def room(self, sampling: Sampling, context_length: int) -> int:
        return min(self.limit or sampling.max_new_tokens, context_length - len(self.prompt_ids))


@dataclass(frozen=True)
class Completion:
    """The fields with defaults come from servers, or from a tracker."""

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

    def within(self, context_length: int, request: Request, checkpoint: Checkpoint) -> "Completion":
        """With a warning, if it was cut off by a server's or an engine's context that is below the model's own."""
        filled = len(request.prompt_ids) + len(self.token_ids) >= context_length
        if not (filled and self.finish_reason == "length" and context_length < checkpoint.context_length - 1):
            return self
        return replace(self, warnings=(*self.warnings, _CUT_BY_CONTEXT.format(context_length)))

    @property
    def fields(self) -> dict[str, Any]:
        return {**self.extra, **({"warnings": list(self.warnings)} if self.warnings else {})}


def cut_off_at(warnings: Iterable[str]) -> int | None:
    """The context that cut a response off, if `Completion.within` warned of one."""
    matches = (re.fullmatch(_CUT_BY_CONTEXT.format(r"(\d+)"), warning) for warning in warnings)
    return next((int(match[1]) for match in matches if match), None)


class TokenLogprobs(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens in its place, in order


class Step(NamedTuple):
    """What an engine has done since it last reported."""

    drawn: int  # tokens
    finished: dict[str, Completion]  # by the request's name


class SignalProjection(NamedTuple):
    """Its columns of a token's projected values are `(values - centre) @ matrix`."""

    signal: str
    layer: int | None
    centre: np.ndarray
    matrix: np.ndarray


class Tracker(Protocol):
    """It follows one response."""

    may_close: bool  # whether it may yet close the thinking. It is then given each token's values at once
    closes: bool  # whether the thinking is to close, and the answer to be forced, after the latest token that it took
    checks_answers: bool  # whether such an answer stands only if it `accepts` it. Until then it is given no more

    def accepts(self, text: str, confidence: float) -> bool:
        """From a forced answer's text after the cue, whether to end with it, or else to drop it and think on."""

    def take(self, tokens: list[int], projected: np.ndarray, finished: bool) -> int | None:
        """From the response so far and its new [token, column] values, a length to cut it to, or None to go on.

        The very first values are those of the prompt's last token.
        """

    def annotate(self, completion: Completion) -> Completion:
        """With what it found."""


class Observer(Protocol):
    """An engine projects each token's signals on the device, and hands those few numbers to the response's tracker."""

    projections: list[SignalProjection]
    settings: dict[str, Any]  # which tell it from any other, and are recorded with the samples
    confidences: Literal["unused", "wanted", "required"]  # a server may give none
    reads_prompt_logits: bool  # whether it needs the top-k values of the prompt's last token
    is_live: bool  # whether tokens must reach its trackers as they come, even from a server
    may_stop: bool  # whether its trackers cut responses short, or close their thinking

    def watch(self, name: str, request: Request, sampling: Sampling) -> Tracker: ...


class Intervention(Protocol):
    """A change to the model's activations while it samples."""

    @property
    def settings(self) -> dict[str, Any]:
        """Which are recorded with the samples."""

    def applied(self, model: Model) -> AbstractContextManager[None]: ...
