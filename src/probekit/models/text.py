"""Between text and token ids: chat templates, exact decoding, and where each token lies in the text."""

import json
import re
import unicodedata
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

import jinja2
import numpy as np

from probekit.core.errors import ProbekitError
from probekit.data.prompts import Turns
from probekit.data.thinking import ThinkingFormat, formats

TODAY = datetime(2025, 1, 1)  # for templates that print the date, so that a job resumed tomorrow has the same prompts
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_NO_SYSTEM = "If it has no system role, move that text into --prompt-template, or the column into --context-column."
_OTHER_TEMPLATE = (
    "Use a model whose template takes that; or give each trace its rendered text in `prompt` and `response`, "
    "without the chat."
)
_AS_TEXT = (
    "Use a model whose template takes tools; or, for `extract` and `score`, pass --tools-as-text to write them into "
    "the turns."
)


class TemplateRefusal(ProbekitError):
    """Its arguments are what a chat template does with a chat, and the remedy."""

    def __str__(self) -> str:
        return " ".join(self.args)


def chat_messages(message: str, system: str | None, history: Turns = ()) -> list[Mapping[str, Any]]:
    opening = [] if system is None else [{"role": "system", "content": system}]
    return [*opening, *history, {"role": "user", "content": message}]


def bos_of(tokenizer: Any) -> str:
    """The token that it puts before any text, if there is one."""
    return tokenizer.bos_token if tokenizer.encode("a")[0] == tokenizer.bos_token_id else ""


def render_prompt(
    tokenizer: Any,
    message: str,
    system: str | None,
    history: Turns = (),
    tools: Turns = (),
    tool_turns: Turns = (),
    variables: Mapping[str, Any] | None = None,
    **switches: Any,
) -> str:
    """The text that the model continues, special tokens included. `variables` and `switches` go to `render_chat`."""
    turns = [*chat_messages(message, system, history), *tool_turns]
    return render_chat(tokenizer, turns, tools, **{**(variables or {}), **switches})


def render_chat(
    tokenizer: Any, turns: Turns, tools: Turns = (), *, replied: bool = False, today: datetime = TODAY, **switches: Any
) -> str:
    """Up to the model's turn, or to the end of it if it has `replied`. Refuses a template that leaves a part out."""
    render = partial(render_unchecked, tokenizer, replied=replied, today=today, switches=switches)
    text = render(turns, tools)
    if turns[1:] or tools:
        marks = _Marks()
        marked = render(list(map(marks.turn, turns)), list(map(marks.tool, tools)))
        if lost := marks.missing_from(marked):
            cause = "The model's chat template" if tokenizer.chat_template else "The model has no chat template, and so"
            remedy = _AS_TEXT if all(part.startswith("tool") for part in lost) else _OTHER_TEMPLATE
            remedy = _NO_SYSTEM if lost == ["system turns"] else remedy
            raise TemplateRefusal(f"{cause} leaves out the chat's {' and '.join(lost)}.", remedy)
    return text


def render_unchecked(
    tokenizer: Any,
    turns: Turns,
    tools: Turns,
    replied: bool = False,
    today: datetime = TODAY,
    switches: Mapping[str, object] | None = None,
) -> str:
    if not tokenizer.chat_template:
        return bos_of(tokenizer) + "\n\n".join(filter(None, (turn["content"] for turn in turns))) + "\n"
    template = tokenizer.get_chat_template(tools=list(tools) or None)
    options = {"chat_template": _DATE.sub(lambda call: repr(today.strftime(call[2])), template), "tokenize": False}
    options |= {"tools": list(tools) or None, "add_generation_prompt": not replied, **(switches or {})}
    try:
        if any(turn.get("tool_calls") for turn in turns):
            with suppress(TypeError):  # most templates want arguments as objects, and a few join them as text
                return tokenizer.apply_chat_template([_with_arguments(turn, dict) for turn in turns], **options)
        return tokenizer.apply_chat_template([_with_arguments(turn, str) for turn in turns], **options)
    except (jinja2.TemplateError, TypeError) as error:
        plain = not tools and all(turn.keys() == {"role", "content"} for turn in turns)
        has_tools = tools or any(turn["role"] == "tool" or turn.get("tool_calls") for turn in turns)
        remedy = _AS_TEXT if has_tools else _NO_SYSTEM if plain else _OTHER_TEMPLATE
        raise TemplateRefusal(f"The model's chat template refused the prompt: {error}.", remedy) from None


