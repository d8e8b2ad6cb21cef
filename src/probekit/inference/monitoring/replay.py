"""Reading one response whose tokens were drawn elsewhere, a few at a time as they arrive."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from probekit.core.errors import ProbekitError
from probekit.engines.interface import Completion, Request, Sampling
from probekit.engines.replies import join_chunks
from probekit.engines.server import ServerGenerator
from probekit.inference.monitoring.projector import CONFIDENCE, ProbeProjector
from probekit.inference.monitoring.tracker import ScoreTracker
from probekit.models.model import Model
from probekit.models.signals.topk import topk_signal

_QUERIES = 64  # whose attention rows are held at once
CHUNK = 16  # streamed tokens that are worth a pass


class Replay:
    """Unless it runs `all_layers`, it stops at the probe's layer, and knows no confidence."""

    def __init__(self, model: Model, projector: ProbeProjector, all_layers: bool) -> None:
        self._model, self._projector, self._all_layers = model, projector, all_layers
        self._cache, self._prompt_length = model.runner.empty_cache(model.context), 0
        self._previous: Tensor | None = None  # the state that the next token was drawn from

    def start(self, prompt: Sequence[int], length: int | None = None) -> np.ndarray:
        """The reading of the prompt's last token. `length` is the whole prompt's, if the rest of it will be fed."""
        self._prompt_length = length or len(prompt)
        return [self._pass(piece, 1) for piece in self._pieces(prompt, len(prompt))][-1]

    def feed(self, ids: Sequence[int]) -> np.ndarray:
        pieces = self._pieces(ids, _QUERIES if self._projector.attention_layers else self._model.batch_tokens)
        return np.concatenate([self._pass(piece, len(piece)) for piece in pieces])

    def _pieces(self, ids: Sequence[int], most: int) -> Iterator[Sequence[int]]:
        """Each must go into the cache before the next is asked for."""
        start = 0
        while piece := ids[start : start + min(most, self._model.runner.most_tokens(self._cache))]:
            start += len(piece)
            yield piece

    @torch.inference_mode()
    def _pass(self, ids: Sequence[int], count: int) -> np.ndarray:
        """The readings of the last `count` of these tokens."""
        tokens, lengths = torch.tensor([ids], device=self._model.input_device), torch.tensor([self._prompt_length])
        states, values = self._projector.run(self._model, self._cache, tokens, lengths, count, self._all_layers)
        topk = None
        if states is not None:
            before = torch.cat([states[0, :1] if self._previous is None else self._previous, states[0, :-1]])
            topk, _ = topk_signal(self._model, before[-count:], tokens[0, -count:])
            self._previous = states[0, -1:]
        return self._projector.read(values, topk).cpu().numpy()


def read_whole(
    model: Model, projector: ProbeProjector, request: Request, tokens: Sequence[int], all_layers: bool
) -> ScoreTracker:
    """The scores of a finished response."""
    tracker = ScoreTracker(projector.probe, model, request, None)
    replay = Replay(model, projector, all_layers)
    tracker.take(
        tokens, np.concatenate([replay.start(request.prompt_ids), *([replay.feed(tokens)] if tokens else [])]), True
    )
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
    chunks = []

    def read(end: int) -> np.ndarray:
        start = len(tracker.scores)
        readings = replay.feed(tokens[start:end])
        if not projector.reads_topk:
            readings[:, CONFIDENCE] = confidences[start:end]
        return readings

    opening = replay.start(request.prompt_ids)
    tracker.take(tokens, opening, False)
    for chunk in server.stream(request, sampling, with_confidence=not projector.reads_topk):
        tokens += chunk.token_ids
        confidences += chunk.confidences
        chunks.append(chunk)
        if len(request.prompt_ids) + len(tokens) > model.context:
            raise ProbekitError(f"The server's response outgrew the context of {model.name}. Lower --max-new-tokens.")
        if len(tokens) > len(tracker.scores) + CHUNK:  # the latest token may prove to be the last
            tracker.take(tokens, read(len(tokens) - 1), False)
            yield None
    completion = join_chunks(model.checkpoint, chunks)
    tracker.take(tokens, read(len(tokens)) if tokens else opening[:0], True)
    yield tracker.annotate(completion)
