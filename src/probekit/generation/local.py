"""Batched sampling on a local model: each prompt is read once, and finished rows leave the batch."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from probekit.core.errors import ProbekitError
from probekit.generation.interface import Completion, OnStep, Request, Sampling
from probekit.generation.sampler import draw
from probekit.models.devices import require_divisible, total_memory
from probekit.models.model import Model
from probekit.models.runner import Cache
from probekit.models.text import decode


class StepObserver(NamedTuple):
    """Runs the last token of each prompt through the model, and every token after it."""

    # From the cache, the logits, the tokens drawn from them and the prompts' lengths: the next logits, and readings.
    step: Callable[[Cache, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    # From a request's index, its tokens, their new readings and whether it has finished: where to cut it off.
    take: Callable[[int, list[int], np.ndarray, bool], int | None]


@dataclass
class _Row:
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


class LocalGenerator:
    """A batch starts large, since most responses are far shorter than their limit. When the KV cache is full, the
    last rows are preempted, and resumed in a later batch from the tokens that they have.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        on_cpu = model.device.type == "cpu"
        # From total memory, not free memory, so that a rerun forms the same batches.
        spare = sum(map(total_memory, model.devices)) - model.weight_bytes
        self.room = max(1, int((0.25 if on_cpu else 0.6) * spare / model.sizes.cache_bytes))  # in tokens

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_step: OnStep | None = None
    ) -> Iterator[Completion]:
        for event in self.stream(requests, sampling, None):
            if isinstance(event, Completion):
                yield event
            elif on_step:
                on_step(event)

    def stream(
        self, requests: Sequence[Request], sampling: Sampling, observer: StepObserver | None
    ) -> Iterator[Completion | int]:
        """The completions in order, and between them the number of tokens just drawn."""
        context, ceiling = self.model.context, len(requests)
        rows = deque(_Row(i, each, each.room(sampling, context), list(each.opening)) for i, each in enumerate(requests))
        while rows:
            # Twice the length, so that no row is preempted at once.
            doubled = 2 * max(row.length for row in rows) + self.model.sizes.state_tokens
            size = max(1, min(len(rows), self.room // doubled, ceiling))
            waiting = [row for row in rows if not row.completion][:size]
            together = self.model.runner.sampled_together([row.ids for row in waiting])
            try:
                yield from self._run([waiting[index] for index in together], sampling, observer)
            except torch.OutOfMemoryError as error:
                require_divisible(size, error)
                ceiling = size // 2
            else:
                if size == ceiling < len(requests):  # something else is using the memory
                    self.room = max(self.room // 2, size * doubled)
                ceiling = len(requests)
            if ceiling < size:
                torch.cuda.empty_cache()  # past the handler, whose traceback held the failed attempt's tensors
            while rows and (completion := rows[0].completion):
                rows.popleft()
                yield completion

    @torch.inference_mode()
    def _run(self, rows: list[_Row], sampling: Sampling, observer: StepObserver | None) -> Iterator[int]:
        """Sample until each row has finished or been preempted. The first row always finishes."""
        model, device = self.model, self.model.input_device
        held = int(observer is not None)  # an observed row's latest token goes in by a step of its own, to be read
        remaining = [row.limit - len(row.tokens) + held for row in rows]
        prompts = [row.ids for row in rows]
        cache, states = model.runner.prefill([prompt[: len(prompt) - held] for prompt in prompts], max(remaining))
        logits = model.logits(states)
        generators = [(np.random.default_rng(row.request.seed), len(row.tokens)) for row in rows]
        streams = [generator.random(used + max(remaining))[used:] for generator, used in generators]
        uniforms = torch.from_numpy(np.stack(streams)).to(logits.device)
        chosen = torch.tensor([prompt[-1] for prompt in prompts], device=logits.device)
        prompt_lengths = torch.tensor([len(row.request.prompt_ids) for row in rows], device=device)
        interval = 8 if model.asynchronous else 1  # reading tokens back makes the host wait for the device

        active, deadlines = list(range(len(rows))), set(remaining)
        unread: list[Tensor] = []
        readings: list[Tensor] = []
        for step in range(max(remaining)):
            if observer:
                logits, reading = observer.step(cache, logits, chosen, prompt_lengths)
                readings.append(reading)
            elif step:
                logits = model.logits(model.runner.extend(cache, chosen[:, None])[:, 0])
            chosen = draw(logits, uniforms[:, step], sampling)
            unread.append(chosen.masked_fill(~logits.amax(-1).isfinite(), -1))
            if len(unread) < interval and step + 1 not in deadlines:
                continue
            drawn = self._read_back([rows[index] for index in active], unread, readings, sampling, observer)
            unread, readings = [], []
            yield drawn
            staying = sorted(index for index in active if not rows[index].completion)
            if len(staying) * cache.length > self.room:
                staying = staying[: -(-len(staying) // 2)]
            if not staying:
                return
            if leaving := set(active) - set(staying):
                order = cache.drop([place for place, index in enumerate(active) if index in leaving])
                active, chosen, uniforms = [active[place] for place in order], chosen[order], uniforms[order]
                if observer:
                    logits, prompt_lengths = logits[order], prompt_lengths[order]

    def _read_back(
        self,
        rows: list[_Row],
        unread: list[Tensor],
        readings: list[Tensor],
        sampling: Sampling,
        observer: StepObserver | None,
    ) -> int:
        seen = torch.stack(readings, dim=1).cpu().numpy() if observer else np.empty(0)
        for place, (row, new) in enumerate(zip(rows, torch.stack(unread, dim=1).tolist(), strict=True)):
            before = len(row.tokens)
            self._extend(row, new, sampling.stop_at)
            if observer:  # each reading is of the token before the one that its step drew
                count = len(row.tokens) - before + bool(row.completion)
                if cut := observer.take(row.index, row.tokens, seen[place, :count], bool(row.completion)):
                    row.completion = Completion(row.tokens[:cut], "length")
            elif len(row.tokens) == row.limit:
                row.completion = Completion(row.tokens, row.ending)
        return len(rows) * len(unread)

    def _extend(self, row: _Row, new: list[int], stop_at: Sequence[str]) -> None:
        reach = 1 + max((len(text.encode()) for text in stop_at), default=0)  # a token is at least a byte
        for token in new:
            if len(row.tokens) == row.limit:
                row.completion = Completion(row.tokens, row.ending)
                return
            if token < 0:
                raise ProbekitError(
                    f"{self.model.name} gave logits that are not finite in {self.model.dtype_name}. "
                    "Use --dtype bfloat16 or float32, or check the checkpoint."
                )
            if token in self.model.stop_ids:
                row.completion = Completion(row.tokens, "stop", closing=token)
                return
            row.tokens.append(token)
            if stop_at and any(map(decode(self.model.tokenizer, row.tokens[-reach:]).__contains__, stop_at)):
                row.limit, row.ending = len(row.tokens), "stop"
