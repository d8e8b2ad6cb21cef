"""Between text and token ids: chat templates, exact decoding, and where each token lies in the text."""

import re
import unicodedata
from collections.abc import Container, Sequence
from datetime import datetime
from typing import Any

import jinja2
import numpy as np

from probekit.core.errors import ProbekitError
from probekit.data.thinking import ThinkingFormat, formats

History = Sequence[dict[str, str]]  # the turns of a chat before its last message, each with a role and content
_TODAY = datetime(2025, 1, 1)  # for templates that print the date, so that a job resumed tomorrow has the same prompts
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def chat_messages(message: str, system: str | None, history: History = ()) -> list[dict[str, str]]:
    opening = [] if system is None else [{"role": "system", "content": system}]
    return [*opening, *history, {"role": "user", "content": message}]


def bos_of(tokenizer: Any) -> str:
    """The token that it puts before any text, if there is one."""
    return tokenizer.bos_token if tokenizer.encode("a")[0] == tokenizer.bos_token_id else ""


def render_prompt(tokenizer: Any, message: str, system: str | None, history: History = (), **switches: object) -> str:
    """The text that the model continues, special tokens included. `switches` go to the chat template."""
    if not tokenizer.chat_template:
        texts = filter(None, [system, *(turn["content"] for turn in history)])
        return bos_of(tokenizer) + "\n\n".join([*texts, message]) + "\n"
    messages = chat_messages(message, system, history)
    try:
        template = _DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), tokenizer.get_chat_template())
        return tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=True, **switches
        )
    except jinja2.TemplateError as error:
        raise ProbekitError(
            f"The model's chat template refused the prompt: {error}. "
            "If it has no system role, move the text of --system into --prompt-template."
        ) from None


def encode(tokenizer: Any, text: str) -> list[int]:
    """The ids of rendered text, which already holds any special tokens."""
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    """The text of the ids, verbatim: some tokenizers count thinking tags as special tokens."""
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def spellings(tokenizer: Any, ids: Sequence[int], *texts: str) -> list[str]:
    """The ids and the texts, in a form that is equal if the ids spell the text.

    Tools differ in what they do with special tokens, spacing and broken characters, so those are left out. Every one
    is encoded, since that may normalise it, as Qwen's tokenizer does to NFC. An accent then stands apart from its
    letter, so that a piece of the text is still a piece of the whole.
    """
    plain = (
        tokenizer.decode(encode(tokenizer, text), skip_special_tokens=True) for text in (decode(tokenizer, ids), *texts)
    )
    return ["".join(unicodedata.normalize("NFD", text).replace("\ufffd", "").split()) for text in plain]


def response_end(tokenizer: Any, stops: Container[int], response: Sequence[int]) -> int:
    """The length without a closing end-of-sequence token, and without the newline that templates add to it."""
    end = len(response)
    if end > 1 and response[-2] in stops and not decode(tokenizer, response[-1:]).strip():
        end -= 1
    while end and response[end - 1] in stops:
        end -= 1
    return end


class IncrementalDetokenizer:
    """The text that each token adds, as tokens arrive. A token that ends within a character adds none yet.

    tokenizers' `DecodeStream` cannot be flushed at the last token, and holds invalid bytes back without limit.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._decode = tokenizer.backend_tokenizer.decode
        self._before: list[int] = []  # a token decodes differently at the start of a text, so these come along
        self._waiting: list[int] = []

    def add(self, token: int, last: bool = False) -> str | None:
        self._waiting.append(token)
        text = self._decode(self._before + self._waiting, False)
        if text.endswith("\ufffd") and len(self._waiting) < 4 and not last:
            return None
        known = len(self._decode(self._before, False))
        self._before, self._waiting = self._waiting, []
        return text[known:]


def token_texts(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    detokenizer = IncrementalDetokenizer(tokenizer)
    return [detokenizer.add(token, count == len(ids)) or "" for count, token in enumerate(ids, 1)]


def locate_tokens(tokenizer: Any, ids: list[int]) -> tuple[str, np.ndarray]:
    """The decoded text and each token's [start, end) in it. Tokens that share a character share its range.

    Encoding the text again would give offsets too, but not always for the same ids.
    """
    detokenizer, text = IncrementalDetokenizer(tokenizer), ""
    ranges: list[tuple[int, int]] = []
    for count, token in enumerate(ids, 1):
        if (piece := detokenizer.add(token, count == len(ids))) is not None:
            ranges += [(len(text), len(text) + len(piece))] * (count - len(ranges))
            text += piece
    return text, np.array(ranges, dtype=np.int64).reshape(-1, 2)


def thinking_format(tokenizer: Any, tags: Sequence[str] = ()) -> ThinkingFormat | None:
    """The user's own, or the one in the chat template, or else in the vocabulary; None if the model cannot think."""
    if tags:
        return formats(tags)[0]
    places = (str(tokenizer.chat_template), tokenizer.added_tokens_encoder)
    return next((each for place in places for each in formats() if (each.sign or each.open) in place), None)
