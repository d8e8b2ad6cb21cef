"""The rows that are being sampled together, and a few steps of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from probekit.core.errors import ProbekitError
from probekit.engines.interface import Sampling
from probekit.engines.rows import Row
from probekit.engines.sampler import draw
from probekit.models.model import Model
from probekit.models.runner import Cache

# Runs the last token of each prompt through the model, and every token after it. From the cache, the logits, the
# tokens drawn from them and the prompts' lengths, it gives the next logits, and the tokens' readings.
Observer = Callable[[Cache, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Batch:
    def __init__(self, model: Model, observer: Observer | None) -> None:
        self._model, self._observer = model, observer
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
        return not self._cache or self._model.runner.can_join

    @torch.inference_mode()
    def admit(self, rows: list[Row]) -> None:
        self._feed()
        runner, prompts = self._model.runner, [row.ids for row in rows]
        self.rows += rows
        steps = max(row.steps_left for row in rows)
        cache, states = runner.prefill([ids[: len(ids) - self._held] for ids in prompts], steps)
        logits = self._model.logits(states)
        chosen = torch.tensor([ids[-1] for ids in prompts], device=logits.device)
        if self._cache:
            cache, logits = runner.join(self._cache, cache), torch.cat([self._logits, logits])
            chosen = torch.cat([self._chosen, chosen])
        self._cache, self._logits, self._chosen = cache, logits, chosen

    @torch.inference_mode()
    def advance(self) -> int:
        """Draw a few tokens for each row, and return how many in all. Reading them makes the host wait for a GPU."""
        assert self._cache
        rows, observer, device = self.rows, self._observer, self._logits.device
        steps = min(8 if self._model.asynchronous else 1, *(row.steps_left for row in rows))
        uniforms = torch.from_numpy(np.stack([row.uniforms[len(row.tokens) :][:steps] for row in rows])).to(device)
        prompt_lengths = torch.tensor([len(row.request.prompt_ids) for row in rows], device=self._model.input_device)
        drawn, readings = [], []
        for step in range(steps):
            if observer:
                self._logits, reading = observer(self._cache, self._logits, self._chosen, prompt_lengths)
                readings.append(reading)
            self._feed()
            if not step:
                self._read_candidates()
            self._chosen, self._is_fed = self._draw(uniforms[:, step]), bool(observer)
            drawn.append(self._chosen.masked_fill(~self._logits.amax(-1).isfinite(), -1))
        seen = torch.stack(readings, dim=1).cpu().numpy() if observer else np.empty((len(rows), 0))
        for row, new, own in zip(rows, torch.stack(drawn, dim=1).tolist(), seen, strict=True):
            sound = new.index(-1) if -1 in new else steps
            row.accept(new[:sound], own, self._model)
            if sound < steps and not row.completion:
                raise ProbekitError(
                    f"{self._model.name} gave logits that are not finite in {self._model.dtype_name}. "
                    "Use --dtype bfloat16 or float32, or check the checkpoint."
                )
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

    def _read_candidates(self) -> None:
        for place, row in enumerate(self.rows):
            if row.request.candidates and not row.tokens:
                row.logprobs = self._logits[place].log_softmax(-1)[list(row.request.candidates)].tolist()

    def _draw(self, uniforms: Tensor) -> Tensor:
        groups: dict[Sampling, list[int]] = defaultdict(list)
        for place, row in enumerate(self.rows):
            groups[row.sampling].append(place)
        if len(groups) == 1:
            return draw(self._logits, uniforms, self.rows[0].sampling)
        chosen = torch.empty_like(self._chosen)
        for sampling, places in groups.items():
            chosen[places] = draw(self._logits[places], uniforms[places], sampling)
        return chosen
