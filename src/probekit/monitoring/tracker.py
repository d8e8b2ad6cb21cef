"""One response's running score, from the readings of its tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit

from probekit.data.thinking import CLOSE, OPEN, opens_thinking
from probekit.generation.interface import Completion
from probekit.models.text import Speller, decode
from probekit.monitoring.sensor import CONFIDENCE, PARTIAL, WHOLE
from probekit.probing.reach import is_far
from probekit.probing.saved import Probe
from probekit.signals.spans import BLANK_LINE, Spans

FAR = "the model's values lay far from the probe's training data, so its scores may mean little"
_DIGITS = 4


@dataclass(frozen=True)
class Token:
    position: int
    token_id: int
    text: str
    score: float | None  # on the last token, that of the whole response
    confidence: float | None
    far: bool


class Tracker:
    """Its first reading is that of the prompt's last token."""

    def __init__(
        self, probe: Probe | None, tokenizer: Any, prompt: Sequence[int], on_token: Callable[[Token], None] | None
    ) -> None:
        self._probe, self._tokenizer, self._prompt, self._on_token = probe, tokenizer, prompt, on_token
        self._partial = probe._partial if probe else None
        self._speller, self._text = Speller(tokenizer), _Text(opens_thinking(decode(tokenizer, prompt)))
        self._wholes: list[np.ndarray] = []  # [token, column] for each call of `take`
        self._total: Any = 0.0
        self._latest = (round(self._partial.prior, _DIGITS) if self._partial else None), False
        self._was_far = False
        self.scores: list[float | None] = []
        self.confidences: list[float | None] = []
        self.score: float | None = None
        self.thinking: list[int] = []  # the first and last count of tokens after which the span was open

    def take(self, tokens: Sequence[int], readings: np.ndarray, finished: bool, choices: Sequence[str] = ()) -> None:
        """`tokens` is the response so far, and `finished` says that these readings are its last."""
        first = not self._wholes
        self._wholes.append(readings[:, WHOLE].copy())
        final = self._whole(tokens, choices) if finished else None
        for reading in readings[first:]:
            position = len(self.scores)
            last = finished and position + 1 == len(tokens)
            text = self._speller.add(tokens[position], last) or ""
            step_ends = self._text.add(text)
            if self._text.thinking:
                self.thinking = [(self.thinking or [position + 1])[0], position + 1]
            score, far = final if final and last else self._running(reading, position + 1, step_ends)
            confidence = float(reading[CONFIDENCE])
            self._was_far |= far
            self.scores.append(score)
            self.confidences.append(None if math.isnan(confidence) else round(confidence, _DIGITS))
            if self._on_token:
                self._on_token(Token(position, tokens[position], text, score, self.confidences[-1], far))
        if final:
            self.score = final[0]

    def annotate(self, completion: Completion, **more: Any) -> Completion:
        count = len(completion.token_ids)
        scores = {"score": self.score, "scores": self.scores[:count]} if self._probe else {}
        thinking = {"thinking_tokens": self.thinking} if self.thinking else {}
        extra = scores | {"confidences": self.confidences[:count]} | thinking | more
        return replace(completion, extra=extra, warnings=completion.warnings + (FAR,) * self._was_far)

    def _running(self, reading: np.ndarray, seen: int, step_ends: bool) -> tuple[float | None, bool]:
        probe, partial = self._probe, self._partial
        if partial:
            if partial.pool == "mean":
                self._total = self._total + reading[PARTIAL].astype(np.float64)
            elif not step_ends:
                return self._latest
            pooled = self._total / seen if partial.pool == "mean" else reading[PARTIAL]
            self._latest = (
                round(float(partial.scores(np.asarray(pooled[0]), np.asarray(seen))), _DIGITS),
                bool(is_far(pooled[1:])),
            )
        elif probe and (probe.pool != "first" or seen <= probe.recipe["first_tokens"]):  # not calibrated
            self._total += (margin := float(reading[WHOLE][0]))
            margin = {"prompt": self._wholes[0][0, 0], "last": margin}.get(probe.pool or "", self._total / seen)
            self._latest = round(float(expit(margin + probe.bias)), _DIGITS), False
        return self._latest

    def _whole(self, tokens: Sequence[int], choices: Sequence[str]) -> tuple[float | None, bool]:
        if not (probe := self._probe):
            return None, False
        prompt, response = (np.array(ids, dtype=np.int64) for ids in (self._prompt, tokens))
        spans = Spans(self._tokenizer, prompt, response, probe.recipe["first_tokens"], choices)
        span = (spans.queries if probe.signal == "attention" else spans.positions)(probe.pool or "")
        if not len(span):
            return None, False
        pooled = np.concatenate(self._wholes)[span - len(prompt) + 1].mean(0, dtype=np.float64)
        return (float(expit(pooled[0] + probe.bias)) if np.isfinite(pooled[0]) else None), bool(is_far(pooled[1:]))


class _Text:
    """What matters of a growing text: where its steps end, and whether it is inside the thinking span."""

    def __init__(self, opened: bool) -> None:
        self.thinking, self._may_open = opened, not opened
        self._recent = self._line = ""

    def add(self, piece: str) -> bool:
        """Whether this piece completes a blank line."""
        if self._may_open:
            self._recent = (self._recent + piece).lstrip()
            self.thinking = self._recent.startswith(OPEN)
            self._may_open = not self.thinking and OPEN.startswith(self._recent)
        elif self.thinking:
            self._recent = self._recent[-len(CLOSE) :] + piece
            self.thinking = CLOSE not in self._recent
        line = self._line + piece
        ends = [match.end() for match in BLANK_LINE.finditer(line)] if "\n" in piece else []
        rest = line[ends[-1] :] if ends else line
        self._line = rest[len(rest.rstrip()) - 1 :] if rest.strip() else ""
        return bool(ends)
