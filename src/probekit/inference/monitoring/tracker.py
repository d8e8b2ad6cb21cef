"""One response's running score, from the readings of its tokens."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypedDict

import numpy as np
from scipy.special import expit

from probekit.data.thinking import ThinkingFormat, formats
from probekit.data.traces import Trace
from probekit.engines.interface import CONFIDENCE, Completion, Request
from probekit.inference.monitoring.projector import PARTIAL, WHOLE, stack_readings
from probekit.models.checkpoints import Checkpoint
from probekit.models.model import Model
from probekit.models.signals.spans import BLANK_LINE, Spans
from probekit.models.text import IncrementalDetokenizer, decode, response_end
from probekit.probes.ood import is_far
from probekit.probes.saved import PartialProbe, Probe
from probekit.probes.stack import token_statistics

FAR = "the model's values lay far from the probe's training data, so its scores may mean little"
_DIGITS = 4
_RECENT = 200  # characters, which are enough for any tag and what may come before it


class Token(TypedDict):
    position: int
    token_id: int
    text: str
    score: float | None  # on the last token, that of the whole response; None where no calibrated one can be given
    confidence: float | None
    far: bool


class ScoreTracker:
    """Its first reading is that of the prompt's last token."""

    def __init__(
        self, probe: Probe | None, model: Model | Checkpoint, request: Request, on_token: Callable[[Token], None] | None
    ) -> None:
        self._probe, self._model, self._request, self._on_token = probe, model, request, on_token
        self._partial = probe.running if probe else None
        self._detokenizer = IncrementalDetokenizer(model.tokenizer)
        self._prompt = decode(model.tokenizer, request.prompt_ids)
        self._text = _TextState(self._prompt, formats(request.thinking_tags))
        self._wholes: list[np.ndarray] = []  # [token, column] for each call of `take`
        self._stacked: list[tuple[np.ndarray, np.ndarray]] = []  # likewise, its `stack_readings`
        self._total: Any = 0.0
        self._latest = (round(self._partial.prior, _DIGITS) if self._partial else None), False
        self._was_far = False
        self.scores: list[float | None] = []
        self.confidences: list[float | None] = []
        self.score: float | None = None
        self.thinking: list[int] = []  # the first and last count of tokens after which the span was open

    def take(self, tokens: Sequence[int], readings: np.ndarray, finished: bool) -> None:
        """`tokens` is the response so far, and `finished` says that these readings are its last."""
        first = not self._wholes
        self._wholes.append(readings[:, WHOLE].copy())
        if stack := self._probe and self._probe.stack:
            values, margins = stack_readings(readings, stack)
            self._stacked.append((values, margins.copy()))
        final = self._final(tokens) if finished else None
        readings = readings[first:]
        for confidence, (margin, far) in zip(readings[:, CONFIDENCE].tolist(), self._margins(readings), strict=True):
            position = len(self.scores)
            token, last = tokens[position], finished and position + 1 == len(tokens)
            text = self._detokenizer.add(token, last) or ""
            step_ends = self._text.add(text)
            if self._text.thinking:
                self.thinking = [(self.thinking or [position + 1])[0], position + 1]
            self._advance(margin, far, position + 1, step_ends)
            score, far = final if final and last else self._latest
            self._was_far |= far
            confidence = round(confidence, _DIGITS) if math.isfinite(confidence) else None
            self.scores.append(score)
            self.confidences.append(confidence)
            if self._on_token:
                self._on_token(
                    Token(position=position, token_id=token, text=text, score=score, confidence=confidence, far=far)
                )
        if final:
            self.score = final[0]

    def annotate(self, completion: Completion, **more: Any) -> Completion:
        count = len(completion.token_ids)
        scores = {"score": self.score, "scores": self.scores[:count]} if self._probe else {}
        thinking = {"thinking_tokens": self.thinking} if self.thinking else {}
        extra = scores | {"confidences": self.confidences[:count]} | thinking | more
        return replace(completion, extra=extra, warnings=completion.warnings + (FAR,) * self._was_far)

    def _margins(self, readings: np.ndarray) -> Iterable[tuple[float, bool]]:
        """For each of the next tokens, the running margin and whether it is far."""
        if not (self._partial and len(readings)):
            return [(0.0, False)] * len(readings)
        values = readings[:, PARTIAL]
        if self._partial.pool != "steps":
            sums = self._total + values.cumsum(0, dtype=np.float64)
            self._total, seen = sums[-1], len(self.scores)
            values = sums / np.arange(seen + 1, seen + 1 + len(sums))[:, None]
        return zip(values[:, 0].tolist(), is_far(values[:, 1:]).tolist(), strict=True)

    def _advance(self, margin: float, far: bool, seen: int, step_ends: bool) -> None:
        partial = self._partial
        if partial and (step_ends or partial.pool != "steps"):
            slope, intercept = _calibration(partial, seen)
            self._latest = _probability(slope * margin + intercept), far

    def _final(self, tokens: Sequence[int]) -> tuple[float | None, bool]:
        """The whole response's score, and whether it is far."""
        if not (probe := self._probe):
            return None, False
        log_odds, far = self._whole(probe, tokens)
        text, tags = decode(self._model.tokenizer, tokens), {"thinking_tags": list(self._request.thinking_tags)}
        is_thinking = bool(tokens) and Trace("", "", "", text, prompt=self._prompt, extra=tags).reply is None
        has_score = math.isfinite(log_odds) and (probe.scores_unfinished or not is_thinking)
        return float(expit(log_odds)) if has_score else None, far

    def _whole(self, probe: Probe, tokens: Sequence[int]) -> tuple[float, bool]:
        tokenizer, request = self._model.tokenizer, self._request
        end = response_end(tokenizer, self._model.stop_ids, tokens)
        prompt, response = (np.array(ids, dtype=np.int64) for ids in (request.prompt_ids, tokens[:end]))
        spans = Spans(
            tokenizer,
            prompt,
            response,
            probe.recipe["first_tokens"],
            request.choices,
            request.lead,
            request.thinking_tags,
            request.question,
        )

        def span_of(signal: str, pool: str | None) -> np.ndarray:
            return (spans.queries if signal == "attention" else spans.positions)(pool or "") - len(prompt) + 1

        def pooled(readings: np.ndarray, span: np.ndarray) -> np.ndarray:
            return readings[span].mean(0, dtype=np.float64) if len(span) else readings[0] * np.nan

        whole = pooled(np.concatenate(self._wholes), span_of(probe.signal, probe.pool))
        log_odds = whole[0] + probe.bias
        if stack := probe.stack:
            if not end:
                return math.nan, False
            values, margins = map(np.concatenate, zip(*self._stacked, strict=True))
            covered = [span_of(each.feature.signal, each.feature.pool) for each in stack.members]
            own = np.array([[pooled(margins[:, index], span) for index, span in enumerate(covered)]])
            empty = np.array([[not len(span) for span in covered]], bool)
            (log_odds,) = stack.log_odds(token_statistics(values[1 : end + 1])[None], np.array([end]), own, empty)
        return float(log_odds), bool(is_far(whole[1:]))


