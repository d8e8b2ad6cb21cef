"""Where a reasoning model's thinking begins and ends, in its family's format, whichever side wrote the opening tag."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

OPEN, CLOSE = "<think>", "</think>"
BLOCK = "meta_cognition"  # the tag of the block that may come before the thinking
PREAMBLE_END = re.compile(rf"(?:^|</{BLOCK}>|</plan>)\s*$")  # of the text before a thinking span that opens a turn
_TURN_START = re.compile(
    rf"assistant(?:\W*|<\|(?:end_header_id|im_sep)\|>\s*)$|(?:</{BLOCK}>|turn>model|\[/INST\])\s*$", re.IGNORECASE
)

Tags = tuple[str, ...]  # the user's own opening and closing tags, or none


@dataclass(frozen=True)
class Thinking:
    """Character offsets: `start:end` lies between the tags, and the visible reply begins at `after`."""

    start: int
    end: int
    closed: bool
    after: int


@dataclass(frozen=True)
class ThinkingFormat:
    open: str
    close: str
    spacing: tuple[str, str, str] = ("", "", "")  # as the model writes it: after `open`, and on each side of `close`
    close_pattern: str = ""  # if `close` has other forms
    reply_header: str = ""  # what begins a reply that has no thinking, if it is not an empty span
    switch: tuple[str, object, object] | None = None  # a chat template's variable, and its values for on and off
    sign: str = ""  # what shows the format in a chat template or a vocabulary, if `open` is several tokens

    @property
    def opening(self) -> str:
        return self.open + self.spacing[0]

    @property
    def closing(self) -> str:
        return self.spacing[1] + self.close + self.spacing[2]

    @cached_property
    def closer(self) -> re.Pattern[str]:
        return re.compile(self.close_pattern or re.escape(self.close))

    def is_opened_by(self, prompt: str) -> bool:
        """Whether a rendered prompt ends inside a thinking span. A tag within the question does not count."""
        before, tag, after = prompt.rpartition(self.open)
        if not after.strip():
            return bool(tag)
        # The assistant's turn may have been started for it: "<think>\nOkay,".
        return bool(
            _TURN_START.search(before[-60:]) and not self.closer.search(after) and not re.search("<[|\uff5c]", after)
        )

    def begins(self, response: str) -> bool:
        before, tag, _ = response.partition(self.open)
        return bool(tag and PREAMBLE_END.search(before.rstrip()[-20:]))

    def find(self, response: str, opened: bool) -> Thinking | None:
        """The thinking span, if any. `opened` says that the prompt wrote the opening tag."""
        end = self.closer.search(response)
        tag = response.find(self.open, 0, end.start() if end else None)
        # Unless it is closed later, a tag in the middle of a reply is only being talked about.
        tagged = tag >= 0 and (self.begins(response) or (end and not opened))
        start = tag + len(self.open) if tagged else 0
        if end:
            return Thinking(start, end.start(), True, len(response) - len(response[end.end() :].lstrip()))
        return Thinking(start, len(response), False, len(response)) if tagged or opened else None

    def joined(self, prompt: str, response: str, reasoning: str | None) -> str:
        """The text that follows the rendered prompt on replay. The two together hold each tag once."""
        text = self._with_reasoning(response, reasoning) if reasoning and reasoning.strip() else response
        if self.is_opened_by(prompt):
            if not text.lstrip().startswith(self.open):
                return text
            text = text.lstrip().removeprefix(self.open)
            return text.removeprefix("\n") if prompt.endswith("\n") else text
        thinking = self.find(text, opened=False)
        if thinking is None:
            return self.headed(prompt, text)
        if prompt.rstrip().endswith(self.reply_header or self.close):
            # The template has spent both tags on an empty span, so any thinking goes on as plain text.
            parts = text[: thinking.end].replace(self.open, "", 1).strip(), text[thinking.after :]
            return "\n\n".join(filter(None, parts))
        if thinking.start == 0 and not (self.reply_header and thinking.end == 0):
            return (self.open if text.startswith("\n") else self.opening) + text
        return text

    def headed(self, prompt: str, reply: str) -> str:
        """A reply that begins the turn, in a format that has no text outside its channels."""
        needs_header = _TURN_START.search(prompt[-60:]) and reply and not reply.startswith(self.sign)
        return self.reply_header + reply if needs_header else reply

    def _with_reasoning(self, response: str, reasoning: str) -> str:
        thought = reasoning.strip().removeprefix(self.open).removesuffix(self.close).strip()
        if thinking := self.find(response, opened=False):
            if response[thinking.start : thinking.end].strip():
                return response
            response = response[thinking.after :]
        elif response.strip() != thought:
            response = response.lstrip().removeprefix(thought + "\n").lstrip()
        if not response.strip() and self.close not in reasoning:
            return self.opening + thought  # the model never got as far as a reply
        return self.opening + thought + self.closing + response


THINK = ThinkingFormat(OPEN, CLOSE, ("\n", "\n", "\n\n"))
_FINAL = "<|channel|>final<|message|>"
_CHANNELS = ThinkingFormat(  # gpt-oss
    "<|channel|>analysis<|message|>",
    f"<|end|><|start|>assistant{_FINAL}",
    close_pattern=r"(?:<\|end\|>\s*<\|start\|>assistant)?<\|channel\|>final(?: ?<\|constrain\|>\w*)?<\|message\|>",
    reply_header=_FINAL,
    sign="<|channel|>",
)
FORMATS = (
    _CHANNELS,
    ThinkingFormat(
        "<|channel>thought", "<channel|>", ("\n", "", ""), switch=("enable_thinking", True, False), sign="<|channel>"
    ),  # Gemma 4
    ThinkingFormat("<seed:think>", "</seed:think>"),
    THINK,
    ThinkingFormat("[THINK]", "[/THINK]", switch=("reasoning_effort", "high", "none")),  # Mistral
)
# What is left of gpt-oss's channels when a server strips special tokens.
_STRIPPED = re.compile(r"\s*analysis(?=[\w$\\(\[{#]|.*assistantfinal)(.*?)(?:assistantfinal(.*))?", re.DOTALL)
_RECENT = 200  # characters, which are enough for any tag and what may come before it


class ThinkingState:
    """Whether a growing response is inside its thinking span. `open` is that span's format, or else None."""

    def __init__(self, prompt: str, known: Sequence[ThinkingFormat]) -> None:
        self.open = next((each for each in known if each.is_opened_by(prompt)), None)
        self._may_open, self._recent = [] if self.open else list(known), ""

    def add(self, piece: str) -> None:
        text = self._recent + piece
        if self.open:
            self.open, self._recent = None if self.open.closer.search(text) else self.open, text[-_RECENT:]
        elif self._may_open:
            self.open = next((each for each in self._may_open if each.begins(text)), None)
            self._may_open = [] if self.open else [each for each in self._may_open if each.open not in text]
            self._recent = re.sub(r"\s\s+", " ", text)[-_RECENT:]


