"""Reading one response whose tokens were drawn elsewhere, a few at a time as they arrive."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from probekit.core.errors import ProbekitError
from probekit.generation.interface import Completion, Request, Sampling
from probekit.generation.replies import RETOKENISED, require_same_text
from probekit.generation.server import ServerGenerator
from probekit.models.attention import AttentionCall, causal_attention
from probekit.models.model import Model
from probekit.monitoring.projector import CONFIDENCE, ProbeProjector
from probekit.monitoring.tracker import ScoreTracker
from probekit.signals.attention import read_latest
from probekit.signals.topk import topk_signal

_QUERIES = 64  # whose attention rows are held at once
CHUNK = 16  # streamed tokens that are worth a pass


class Replay:
    """Short of its `whole_depth` it stops at the probe's layer, and knows no confidence."""

    def __init__(self, model: Model, projector: ProbeProjector, whole_depth: bool) -> None:
        self._model, self._projector, self._whole_depth = model, projector, whole_depth
        self._cache: dict[int, Tensor] = {}  # by layer: [key or value, 1, key_head, token, dim]
        self._length = self._prompt_length = 0
        self._previous: Tensor | None = None  # the state that the next token was drawn from

    def start(self, prompt: Sequence[int]) -> np.ndarray:
        """The reading of the prompt's last token."""
        self._prompt_length, size = len(prompt), self._model.batch_tokens
        return [self._pass(prompt[start : start + size], 1) for start in range(0, len(prompt), size)][-1]

    def feed(self, ids: Sequence[int]) -> np.ndarray:
        size = _QUERIES if self._projector.reads_attention(self._projector.layer) else self._model.batch_tokens
        slices = [ids[start : start + size] for start in range(0, len(ids), size)]
        return np.concatenate([self._pass(each, len(each)) for each in slices])

    @torch.inference_mode()
    def _pass(self, ids: Sequence[int], read: int) -> np.ndarray:
        model, projector = self._model, self._projector
        tokens = torch.tensor(ids, device=model.input_device)
        self._length += len(ids)
        positions = torch.arange(self._length, device=tokens.device)[None]
        values: list[Tensor] = []
        topk: list[Tensor] = []

        def attend(call: AttentionCall) -> Tensor:
            states = torch.stack([call.key, call.value])
            if call.layer in self._cache:
                states = torch.cat([self._cache[call.layer], states], dim=3)
            self._cache[call.layer] = states
            call = replace(call, key=states[0], value=states[1])
            if projector.reads_attention(call.layer):
                latest = replace(call, query=call.query[:, :, -read:])
                values.append(read_latest(latest, positions, torch.tensor([self._prompt_length])))
            return causal_attention(call)

        def forward() -> None:
            with model.stopping_after(None if self._whole_depth else projector.layer or 0):
                hidden = model.hidden(model.embed(tokens[None]), positions[:, -len(ids) :], attend)[0]
                before = torch.cat([hidden[:1] if self._previous is None else self._previous, hidden[:-1]])
                topk.append(topk_signal(model, before[-read:], tokens[-read:])[0])
                self._previous = hidden[-1:]

        model.backend.run(forward, projector.hooks(lambda value: values.append(value.flatten(0, -2)[-read:])))
        return projector.read(values[0] if values else None, topk[0] if topk else None).cpu().numpy()


def read_whole(
    model: Model, projector: ProbeProjector, request: Request, tokens: Sequence[int], whole_depth: bool
) -> ScoreTracker:
    """The scores of a finished response, which must not be empty."""
    tracker, replay = (
        ScoreTracker(projector.probe, model, request.prompt_ids, None),
        Replay(model, projector, whole_depth),
    )
    tracker.take(tokens, np.concatenate([replay.start(request.prompt_ids), replay.feed(tokens)]), True, request.choices)
    return tracker


def follow_server(
    server: ServerGenerator,
    model: Model,
    projector: ProbeProjector,
    tracker: ScoreTracker,
    request: Request,
    sampling: Sampling,
) -> Iterator[Completion | None]:
    """Yields whenever the tracker has new tokens, and at last the completion."""
    replay = Replay(model, projector, projector.reads_topk)
    tokens: list[int] = []
    confidences: list[float] = []
    texts, exact, finish = [], True, None

    def read(end: int) -> np.ndarray:
        start = len(tracker.scores)
        readings = replay.feed(tokens[start:end])
        if not projector.reads_topk:
            readings[:, CONFIDENCE] = confidences[start:end]
        return readings

    opening = replay.start(request.prompt_ids)
    waiting = [opening]
    for chunk in server.stream(request, sampling, with_confidence=not projector.reads_topk):
        tokens += chunk.token_ids
        confidences += chunk.confidences
        texts.append(chunk.text)
        exact, finish = exact and chunk.exact, finish or chunk.finish_reason
        if len(request.prompt_ids) + len(tokens) > model.context:
            raise ProbekitError(f"The server's response outgrew the context of {model.name}. Lower --max-new-tokens.")
        if len(tokens) > len(tracker.scores) + CHUNK:  # the latest token may prove to be the last
            tracker.take(tokens, np.concatenate([*waiting, read(len(tokens) - 1)]), False)
            waiting = []
            yield None
    require_same_text(model.checkpoint, tokens, "".join(texts))
    tracker.take(tokens, np.concatenate([*waiting, read(len(tokens))]) if tokens else opening, True, request.choices)
    yield tracker.annotate(Completion(tokens, finish or "stop", warnings=() if exact else (RETOKENISED,)))
