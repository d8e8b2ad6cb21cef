"""Batched sampling on a local model: each prompt is read once, and finished rows leave the batch."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from probekit.errors import ProbekitError
from probekit.generation.cache import Cache
from probekit.generation.interface import Completion, OnStep, Request, Sampling
from probekit.generation.sampler import draw
from probekit.models.attention import AttentionCall
from probekit.models.devices import Constant, halve_on_out_of_memory, total_memory
from probekit.models.model import Model
from probekit.models.packing import Packing


@dataclass
class _Row:
    request: Request
    limit: int
    tokens: list[int] = field(default_factory=list)
    completion: Completion | None = None

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.tokens)


class LocalGenerator:
    """A batch starts wide, since most responses are far shorter than their limit. When its cache outgrows the
    memory, the later rows step aside with the tokens that they have, and carry on in a later wave.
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
        context = self.model.context
        rows = deque(_Row(each, min(sampling.max_new_tokens, context - len(each.prompt_ids))) for each in requests)

        def wave(size: int) -> int:
            self._run([row for row in rows if not row.completion][:size], sampling, on_step)
            return size

        while rows:
            doubled = 2 * max(row.length for row in rows)  # so that a wave does not step aside at once
            planned = max(1, min(len(rows), self.room // doubled))
            if (managed := halve_on_out_of_memory(wave, planned)) < planned:
                self.room = max(self.room // 2, managed * doubled)  # something else is using the memory
            while rows and (completion := rows[0].completion):
                rows.popleft()
                yield completion

    @torch.inference_mode()
    def _run(self, rows: list[_Row], sampling: Sampling, on_step: OnStep | None) -> None:
        """Sample until each row has finished or stepped aside. The first row always finishes."""
        model = self.model
        if not rows:
            return
        remaining = [row.limit - len(row.tokens) for row in rows]
        cache = Cache(torch.tensor([row.length for row in rows], device=model.input_device), max(remaining))
        prompts = [(*row.request.prompt_ids, *row.tokens) for row in rows]
        logits = model.logits(self._read_prompts(prompts, cache))
        streams = [
            np.random.default_rng(row.request.seed).random(len(row.tokens) + max(remaining))[len(row.tokens) :]
            for row in rows
        ]
        uniforms = torch.from_numpy(np.stack(streams)).to(logits.device)
        interval = 8 if model.asynchronous else 1  # reading tokens back makes the host wait for the device

        active, deadlines = list(range(len(rows))), set(remaining)
        unread: list[Tensor] = []
        for step in range(max(remaining)):
            chosen = draw(logits, uniforms[:, step], sampling)
            unread.append(chosen.masked_fill(~logits.amax(-1).isfinite(), -1))
            if len(unread) == interval or step + 1 in deadlines:
                for index, new in zip(active, torch.stack(unread, dim=1).tolist(), strict=True):
                    self._extend(rows[index], new)
                if on_step:
                    on_step(len(active) * len(unread))
                unread.clear()
                staying = sorted(index for index in active if not rows[index].completion)
                if len(staying) * cache.length > self.room:
                    staying = staying[: -(-len(staying) // 2)]
                if not staying:
                    return
                if leaving := set(active) - set(staying):
                    order = cache.drop([place for place, index in enumerate(active) if index in leaving])
                    active, chosen, uniforms = [active[place] for place in order], chosen[order], uniforms[order]
            logits = model.logits(model.hidden(model.embed(chosen[:, None]), cache.advance(), cache.attend)[:, 0])

    def _extend(self, row: _Row, new: list[int]) -> None:
        for token in new:
            if token < 0:
                raise ProbekitError(
                    f"{self.model.name} gave logits that are not finite in {self.model.dtype_name}. "
                    "Use --dtype bfloat16 or float32, or check the checkpoint."
                )
            if token in self.model.stop_ids:
                row.completion = Completion(row.tokens, "stop")
                return
            row.tokens.append(token)
        if len(row.tokens) == row.limit:
            row.completion = Completion(row.tokens, "length")

    def _read_prompts(self, prompts: list[tuple[int, ...]], cache: Cache) -> Tensor:
        """Fill the cache, and return the [row, hidden] state at each prompt's last token."""
        groups: list[list[tuple[int, ...]]] = [[]]
        tokens = 0
        for prompt, repeats in groupby(prompts):
            if tokens and tokens + len(prompt) > self.model.batch_tokens:
                groups.append([])
                tokens = 0
            groups[-1] += [prompt for _ in repeats]
            tokens += len(prompt)
        starts = np.cumsum([0, *map(len, groups)]).tolist()
        return torch.cat([self._read_group(group, start, cache) for group, start in zip(groups, starts, strict=False)])

    def _read_group(self, prompts: list[tuple[int, ...]], first_row: int, cache: Cache) -> Tensor:
        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}
        packing = Packing([(np.array(prompt), np.array([], dtype=np.int64)) for prompt in distinct])
        longest = max(map(len, prompts))
        right_aligned = Constant(
            np.stack([np.pad(packing.slots[distinct[p]], (longest - len(p), 0), "edge") for p in prompts])
        )

        def attend(call: AttentionCall) -> Tensor:
            slots = right_aligned.on(call.key.device)
            key, value = (states[0][:, slots].transpose(0, 1) for states in (call.key, call.value))
            cache.fill(call.layer, slice(first_row, first_row + len(prompts)), key, value)
            return packing.attend(call)

        hidden = packing.run(self.model, attend)
        return hidden[right_aligned.on(hidden.device)[:, -1]]
