"""Projecting one response whose tokens were drawn elsewhere, a few at a time as they arrive."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from probekit.engines.projector import Projector
from probekit.models.model import Model
from probekit.models.signals.topk import topk_signal

_QUERIES = 64  # whose attention rows are held at once


class Replay:
    """Unless it runs `all_layers`, it stops at the deepest layer that is read, and knows no confidence."""

    def __init__(self, model: Model, projector: Projector, all_layers: bool) -> None:
        self._model, self._projector, self._all_layers = model, projector, all_layers
        self._cache, self._prompt_length = model.runner.empty_cache(model.context_length), 0
        self._previous: Tensor | None = None  # the state that the next token was drawn from

    def start(self, prompt: Sequence[int], length: int | None = None) -> np.ndarray:
        """The values of the prompt's last token. `length` is the whole prompt's, if the rest of it will be fed."""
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
        """The projected values of the last `count` of these tokens."""
        tokens, lengths = torch.tensor([ids], device=self._model.input_device), torch.tensor([self._prompt_length])
        states, values = self._projector.run(self._model, self._cache, tokens, lengths, count, self._all_layers)
        topk = None
        if states is not None:
            before = torch.cat([states[0, :1] if self._previous is None else self._previous, states[0, :-1]])
            topk, _ = topk_signal(self._model, before[-count:], tokens[0, -count:])
            self._previous = states[0, -1:]
        return self._projector.read(values, topk).cpu().numpy()


def replay_response(
    model: Model, projector: Projector, prompt: Sequence[int], response: Sequence[int], all_layers: bool
) -> np.ndarray:
    """The projected values of the prompt's last token, and of each token of a finished response."""
    replay = Replay(model, projector, all_layers)
    first = replay.start(prompt)
    return np.concatenate([first, replay.feed(response)]) if response else first
