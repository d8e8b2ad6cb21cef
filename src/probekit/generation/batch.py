"""The rows that are being sampled together, and a few steps of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from probekit.core.errors import ProbekitError
from probekit.generation.interface import Completion, Request, Sampling
from probekit.generation.sampler import draw
from probekit.models.model import Model
from probekit.models.runner import Cache
from probekit.models.text import decode


class StepObserver(NamedTuple):
    """Runs the last token of each prompt through the model, and every token after it."""

    # From the cache, the logits, the tokens drawn from them and the prompts' lengths: the next logits, and readings.
    step: Callable[[Cache, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    # From a request's index, its tokens, their new readings and whether it has finished: where to cut it off.
    take: Callable[[int, list[int], np.ndarray, bool], int | None]


@dataclass(eq=False)
class Row:
    index: int
    request: Request
    limit: int
    tokens: list[int]
    completion: Completion | None = None
    ending: Literal["stop", "length"] = "length"  # why it ends at its limit, which a stop string brings forward

    @property
    def ids(self) -> tuple[int, ...]:
        return (*self.request.prompt_ids, *self.tokens)

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.tokens)

    @cached_property
    def uniforms(self) -> np.ndarray:
        """One for each of its tokens, whichever batch it is in by then."""
        return np.random.default_rng(self.request.seed).random(self.limit + 1)


class Batch:
    def __init__(self, model: Model, sampling: Sampling, observer: StepObserver | None) -> None:
        self._model, self._sampling, self._observer = model, sampling, observer
        self._held = int(observer is not None)  # an observed row's latest token goes in by a step of its own
        self.rows: list[Row] = []
        self._cache: Cache | None = None
        self._logits = self._chosen = torch.empty(0)  # the latest: [row, vocab], and the [row] tokens drawn from them
        self._is_fed = True  # whether those tokens have gone into the cache

    @property
    def tokens(self) -> int:
        return self._cache.tokens if self._cache else 0

    @property
    def is_open(self) -> bool:
        return not self._cache or (not self._observer and self._model.runner.can_join(self._cache))

    @torch.inference_mode()
    def admit(self, rows: list[Row]) -> None:
        self._feed()
        runner, prompts = self._model.runner, [row.ids for row in rows]
        self.rows += rows
        cache, states = runner.prefill([ids[: len(ids) - self._held] for ids in prompts], max(map(self._left, rows)))
        logits = self._model.logits(states)
        if self._cache:
            cache, logits = runner.join(self._cache, cache), torch.cat([self._logits, logits])
        self._cache, self._logits = cache, logits
        self._chosen = torch.tensor([ids[-1] for ids in prompts], device=logits.device)

    @torch.inference_mode()
    def advance(self) -> int:
        """Draw a few tokens for each row, and return how many in all. Reading them makes the host wait for a GPU."""
        assert self._cache
        rows, observer, device = self.rows, self._observer, self._logits.device
        steps = min(8 if self._model.asynchronous else 1, *map(self._left, rows))
        uniforms = torch.from_numpy(np.stack([row.uniforms[len(row.tokens) :][:steps] for row in rows])).to(device)
        prompt_lengths = torch.tensor([len(row.request.prompt_ids) for row in rows], device=self._model.input_device)
        drawn, readings = [], []
        for step in range(steps):
            if observer:
                self._logits, reading = observer.step(self._cache, self._logits, self._chosen, prompt_lengths)
                readings.append(reading)
            self._feed()
            self._chosen, self._is_fed = draw(self._logits, uniforms[:, step], self._sampling), bool(observer)
            drawn.append(self._chosen.masked_fill(~self._logits.amax(-1).isfinite(), -1))
        seen = torch.stack(readings, dim=1).cpu().numpy() if observer else np.empty(0)
        for place, (row, new) in enumerate(zip(rows, torch.stack(drawn, dim=1).tolist(), strict=True)):
            before = len(row.tokens)
            self._extend(row, new, self._sampling.stop_at)
            if observer:  # each reading is of the token before the one that its step drew
                count = len(row.tokens) - before + bool(row.completion)
                if cut := observer.take(row.index, row.tokens, seen[place, :count], bool(row.completion)):
                    row.completion = Completion(row.tokens[:cut], "length")
            elif len(row.tokens) == row.limit:
                row.completion = Completion(row.tokens, row.ending)
        return len(rows) * steps

    @torch.inference_mode()
    def keep(self, staying: Sequence[Row]) -> None:
        if not staying:
            self.rows, self._cache, self._is_fed = [], None, True
        elif self._cache and (leaving := set(self.rows).difference(staying)):
            order = self._cache.drop([place for place, row in enumerate(self.rows) if row in leaving])
            self.rows, self._chosen = [self.rows[place] for place in order], self._chosen[order]
            if self._observer:
                self._logits = self._logits[order]

    def _feed(self) -> None:
        if not self._is_fed:
            states = self._model.runner.extend(self._cache, self._chosen[:, None])
            self._logits, self._is_fed = self._model.logits(states[:, 0]), True

    def _left(self, row: Row) -> int:
        return row.limit - len(row.tokens) + self._held

    def _extend(self, row: Row, new: list[int], stop_at: Sequence[str]) -> None:
        reach = 1 + max((len(text.encode()) for text in stop_at), default=0)  # a token is at least a byte
        for token in new:
            if len(row.tokens) == row.limit:
                row.completion = Completion(row.tokens, row.ending)
                return
            if token < 0:
                raise ProbekitError(
                    f"{self._model.name} gave logits that are not finite in {self._model.dtype_name}. "
                    "Use --dtype bfloat16 or float32, or check the checkpoint."
                )
            if token in self._model.stop_ids:
                row.completion = Completion(row.tokens, "stop", closing=token)
                return
            row.tokens.append(token)
            if stop_at and any(map(decode(self._model.tokenizer, row.tokens[-reach:]).__contains__, stop_at)):
                row.limit, row.ending = len(row.tokens), "stop"
