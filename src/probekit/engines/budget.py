"""Closing the thinking, at its budget or when a tracker says so: which tokens of a response are then not drawn."""

from collections.abc import Sequence
from typing import Any

from probekit.data.steps import ANSWER_CUE
from probekit.data.thinking import ThinkingFormat, ThinkingState, formats
from probekit.engines.interface import Request
from probekit.models.text import IncrementalDetokenizer, decode, encode

_LEAST_ANSWER = 3  # tokens: two braces, and what is in them


class ThinkingBudget:
    """It counts the response's tokens after the opening tag. Nothing is forced unless some reply fits in `limit`."""

    def __init__(self, budget: int | None, request: Request, tokenizer: Any, limit: int) -> None:
        self._budget, self._tokenizer, self._limit = budget, tokenizer, limit
        self._detokenizer = IncrementalDetokenizer(tokenizer)
        self._span = ThinkingState(decode(tokenizer, request.prompt_ids), formats(request.thinking_tags))
        self._due: int | None = None  # the response's length when the budget is spent
        self.forced: dict[int, int] = {}  # by position in the response, unless the model closes the span before then
        self._set_aside: tuple[int | None, dict[int, int]] = None, {}  # by `answer_now`
        self._plan(())

    def follow(self, tokens: Sequence[int]) -> None:
        """Call it after each token, with the response so far."""
        if self._due is None or (self.forced and len(tokens) <= self._due):
            self._span.add(self._detokenizer.add(tokens[-1]) or "")
            self._plan(tokens)

    def answer_now(self, position: int) -> bool:
        """Close the span at this position, with the very tokens of a forced answer. It says whether those fit."""
        assert self._span.open
        closing = encode(self._tokenizer, self._span.open.closing + ANSWER_CUE)
        if position + len(closing) + _LEAST_ANSWER > self._limit:
            return False
        self._set_aside = self._due, self.forced
        self._due, self.forced = position, dict(enumerate(closing, position))
        return True

    def think_on(self) -> None:
        """Undo `answer_now`. The tokens since then were not followed."""
        self._due, self.forced = self._set_aside

    def _plan(self, tokens: Sequence[int]) -> None:
        marks = self._span.open
        if marks is None:
            self.forced = {}
        elif self._budget and self._due in (None, len(tokens)):
            self._due = self._due or len(tokens) + self._budget
            closing = self._closing(marks, tokens if len(tokens) == self._due else ())
            self.forced = dict(enumerate(closing, self._due)) if self._due + len(closing) < self._limit else {}

    def _closing(self, marks: ThinkingFormat, tokens: Sequence[int]) -> list[int]:
        """Only the rest of a tag of several tokens, if the model has begun it."""
        tag = encode(self._tokenizer, marks.close + marks.spacing[2])
        begun = max((count for count in range(1, len(tag)) if list(tokens[-count:]) == tag[:count]), default=0)
        return tag[begun:] if begun else encode(self._tokenizer, marks.closing)
