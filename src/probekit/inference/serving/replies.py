"""Pieces of choices as OpenAI's replies: one completion, or a stream of chunks."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from probekit.engines.interface import TokenLogprobs
from probekit.inference.serving.answers import Piece
from probekit.inference.serving.messages import MessageParser
from probekit.inference.serving.prompts import Prompt
from probekit.inference.serving.protocol import ApiRequest, ChatRequest, CompletionRequest
from probekit.inference.serving.service import Service
from probekit.inference.serving.spelling import Speller, lost_space
from probekit.inference.serving.tools import CallParser
from probekit.models.text import decode

DONE = b"data: [DONE]\n\n"
_LEAST = -9999.0  # stands for minus infinity, which JSON lacks, and for a token that was not drawn


def event(content: object) -> bytes:
    return b"data: %s\n\n" % json.dumps(content).encode()


class _Spelt(NamedTuple):
    """A token's entry in the log-probabilities."""

    name: str
    logprob: float
    top: list[tuple[str, float]]
    length: int  # in the text


class Reply(ABC):
    """Each of the `prompts` has `samples` choices, in order."""

    _names: tuple[str, str, str]  # how its id begins, and the kinds of a whole reply and of a chunk

    def __init__(self, asked: ApiRequest, service: Service, prompts: Sequence[Prompt], samples: int) -> None:
        self._asked, self._prompts, self._samples = asked, prompts, samples
        self._tokenizer, self._label = service.checkpoint.tokenizer, service.probe.label
        key = f"{self._names[0]}-{uuid.uuid4().hex}"
        self._head = {"id": key, "created": int(time.time()), "model": service.checkpoint.name}
        self._given: dict[int, int] = {}  # tokens, of each choice that has begun
        self._spellers = defaultdict[int, Speller](partial(Speller, self._tokenizer))
        self._spent = 0

    def whole(self, pieces: Iterable[Piece]) -> dict[str, Any]:
        """Each piece is a whole choice."""
        choices = list(map(self._choice, sorted(pieces, key=lambda piece: piece.index)))
        return self._head | {"object": self._names[1], "choices": choices, "usage": self._usage, **self._opening}

    def chunk(self, piece: Piece) -> bytes:
        return self._chunk({**({} if self._given else self._opening), "choices": [self._choice(piece)]})

    def ending(self) -> bytes:
        options = self._asked.stream_options
        return (self._chunk({"choices": [], "usage": self._usage}) if options and options.include_usage else b"") + DONE

    @abstractmethod
    def _said(self, piece: Piece, prompt: Prompt, listed: list[TokenLogprobs], is_first: bool) -> dict[str, Any]:
        """The fields of a choice that are the kind's own."""

    @property
    def _opening(self) -> dict[str, Any]:
        return {}

    def _chunk(self, fields: dict[str, Any]) -> bytes:
        return event(self._head | {"object": self._names[2]} | fields)

    def _choice(self, piece: Piece) -> dict[str, Any]:
        prompt, is_first = self._prompts[piece.index // self._samples], piece.index not in self._given
        given = self._given.get(piece.index, 0)
        self._given[piece.index], self._spent = given + len(piece.token_ids), self._spent + piece.spent
        most, start = prompt.request.top_logprobs, len(prompt.request.prompt_ids) + given
        listed = [] if most is None else _listed(piece, start, piece.token_ids)
        listed = [each._replace(top=each.top[:most]) for each in listed]  # a forced answer has more
        said = self._said(piece, prompt, listed, is_first)
        if said.get("finish_reason") == "tool_calls":  # gpt-oss calls a tool without ever reaching its final channel
            piece = replace(piece, findings=piece.findings | {"cut_off": False})
        label = {"label": self._label} if self._label and is_first else {}
        return {
            "index": piece.index,
            "logprobs": None,
            "finish_reason": piece.finish_reason,
            "probekit": piece.findings | {"final": piece.is_finished} | label,
            **({"token_ids": piece.token_ids} if self._asked.return_token_ids else {}),
        } | said

    def _spelt(self, index: int, listed: Iterable[TokenLogprobs]) -> list[_Spelt]:
        """Of a choice's next tokens."""
        speller, as_ids, found = self._spellers[index], self._asked.return_tokens_as_token_ids, []
        for token, logprob, top in listed:
            names = {each: f"token_id:{each}" if as_ids else speller.peek(each) for each, _ in top}
            text = speller.add(token)
            names[token] = f"token_id:{token}" if as_ids else text
            named = [(names[each], max(value, _LEAST)) for each, value in top]
            found.append(_Spelt(names[token], max(logprob, _LEAST), named, len(text)))
        return found

    @property
    def _usage(self) -> dict[str, int]:
        prompt = sum(len(each.request.prompt_ids) for each in self._prompts)
        return {"prompt_tokens": prompt, "completion_tokens": self._spent, "total_tokens": prompt + self._spent}


class ChatReply(Reply):
    _names = ("chatcmpl", "chat.completion", "chat.completion.chunk")
    _asked: ChatRequest

    def __init__(self, asked: ChatRequest, service: Service, prompts: Sequence[Prompt], samples: int) -> None:
        super().__init__(asked, service, prompts, samples)
        tools = [tool.model_dump() for tool in asked.tools or () if asked.tool_choice != "none"]
        calls, (prompt,) = CallParser.of(self._tokenizer, tools) if tools else None, prompts
        tags, self._stop_ids = prompt.request.thinking_tags, service.checkpoint.stop_ids
        self._parsers = [MessageParser(self._tokenizer, prompt.text, tags, calls) for _ in range(samples)]

    @property
    def _opening(self) -> dict[str, Any]:
        return {"prompt_token_ids": self._prompts[0].request.prompt_ids} if self._asked.return_token_ids else {}

    def _said(self, piece: Piece, prompt: Prompt, listed: list[TokenLogprobs], is_first: bool) -> dict[str, Any]:
        asked, said = self._asked, dict[str, Any]()
        closing = decode(self._tokenizer, [token for token in piece.token_ids[-1:] if token in self._stop_ids])
        reasoning, content, calls = self._parsers[piece.index].add(piece.text, piece.finish_reason, closing)
        message: dict[str, Any] = {"role": "assistant"} if is_first else {}
        has_none = piece.refusal or (not (content or asked.stream) and (reasoning or calls))
        message |= {"content": None if has_none else content, "reasoning": reasoning or None}
        message |= {"refusal": piece.refusal} if piece.refusal else {}
        if calls:
            calls = calls[:1] if asked.parallel_tool_calls is False else calls
            message["tool_calls"] = [{"index": i, **call} for i, call in enumerate(calls)] if asked.stream else calls
            said["finish_reason"] = "tool_calls"
        if asked.logprobs:
            spelt = self._spelt(piece.index, listed)
            entries = [_entry(*each[:2]) | {"top_logprobs": [_entry(*top) for top in each.top]} for each in spelt]
            said["logprobs"] = {"content": entries}
        return said | {"delta" if asked.stream else "message": message}


class TextReply(Reply):
    _names = ("cmpl", "text_completion", "text_completion")
    _asked: CompletionRequest

    def __init__(self, asked: CompletionRequest, service: Service, prompts: Sequence[Prompt], samples: int) -> None:
        super().__init__(asked, service, prompts, samples)
        self._offsets: dict[int, int] = {}

    def _choice(self, piece: Piece) -> dict[str, Any]:
        if self._asked.max_tokens == 0:  # an engine reads a prompt only to draw a token
            piece = replace(piece, text="", token_ids=[], spent=0, finish_reason=piece.finish_reason and "length")
        return super()._choice(piece)

    def _said(self, piece: Piece, prompt: Prompt, listed: list[TokenLogprobs], is_first: bool) -> dict[str, Any]:
        asked, ids, sent = self._asked, prompt.request.prompt_ids, self._asked.prompt[piece.index // self._samples]
        echoes = asked.echo and is_first
        echo = (sent if isinstance(sent, str) else prompt.text) if echoes else ""
        space = lost_space(self._tokenizer, piece.token_ids[0]) if is_first and piece.token_ids else ""
        said: dict[str, Any] = {"text": echo + space + piece.text}
        said |= {"prompt_token_ids": ids} if asked.return_token_ids and is_first else {}
        if asked.logprobs is None:
            return said
        read = self._spelt(piece.index, _listed(piece, 0, ids)) if echoes else []
        # The prompt's tokens may begin with what was not sent, such as a BOS.
        start = self._offsets.get(piece.index, len(echo) - sum(each.length for each in read))
        spelt = read + self._spelt(piece.index, listed)
        *offsets, self._offsets[piece.index] = accumulate((each.length for each in spelt), initial=start)
        logprobs: dict[str, list[Any]] = {
            "tokens": [each.name for each in spelt],
            "token_logprobs": [each.logprob for each in spelt],
            # Of tokens that are spelt alike, the likeliest stays.
            "top_logprobs": [dict([each[:2], *each.top[::-1]]) for each in spelt],
            "text_offset": [max(offset, 0) for offset in offsets],
        }
        if echoes:  # a prompt's first token was drawn from nothing
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return said | {"logprobs": logprobs}


def _entry(name: str, logprob: float) -> dict[str, Any]:
    return {"token": name, "logprob": logprob, "bytes": list(name.encode())}


def _listed(piece: Piece, start: int, tokens: Sequence[int]) -> list[TokenLogprobs]:
    """A token that the model gave no probability, such as a prompt's first, gets the least."""
    found = ((token, piece.listed.get(position)) for position, token in enumerate(tokens, start))
    return [each if each and each.token == token else TokenLogprobs(token, _LEAST, []) for token, each in found]
