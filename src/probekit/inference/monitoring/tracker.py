"""One response's scores, from the projected values of its tokens, and the rule that may cut it short."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NotRequired

import numpy as np

from probekit.data.grading.answers import find_answer
from probekit.data.steps import ANSWER_CUE, StepSplitter, forced_box
from probekit.data.traces import Trace
from probekit.engines.interface import CONFIDENCE, Completion, Request
from probekit.models.checkpoints import Checkpoint
from probekit.models.signals.spans import Spans
from probekit.models.text import IncrementalDetokenizer, decode, response_end
from probekit.probes.heads.attention import AttentionState
from probekit.probes.heads.parts import Located, values_of
from probekit.probes.saved import PartState, Probe, ProbeState
from probekit.store.layout import STEP_RULE

FAR = "the model's values lay far from the probe's training data, so its scores may mean little"
_DIGITS = 4


class Token(Located):
    """A probe of steps adds its findings so far to each token that ends one. Either kind adds all to the last."""

    position: int
    token_id: int
    text: str
    score: float | None  # on the last token, that of the whole response; None where no calibrated one can be given
    scores: NotRequired[dict[str, float]]  # in its place on the last token, with a probe of classes
    confidence: float | None
    far: bool


@dataclass(frozen=True)
class EarlyStop:
    rule: str  # abandon, or think for an exit probe
    threshold: float

    def crossing(self, scores: Sequence[float | None] | np.ndarray, skipped: int = 0) -> int | None:
        """The number of tokens after which `abandon` acts. `skipped` tokens came before these scores."""
        below = np.asarray(scores, dtype=float) < self.threshold
        return skipped + 1 + int(below.argmax()) if below.any() else None


class ScoreTracker:
    """With no probe, it follows only the confidences and the thinking span."""

    def __init__(
        self,
        probe: Probe | None,
        checkpoint: Checkpoint,
        request: Request,
        on_token: Callable[[Token], None] | None = None,
        cut: EarlyStop | None = None,
    ) -> None:
        self._probe, self._checkpoint, self._request, self._on_token = probe, checkpoint, request, on_token
        self._cut, self._detokenizer = cut, IncrementalDetokenizer(checkpoint.tokenizer)
        self._prompt = decode(checkpoint.tokenizer, request.prompt_ids)
        self._text = StepSplitter(self._prompt, request.thinking_tags, probe.recipe.get(STEP_RULE) if probe else None)
        self._state: ProbeState | PartState | AttentionState | None = None
        self.may_close, self.closes = bool(cut and cut.rule == "think"), False
        self._combination = probe.combination if probe and self.may_close else None
        self.checks_answers, self._closing_score = bool(self._combination), math.nan
        self._has_started = self._was_far = False
        self.scores: list[float | None] = []
        self.confidences: list[float | None] = []
        self.score: float | None = None
        self.class_scores: dict[str, float] | None = None
        self.thinking: list[int] = []  # the first and last count of tokens after which the span was open
        self.fields: dict[str, Any] = {}  # any others that its trace is to have
        self._step_scores: list[float | None] = []
        self._located = Located()
        self._last_score: float | None = None  # that its last token shows

    def take(self, tokens: Sequence[int], projected: np.ndarray, finished: bool) -> int | None:
        """`tokens` is the response so far. The very first of the [token, column] values are the prompt's last."""
        if len(projected) and not self._has_started:
            self._has_started, self._state = True, self._probe and self._probe.start(projected[0, CONFIDENCE + 1 :])
            projected = projected[1:]
        start, last = len(self.scores), len(tokens) - 1 if finished else None
        texts, step_ends = [], []
        for position in range(start, start + len(projected)):
            texts.append(self._detokenizer.add(tokens[position], position == last) or "")
            step_ends.append(self._text.add(texts[-1]))
            if self._text.thinking:
                self.thinking = [self.thinking[0] if self.thinking else position + 1, position + 1]
            elif self.thinking and self._probe and self._probe.guarantee:  # its score stays that of the last thought
                step_ends[-1] = self.may_close = False
        running = self._state.add(projected[:, CONFIDENCE + 1 :], step_ends) if self._state else None
        ends_far = finished and self._finish(tokens)
        for offset, confidence in enumerate(projected[:, CONFIDENCE].tolist()):
            position, (value, far) = start + offset, running[offset] if running else (None, False)
            score, far = (self._last_score, ends_far) if position == last else (_rounded(value), far)
            located = self._located if position == last else self._so_far(value, step_ends[offset])
            self._was_far |= far
            self.scores.append(score)
            self.confidences.append(_rounded(confidence))
            if self._on_token:
                self._on_token(self._token(position, tokens[position], texts[offset], far, position == last, located))
        if self._cut and self._cut.rule == "abandon":
            return self._abandon(self._cut, start, finished)
        latest = running[-1].value if running and step_ends[-1] and self._text.thinking else None
        self.closes = False
        if self._cut and isinstance(latest, float):
            least = self._combination.least_score if self._combination else self._cut.threshold
            self.closes, self._closing_score = latest >= least, latest
        return None

    def accepts(self, text: str, confidence: float) -> bool:
        """As in a store, an answer that cannot be read has no confidence."""
        assert self._combination and self._cut
        box, request = forced_box(text) or "{}", self._request
        found = box[1:-1].strip() and find_answer(ANSWER_CUE + box, choices=request.choices, question=request.question)
        (score,) = self._combination(np.array([self._closing_score]), np.array([confidence if found else 0.0]))
        return bool(score >= self._cut.threshold)

    def annotate(self, completion: Completion) -> Completion:
        count, extra = len(completion.token_ids), dict[str, Any]()
        if self._probe:
            extra = {"score": self.score, "scores": self.class_scores if self._probe.classes else self.scores[:count]}
        extra["confidences"] = self.confidences[:count]
        if self.thinking:
            extra["thinking_tokens"] = self.thinking
        warnings = completion.warnings + (FAR,) * self._was_far
        return replace(
            completion, extra={**completion.extra, **extra, **self._located, **self.fields}, warnings=warnings
        )

    def _abandon(self, cut: EarlyStop, start: int, finished: bool) -> int | None:
        if count := cut.crossing(self.scores[start : len(self.scores) - finished], start):
            self.fields["abandoned"], self.score = True, None
        return count

    def _so_far(self, score: object, ends_step: bool) -> Located:
        head = self._probe and self._probe.locator
        if not (head and head.unit == "step" and ends_step):
            return {}
        self._step_scores = [*self._step_scores, score if isinstance(score, float) else None]
        return head.locate(self._step_scores)

    def _token(self, position: int, token_id: int, text: str, far: bool, is_last: bool, located: Located) -> Token:
        score, confidence = self.scores[position], self.confidences[position]
        token = Token(
            position=position, token_id=token_id, text=text, score=score, confidence=confidence, far=far, **located
        )
        if is_last and self.class_scores:
            token["scores"] = self.class_scores
        return token

    def _finish(self, tokens: Sequence[int]) -> bool:
        """Score the whole response, and say whether its values are far."""
        probe, request, tokenizer = self._probe, self._request, self._checkpoint.tokenizer
        if not (probe and self._state):
            return False
        end = response_end(tokenizer, self._checkpoint.stop_ids, tokens)
        spans = Spans(
            tokenizer,
            np.array(request.prompt_ids, dtype=np.int64),
            np.array(tokens[:end], dtype=np.int64),
            probe.recipe["first_tokens"],
            request.choices,
            request.lead,
            request.thinking_tags,
            request.question,
        )
        if probe.locator and isinstance(self._state, PartState):  # the whole response then has no score
            parts, text = self._state.parts(spans), decode(tokenizer, tokens[:end])
            self._located = probe.locator.locate(values_of(parts), text, spans.offsets(text))
            self._last_score, far = (_rounded(parts[-1].value), parts[-1].far) if parts else (None, False)
            return far
        value, far = self._state.finish(spans)
        tags = {"thinking_tags": list(request.thinking_tags)}
        trace = Trace("", "", "", decode(tokenizer, tokens), prompt=self._prompt, extra=tags)
        if tokens and trace.reply is None and not probe.scores_unfinished:
            return far
        if isinstance(value, dict):
            self.class_scores = value
        else:
            self.score = self._last_score = value
        return far


def _rounded(value: object) -> float | None:
    return round(value, _DIGITS) if isinstance(value, float) and math.isfinite(value) else None
