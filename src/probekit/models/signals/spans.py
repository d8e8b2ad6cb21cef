"""A trace as tokens, and which of them each pool covers."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from probekit.core.vocabulary import ATTENTION_STRIDE, STEP_MEANS
from probekit.data.grading.answers import find_answer
from probekit.data.steps import StepSplitter
from probekit.data.thinking import BLOCK, Tags, Thinking, ThinkingFormat, find_thinking, formats
from probekit.models.text import decode, locate_tokens, token_offsets, token_texts

_TAG_TOKENS = 48  # tokens that are enough for some white space and a tag spelt letter by letter
_BETWEEN_TURNS = "\n\n"
_NONE = np.array([], dtype=np.int64)


class OpenThinking(NamedTuple):
    """The first and the last count of a response's tokens after which its thinking span is open."""

    marks: ThinkingFormat
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Spans:
    """Positions count from the start of the prompt."""

    tokenizer: Any
    prompt: np.ndarray
    response: np.ndarray
    first_tokens: int
    choices: Sequence[str] = ()
    lead: str = ""  # see `answer_lead`
    thinking_tags: Tags = ()
    question: str = ""  # by which the grader finds the answer
    whole_question: str = ""  # with the earlier turns of a chat
    step_ends: Sequence[int] = ()  # each step's last token in the response, if the trace itself says where they end
    turns: Sequence[tuple[int, int]] = ()  # of a `Transcript`: the [start, end) of each of the assistant's

    def __len__(self) -> int:
        return len(self.prompt) + len(self.response)

    def positions(self, pool: str) -> np.ndarray:
        everything = np.arange(len(self.response))
        match pool:
            case "prompt":
                span = np.array([-1])
            case "mean" | "tokens":
                span = everything
            case "last":
                span = everything[-1:]
            case "first":
                span = everything[self._opening_tag_tokens :][: self.first_tokens]
            case "think":
                span = self._overlapping(self._thinking.start, self._thinking.end) if self._thinking else _NONE
            case "answer":
                span = self._answer()
            case "steps":
                span = self._step_ends
            case "step_means":
                span = everything[: self._step_ends.max(initial=-1) + 1]
            case _:
                raise AssertionError(pool)
        return span + len(self.prompt)

    def queries(self, pool: str) -> np.ndarray:
        """The positions whose attention rows stand for a pool: a long span is sampled."""
        if pool == "rows":
            return np.concatenate([self.positions("prompt"), self.queries("tokens")])
        span = self.positions(pool)
        if pool == STEP_MEANS:
            return np.union1d(span[::ATTENTION_STRIDE], self.positions("steps"))
        return np.union1d(span[::ATTENTION_STRIDE], span[-1:]) if pool in ("mean", "tokens", "think") else span

    @property
    def open_thinking(self) -> OpenThinking | None:
        return self._as_written[1]

    def opening(self, tokens: int) -> "Spans":
        """With no more than the first tokens of its response, or of its first turn."""
        return Spans(self.tokenizer, self.prompt, self.response[: min([tokens, *np.diff(self.turns[:1]).flat])], 1)

    def offsets(self, text: str) -> np.ndarray:
        """The [start, end) of each token of the pool `tokens`, in the response as it is stored."""
        return token_offsets(self.tokenizer, self.response.tolist(), text)

    def question_start(self, question: str) -> int:
        """The position of the question's first token, or 0 if the prompt does not quote the question."""
        text, ranges = locate_tokens(self.tokenizer, self.prompt.tolist())
        return int(np.searchsorted(ranges[:, 1], max(text.rfind(question.strip()), 0), side="right"))

    @cached_property
    def _opening_tag_tokens(self) -> int:
        text, ranges = locate_tokens(self.tokenizer, self.response[:_TAG_TOKENS].tolist())
        tags = [tag for each in formats(self.thinking_tags) for tag in (each.open, each.reply_header) if tag]
        ends = [text.index(tag) + len(tag) for tag in tags if text.lstrip().startswith(tag)]
        return int(np.searchsorted(ranges[:, 1], ends[0], side="right")) if ends else 0

    @cached_property
    def _located(self) -> tuple[str, np.ndarray]:
        return locate_tokens(self.tokenizer, self.response.tolist())

    @cached_property
    def _thinking(self) -> Thinking | None:
        return find_thinking(decode(self.tokenizer, self.prompt.tolist()), self._located[0], self.thinking_tags)

    def _overlapping(self, start: int, end: int) -> np.ndarray:
        text, ranges = self._located
        return np.flatnonzero((ranges[:, 1] > start) & (ranges[:, 0] < end)) if text[start:end].strip() else _NONE

    def _answer(self) -> np.ndarray:
        if self._thinking and not self._thinking.closed:
            return _NONE
        text = self._located[0]
        reply = self._thinking.after if self._thinking else len(text) - len(text.rpartition(f"</{BLOCK}>")[2])
        found = find_answer(self.lead + text[reply:], choices=self.choices, question=self.question)
        start = reply - len(self.lead)
        return self._overlapping(max(reply, start + found.start), start + found.end) if found else _NONE

    @property
    def _step_ends(self) -> np.ndarray:
        return np.array(self.step_ends) if self.step_ends else self._as_written[0]

    @cached_property
    def _as_written(self) -> tuple[np.ndarray, OpenThinking | None]:
        """Each step's last token and the thinking, as live generation sees them. The response's end ends a step too."""
        splitter = StepSplitter(decode(self.tokenizer, self.prompt.tolist()), self.thinking_tags)
        marks, open_at, ends = splitter.thinking, [0] if splitter.thinking else [], np.zeros(len(self.response), bool)
        for position, piece in enumerate(token_texts(self.tokenizer, self.response.tolist())):
            ends[position] = splitter.add(piece)
            if splitter.thinking:
                marks = splitter.thinking
                open_at.append(position + 1)
        ends[-1:] |= splitter.has_begun
        return np.flatnonzero(ends), OpenThinking(marks, open_at[0], open_at[-1]) if marks else None


