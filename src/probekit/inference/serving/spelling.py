"""Tokens as they read in the middle of a text. Alone, one may lose its space, or be only a part of a character."""

from copy import copy
from typing import Any

from probekit.models.text import IncrementalDetokenizer, decode, encode


class Speller:
    """It follows one text. As in vLLM, a character of several tokens belongs to the last, and the others are empty."""

    def __init__(self, tokenizer: Any) -> None:
        self._start = IncrementalDetokenizer(tokenizer)
        for token in encode(tokenizer, "a"):
            self._start.add(token)
        self._text = copy(self._start)
        self._alone: dict[int, str | None] = {}

    def add(self, token: int) -> str:
        return self._text.add(token) or ""

    def peek(self, token: int) -> str:
        """How this token would read as the next one."""
        if token not in self._alone:
            self._alone[token] = copy(self._start).add(token)
        return self._alone[token] or copy(self._text).add(token) or ""


def lost_space(tokenizer: Any, token: int) -> str:
    """What decoding drops from a text that begins with this token, as SentencePiece does."""
    return " " if Speller(tokenizer).add(token) == " " + decode(tokenizer, [token]) else ""