def _with_arguments(turn: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """The turn as templates take it. They have two names for its thinking."""
    calls = []
    for call in turn.get("tool_calls") or ():
        arguments = call["function"]["arguments"]
        if kind is str and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    thinking = None if calls and turn["content"] else turn.get("reasoning_content")  # gpt-oss refuses all three
    return {**turn, **({"tool_calls": calls} if calls else {}), **({"thinking": thinking} if thinking else {})}


class _Marks:
    """Adds a word of its own to each part of a chat, to see which come through a template.

    Looking for the parts themselves would not do, since templates trim, escape and reformat them.
    """

    def __init__(self) -> None:
        self._parts: dict[str, str] = {}

    def turn(self, turn: Mapping[str, Any]) -> dict[str, Any]:
        part = "tool results" if turn["role"] == "tool" else f"{turn['role']} turns"
        marked = {**turn, "content": turn["content"] and f"{turn['content']}{self._new(part)}"}
        if calls := turn.get("tool_calls"):
            marked["tool_calls"] = [call | {"function": self._call(call["function"])} for call in calls]
        return marked

    def tool(self, tool: Mapping[str, Any]) -> dict[str, Any]:
        function = tool["function"] if isinstance(tool["function"], dict) else {}
        return {**tool, "function": function | {"name": f"{function.get('name')}{self._new('tools')}"}}

    def missing_from(self, text: str) -> list[str]:
        found = set(re.findall(r"probekit\d+mark", text))
        return list(dict.fromkeys(part for word, part in self._parts.items() if word not in found))

    def _call(self, function: Mapping[str, Any]) -> dict[str, Any]:
        word = self._new("tool_calls")
        arguments = word if isinstance(function["arguments"], str) else {"value": word}
        return {"name": function["name"] + self._new("tool_calls"), "arguments": arguments}

    def _new(self, part: str) -> str:
        word = f"probekit{len(self._parts)}mark"
        self._parts[word] = part
        return word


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
        tokenizer.decode(encode(tokenizer, text), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for text in (decode(tokenizer, ids), *texts)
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
        self._waiting = [*self._waiting, token]  # not in place, since a copy shares the list
        text = self._decode(self._before + self._waiting, False)
        if text.endswith("\ufffd") and not last and self._may_complete(text):
            return None
        known = len(self._decode(self._before, False))
        self._before, self._waiting = self._waiting, []
        return text[known:]

    def _may_complete(self, text: str) -> bool:
        """A character has at most four tokens, but the one that ends it may also begin the next."""
        if len(self._waiting) < 4:
            return True
        earlier = self._decode(self._before + self._waiting[:-3], False)
        return len(text.rstrip("\ufffd")) > len(earlier.rstrip("\ufffd"))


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
        piece = detokenizer.add(token, count == len(ids))
        if piece is not None:
            ranges += [(len(text), len(text) + len(piece))] * (count - len(ranges))
            text += piece
    return text, np.array(ranges, dtype=np.int64).reshape(-1, 2)


def token_offsets(tokenizer: Any, ids: list[int], text: str) -> np.ndarray:
    """Each token's [start, end) in the text that the ids stand for, or -1 throughout if they do not spell it."""
    decoded, ranges = locate_tokens(tokenizer, ids)
    if text.startswith(decoded):
        return ranges
    own = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)  # it may normalise
    return np.array(own.offset_mapping[: len(ids)]) if own.input_ids[: len(ids)] == ids else np.full_like(ranges, -1)


def thinking_format(tokenizer: Any, tags: Sequence[str] = ()) -> ThinkingFormat | None:
    """The user's own, or the one in the chat template, or else in the vocabulary; None if the model cannot think."""
    if tags:
        return formats(tags)[0]
    places = (str(tokenizer.chat_template), tokenizer.added_tokens_encoder)
    return next((each for place in places for each in formats() if (each.sign or each.open) in place), None)
