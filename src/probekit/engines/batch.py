"""The sequences that our own sampler runs together, one in each row of a KV cache."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from probekit.core.errors import ProbekitError
from probekit.core.resources import ResourceEstimate
from probekit.engines.interface import Sampling
from probekit.engines.logprobs import list_drawn, list_prompts
from probekit.engines.sampler import draw
from probekit.engines.scheduling import SequenceState
from probekit.models.devices import with_float64
from probekit.models.model import Model
from probekit.models.runners.base import Cache
from probekit.models.runtime.workers import capacity

# Runs the last token of each prompt through the model, and every token after it. From the cache, the logits, the
# tokens drawn from them and the prompts' lengths, it gives the next logits, and the tokens' projected values.
ObservedStep = Callable[[Cache, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Batch:
    def __init__(self, model: Model, observe: ObservedStep | None) -> None:
        self._model, self._observe = model, observe
        self._held = int(observe is not None)  # an observed row's latest token goes in by a step of its own
        self.rows: list[SequenceState] = []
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
    def admit(self, rows: list[SequenceState]) -> None:
        self._feed()
        runner, prompts = self._model.runner, [row.ids for row in rows]
        self.rows += rows
        list_prompts(self._model, rows)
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
        rows, observe, device = self.rows, self._observe, with_float64(self._logits.device)
        steps = min(8 if self._model.asynchronous else 1, *(row.steps_left for row in rows))
        uniforms = torch.from_numpy(np.stack([row.uniforms[len(row.tokens) :][:steps] for row in rows])).to(device)
        prompt_lengths = torch.tensor([len(row.request.prompt_ids) for row in rows], device=self._model.input_device)
        drawn, projected, forced = [], [], self._forced(steps)
        for step in range(steps):
            if observe:
                self._logits, values = observe(self._cache, self._logits, self._chosen, prompt_lengths)
                projected.append(values)
            self._feed()
            if not step:
                self._read_candidates()
            self._chosen, self._is_fed = self._draw(uniforms[:, step]), bool(observe)
            if forced is not None:
                self._chosen = self._chosen.where(forced[:, step] < 0, forced[:, step])
            list_drawn(rows, step, self._logits, self._chosen)
            drawn.append(self._chosen.masked_fill(~self._logits.amax(-1).isfinite(), -1))
        seen = torch.stack(projected, dim=1).cpu().numpy() if observe else np.empty((len(rows), 0))
        for place, (row, new, own) in enumerate(zip(rows, torch.stack(drawn, dim=1).tolist(), seen, strict=True)):
            sound, before = new.index(-1) if -1 in new else steps, len(row.tokens)
            row.accept(new[:sound], own, self._model)
            if row.is_overrun and self._rewind(place, before + steps - len(row.tokens)):
                self._chosen[place], row.is_overrun = row.tokens[-1], False
            if sound < steps and not row.completion:
                raise ProbekitError(
                    f"{self._model.name} gave logits that are not finite in {self._model.dtype_name}. "
                    "Use --dtype bfloat16 or float32, or check the checkpoint."
                )
        return len(rows) * steps

    @torch.inference_mode()
    def keep(self, staying: Sequence[SequenceState]) -> None:
        leaving = set(self.rows).difference(staying)
        if not staying:
            self.rows, self._cache, self._is_fed = [], None, True
        elif self._cache and leaving:
            order = self._cache.drop([place for place, row in enumerate(self.rows) if row in leaving])
            self.rows, self._chosen = [self.rows[place] for place in order], self._chosen[order]
            if self._observe:
                self._logits = self._logits[order]

    def _rewind(self, place: int, dropped: int) -> bool:
        """Try to leave the cache with all of a row's tokens but its last. If that fails, the row is read anew.

        The logits that drew its last token are gone by then, so the tracker must already have that token's values.
        """
        return not dropped or (self.rows[place].repeats and self._model.runner.rewind(self._cache, place, dropped))

    def _feed(self) -> None:
        if not self._is_fed:
            states = self._model.runner.extend(self._cache, self._chosen[:, None])
            self._logits, self._is_fed = self._model.logits(states[:, 0]), True

    def _forced(self, steps: int) -> Tensor | None:
        """The [row, step] tokens that take the place of drawn ones, and -1 elsewhere; or None if there are none."""
        forced = np.full((len(self.rows), steps), -1)
        for place, row in enumerate(self.rows):
            for position, token in row.forced.items():
                if 0 <= position - len(row.tokens) < steps:
                    forced[place, position - len(row.tokens)] = token
        return torch.from_numpy(forced).to(self._logits.device) if forced.max() >= 0 else None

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


def cache_room(model: Model) -> int:
    """How many tokens the KV cache may hold."""
    share = 0.25 if model.device.type == "cpu" else 0.6
    return max(1, int(share * model.spare_bytes / model.sizes.cache_bytes))


def sampling_memory(model: Model, rows: int, longest: int) -> ResourceEstimate:
    logits = 3 * 4 * model.config.vocab_size
    tokens = rows * (longest + model.sizes.state_tokens)
    cache = int(1.25 * min(tokens, cache_room(model)) * model.sizes.cache_bytes)
    blocks = min(rows * longest, max(longest, model.batch_tokens)) * model.sizes.block_bytes
    return ResourceEstimate(capacity(model), 0, cache + rows * logits + blocks, logits, model.weight_bytes)
