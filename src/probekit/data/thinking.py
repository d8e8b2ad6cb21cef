"""Where a reasoning model's thinking begins and ends, whichever side wrote the opening tag."""

import re
from dataclasses import dataclass

OPEN, CLOSE = "<think>", "</think>"
BLOCK = "meta_cognition"  # the tag of the block that may come before the thinking
PREAMBLE_END = re.compile(rf"(?:^|</{BLOCK}>|</plan>)\s*$")  # of the text before a thinking span that opens a turn


@dataclass(frozen=True)
class Thinking:
    """Character offsets: `start:end` lies between the tags, and the visible reply begins at `after`."""

    start: int
    end: int
    closed: bool
    after: int


def opens_thinking(prompt: str) -> bool:
    """Whether a rendered prompt ends inside a thinking span. A tag within the question does not count."""
    before, tag, after = prompt.rpartition(OPEN)
    if not after.strip():
        return bool(tag)
    # The assistant's turn may have been started for it: "<think>\nOkay,".
    in_turn = re.search(rf"assistant(?:\W*|<\|end_header_id\|>\s*)$|</{BLOCK}>\s*$", before[-60:], re.I)
    return bool(in_turn) and not re.search(rf"{CLOSE}|<[|\uff5c]", after)


def find_thinking(response: str, opened: bool) -> Thinking | None:
    """The thinking span, if any. `opened` says that the prompt wrote the opening tag."""
    end = response.find(CLOSE)
    tag = response.find(OPEN, 0, end if end >= 0 else None)
    # Unless it is closed later, a tag in the middle of a reply is only being talked about.
    tagged = tag >= 0 and (PREAMBLE_END.search(response[:tag].rstrip()[-20:]) or (end >= 0 and not opened))
    start = tag + len(OPEN) if tagged else 0
    if end >= 0:
        return Thinking(start, end, True, len(response) - len(response[end + len(CLOSE) :].lstrip()))
    return Thinking(start, len(response), False, len(response)) if tagged or opened else None


def full_response(prompt: str, response: str, reasoning: str | None) -> str:
    """The text that follows the rendered prompt on replay. The two together hold each tag once."""
    text = _with_reasoning(response, reasoning) if reasoning and reasoning.strip() else response
    if opens_thinking(prompt):
        if not text.lstrip().startswith(OPEN):
            return text
        text = text.lstrip().removeprefix(OPEN)
        return text.removeprefix("\n") if prompt.endswith("\n") else text
    thinking = find_thinking(text, opened=False)
    if thinking is None:
        return text
    if prompt.rstrip().endswith(CLOSE):
        # The template has spent both tags on an empty span, so any thinking goes on as plain text.
        parts = text[: thinking.end].replace(OPEN, "", 1).strip(), text[thinking.after :]
        return "\n\n".join(filter(None, parts))
    if thinking.start == 0:
        return OPEN + ("" if text.startswith("\n") else "\n") + text
    return text


def _with_reasoning(response: str, reasoning: str) -> str:
    thought = reasoning.strip().removeprefix(OPEN).removesuffix(CLOSE).strip()
    if thinking := find_thinking(response, opened=False):
        if response[thinking.start : thinking.end].strip():
            return response
        response = response[thinking.after :]
    elif response.strip() != thought:
        response = response.lstrip().removeprefix(thought + "\n").lstrip()
    if not response.strip() and CLOSE not in reasoning:
        return f"{OPEN}\n{thought}"  # the model never got as far as a reply
    return f"{OPEN}\n{thought}\n{CLOSE}\n\n{response}"