@lru_cache(2**16)
def _calibration(partial: PartialProbe, seen: int) -> tuple[float, float]:
    at_zero, at_one = partial.log_odds(np.array([0.0, 1.0]), np.array([seen, seen])).tolist()
    return at_one - at_zero, at_zero


def _probability(log_odds: float) -> float | None:
    return round(0.5 + 0.5 * math.tanh(log_odds / 2), _DIGITS) if math.isfinite(log_odds) else None


class _TextState:
    """What matters of a growing text: where its steps end, and whether it is inside the thinking span."""

    def __init__(self, prompt: str, known: Sequence[ThinkingFormat]) -> None:
        self._open = next((each for each in known if each.is_opened_by(prompt)), None)
        self._may_open = [] if self._open else list(known)
        self._recent = self._line = ""

    @property
    def thinking(self) -> bool:
        return self._open is not None

    def add(self, piece: str) -> bool:
        """Whether this piece completes a blank line."""
        text = self._recent + piece
        if self._open:
            self._open, self._recent = None if self._open.closer.search(text) else self._open, text[-_RECENT:]
        elif self._may_open:
            self._open = next((each for each in self._may_open if each.begins(text)), None)
            self._may_open = [] if self._open else [each for each in self._may_open if each.open not in text]
            self._recent = re.sub(r"\s\s+", " ", text)[-_RECENT:]
        line = self._line + piece
        ends = [match.end() for match in BLANK_LINE.finditer(line)] if "\n" in piece else []
        rest = line[ends[-1] :] if ends else line
        self._line = rest[len(rest.rstrip()) - 1 :] if rest.strip() else ""
        return bool(ends)