def formats(tags: Sequence[str] = ()) -> tuple[ThinkingFormat, ...]:
    """The one that has these tags, or else all."""
    if not tags:
        return FORMATS
    return next(
        ((each,) for each in FORMATS if (each.open, each.close) == tuple(tags)), (ThinkingFormat(tags[0], tags[1]),)
    )


def format_of(
    prompt: str, response: str, tags: Sequence[str] = (), usual: ThinkingFormat | None = None
) -> ThinkingFormat:
    """The format that the prompt opens, or the response begins with, or closes. `usual` is the model's own."""
    known = formats(tags)
    found = [each for each in known if each.is_opened_by(prompt)]
    found = found or [each for each in known if each.begins(response)]
    found = found or sorted(
        (each for each in known if each.closer.search(response)), key=lambda each: each is not THINK
    )
    return found[0] if found else known[0] if tags else usual or THINK


def with_channels_restored(response: str) -> str:
    stripped = _STRIPPED.fullmatch(response)
    if not stripped:
        return response
    return _CHANNELS.open + stripped[1] + ("" if stripped[2] is None else _CHANNELS.close + stripped[2])


def full_response(
    prompt: str, response: str, reasoning: str | None, tags: Sequence[str] = (), usual: ThinkingFormat | None = None
) -> str:
    """The text that follows the rendered prompt on replay, for a model whose own format is `usual`."""
    response = with_channels_restored(response) if usual is _CHANNELS else response
    return format_of(prompt, response, tags, usual).joined(prompt, response, reasoning)


def find_thinking(prompt: str, response: str, tags: Sequence[str] = ()) -> Thinking | None:
    marks = format_of(prompt, response, tags)
    return marks.find(response, marks.is_opened_by(prompt))
