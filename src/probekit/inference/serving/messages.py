"""A response's text, as it arrives, split into the thinking, the content and the tool calls of a message."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from probekit.data.thinking import BLOCK, Tags, format_of
from probekit.inference.serving.tools import CallParser, ToolCall
from probekit.models.text import thinking_format

_SPACE = r"\s{0,4}"  # before a tag. With no limit, a model that loops on spaces would make each search slower
_NEXT = r"<\|end\|><\|start\|>assistant"  # between gpt-oss's messages, of which one reply may have several
_BEFORE_CALL = rf"|{_NEXT}(?= to=|<\|channel\|>(?:commentary|analysis to=))"  # ends its thinking too
_HEADER = rf"{_NEXT}|<\|channel\|>(?:commentary|final)<\|message\|>"


class MessageParts(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]


class MessageParser:
    """What may turn out to begin a tag is held back. So are the calls, until the response has ended."""

    def __init__(self, tokenizer: Any, prompt: str, tags: Tags, calls: CallParser | None) -> None:
        marks = format_of(prompt, "", tags, thinking_format(tokenizer, tags))
        opening, closing = re.escape(marks.open), marks.closer.pattern + (_BEFORE_CALL if marks.reply_header else "")
        thinking = {"close_pattern": rf"{_SPACE}(?:{closing})\n*"}  # spaces after it may be the indentation of code
        fields: dict[str, Any] = {"reasoning": thinking, "content": {}}
        if marks.is_opened_by(prompt):  # the model may write the tag again
            begun = "|".join(re.escape(marks.open[:end]) for end in range(1, len(marks.open)))
            thinking["open_pattern"] = rf"\A\s*+(?:{opening}\s*|(?!(?:{begun})\Z))"
        else:  # a tag anywhere else is only being talked about
            thinking["open_pattern"] = rf"(?<=\A|</{BLOCK}>\s*|</plan>\s*)\s*+(?:{opening}\s*|(?={closing}))"
            fields["block"] = {"open_pattern": rf"\A\s*<{BLOCK}>\s*", "close_pattern": rf"</{BLOCK}>\s*"}
        if marks.reply_header:
            fields["header"] = {"open_pattern": _HEADER, "close_pattern": ""}
        if calls:
            fields["calls"] = {"open_pattern": rf"(?={_SPACE}(?:{calls.opening}))", "transform": "{content}"}
        self._parser = tokenizer.get_response_parser({"start_anchor_pattern": r"\A", "fields": fields}, prefix="")
        self._calls, self._held = calls, ""
        if re.search(rf"<{BLOCK}>[^<]*$", prompt[-40:]) and not marks.is_opened_by(prompt):
            self._parser.feed(f"<{BLOCK}>")

    def add(self, text: str, finish_reason: str | None = None, closing: str = "") -> MessageParts:
        """What is new. A response that was cut off calls nothing. `closing` is the token that ended any other."""
        events = self._parser.feed(text) + (self._parser.finalize()[1] if finish_reason else [])
        new = defaultdict[str, str](str)
        for event in events:
            new[event["field"]] += event.get("text", "")
        self._held += new["calls"]
        rest, calls = self._held if finish_reason else "", list[ToolCall]()
        if rest and self._calls and finish_reason == "stop":
            rest, calls = self._calls(rest, closing)
        return MessageParts(new["block"] + new["reasoning"], new["content"] + rest, calls)