class Transcript(Spans):
    """Its `response` runs from the assistant's first turn to the end of its last. Pools skip the turns of others."""

    def positions(self, pool: str) -> np.ndarray:
        match pool:
            case "prompt" | "first":
                return self._turns[0].positions(pool)
            case "last" | "answer":
                return self._turns[-1].positions(pool)
            case "steps":
                return np.array([end - 1 for _, end in self.turns])
        return np.concatenate([turn.positions("tokens" if pool == STEP_MEANS else pool) for turn in self._turns])

    @property
    def open_thinking(self) -> None:
        return None

    @cached_property
    def text(self) -> str:
        """The assistant's turns, as a store keeps them."""
        return _BETWEEN_TURNS.join(turn._located[0] for turn in self._turns)

    def offsets(self, text: str) -> np.ndarray:
        texts, ranges = zip(*(turn._located for turn in self._turns), strict=True)
        starts = np.cumsum([0, *(len(each + _BETWEEN_TURNS) for each in texts[:-1])])
        return np.concatenate([own + start for own, start in zip(ranges, starts, strict=True)])

    @cached_property
    def _turns(self) -> list[Spans]:
        """Each is a response to all that comes before it."""
        ids = np.concatenate([self.prompt, self.response])
        plain = Spans(**{item.name: getattr(self, item.name) for item in fields(self) if item.name != "turns"})
        return [replace(plain, prompt=ids[:start], response=ids[start:end]) for start, end in self.turns]


def first_in_each_doubling(seen: np.ndarray) -> np.ndarray:
    """Which of these rising token counts are the first in 1-7, 8-15, 16-31 and so on.

    That depends on the past alone. Evenly spread steps would tell a probe how long the response is going to be.
    """
    return np.diff(np.log2(np.maximum(seen, 4)).astype(int), prepend=0) > 0
