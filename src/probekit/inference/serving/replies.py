"""Pieces of choices as OpenAI's replies: one completion, or a stream of chunks."""

import json
import time
import uuid
from collections.abc import Iterable
from typing import Any

from probekit.inference.serving.answers import Piece
from probekit.inference.serving.protocol import ChatRequest

DONE = b"data: [DONE]\n\n"


def event(content: object) -> bytes:
    return b"data: %s\n\n" % json.dumps(content).encode()


class Reply:
    def __init__(self, chat: ChatRequest, model: str, prompt_ids: tuple[int, ...], label: object) -> None:
        """`label` is what the probe predicts, if that is not correctness."""
        self._chat, self._prompt_ids, self._label = chat, prompt_ids, {"label": label} if label else {}
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._begun: set[int] = set()
        self._spent = 0

    def whole(self, pieces: Iterable[Piece]) -> dict[str, Any]:
        """Each piece is a whole choice."""
        choices = [self._choice(piece, "message") for piece in sorted(pieces, key=lambda piece: piece.index)]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage, **self._prompt}

    def chunk(self, piece: Piece) -> bytes:
        return self._chunk({**({} if self._begun else self._prompt), "choices": [self._choice(piece, "delta")]})

    def ending(self) -> bytes:
        options = self._chat.stream_options
        return (self._chunk({"choices": [], "usage": self._usage}) if options and options.include_usage else b"") + DONE

    def _chunk(self, fields: dict[str, Any]) -> bytes:
        return event(self._head | {"object": "chat.completion.chunk"} | fields)

    def _choice(self, piece: Piece, key: str) -> dict[str, Any]:
        role = {} if piece.index in self._begun else {"role": "assistant"}
        said = {"content": None, "refusal": piece.refusal} if piece.refusal else {"content": piece.text}
        self._begun.add(piece.index)
        self._spent += piece.spent
        return {
            "index": piece.index,
            key: role | said,
            "logprobs": None,
            "finish_reason": piece.finish_reason,
            "probekit": piece.findings | {"final": piece.is_finished} | (self._label if role else {}),
            **({"token_ids": piece.token_ids} if self._chat.return_token_ids else {}),
        }

    @property
    def _prompt(self) -> dict[str, Any]:
        return {"prompt_token_ids": self._prompt_ids} if self._chat.return_token_ids else {}

    @property
    def _usage(self) -> dict[str, int]:
        prompt = len(self._prompt_ids)
        return {"prompt_tokens": prompt, "completion_tokens": self._spent, "total_tokens": prompt + self._spent}
