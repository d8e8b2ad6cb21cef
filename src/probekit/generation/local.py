"""Batched sampling on a local model: each prompt is read once, and finished rows leave the batch."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from probekit.errors import ProbekitError
from probekit.generation.cache import Cache
from probekit.generation.interface import Completion, OnStep, Request, Sampling
from probekit.generation.sampler import draw
from probekit.models.attention import AttentionCall
from probekit.models.devices import Constant, split_on_out_of_memory, total_memory
from probekit.models.model import Model
from probekit.models.packing import Packing


class LocalGenerator:
    def __init__(self, model: Model) -> None:
        self.model = model

    def batch_size(self, tokens: int) -> int:
        """How many rows of this length fit. It ignores free memory, so a rerun forms the same batches."""
        model = self.model
        devices = {parameter.device for parameter in model.network.parameters()}
        spare = sum(map(total_memory, devices)) - model.weight_bytes
        share, most = (0.25, 128) if model.device.type == "cpu" else (0.7, 256)
        return int(np.clip(share * spare // (model.cache_bytes * min(tokens, model.context)), 1, most))

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_step: OnStep | None = None
    ) -> list[Completion]:
        return split_on_out_of_memory(lambda batch: self._generate(batch, sampling, on_step), requests)

    @torch.inference_mode()
    def _generate(self, requests: Sequence[Request], sampling: Sampling, on_step: OnStep | None) -> list[Completion]:
        model = self.model
        lengths = [len(request.prompt_ids) for request in requests]
        limits = [min(sampling.max_new_tokens, model.context - length) for length in lengths]
        cache = Cache(torch.tensor(lengths, device=model.input_device), max(limits))
        logits = model.logits(self._read_prompts(requests, cache))
        streams = [np.random.default_rng(request.seed).random(max(limits)) for request in requests]
        uniforms = torch.from_numpy(np.stack(streams)).to(logits.device)
        # Reading tokens back makes the host wait for a GPU, so there it happens every few steps.
        interval = 1 if logits.is_cpu else 8

        tokens: list[list[int]] = [[] for _ in requests]
        completions: dict[int, Completion] = {}
        active = list(range(len(requests)))  # the request in each row
        unread: list[Tensor] = []
        limit_steps = set(limits)
        for step in range(max(limits)):
            chosen = draw(logits, uniforms[:, step], sampling)
            unread.append(chosen.masked_fill(~logits.amax(-1).isfinite(), -1))
            if len(unread) == interval or step + 1 in limit_steps:
                for index, new in zip(active, torch.stack(unread, dim=1).tolist(), strict=True):
                    if completion := self._extend(tokens[index], new, limits[index]):
                        completions[index] = completion
                if on_step:
                    on_step(len(active) * len(unread))
                unread.clear()
                if len(completions) == len(requests):
                    break
                if finished := [row for row, index in enumerate(active) if index in completions]:
                    order = cache.drop(finished)
                    active, chosen, uniforms = [active[row] for row in order], chosen[order], uniforms[order]
            logits = model.logits(model.hidden(model.embed(chosen[:, None]), cache.advance(), cache.attend)[:, 0])
        return [completions[index] for index in range(len(requests))]

    def _extend(self, tokens: list[int], new: list[int], limit: int) -> Completion | None:
        for token in new:
            if token < 0:
                raise ProbekitError(
                    f"{self.model.name} gave logits that are not finite in {self.model.dtype_name}. "
                    "Use --dtype bfloat16 or float32, or check the checkpoint."
                )
            if token in self.model.stop_ids:
                return Completion(tokens, "stop")
            tokens.append(token)
        return Completion(tokens, "length") if len(tokens) >= limit else None

    def _read_prompts(self, requests: Sequence[Request], cache: Cache) -> Tensor:
        """Fill the cache, and return the [row, hidden] state at each prompt's last token."""
        groups: list[list[tuple[int, ...]]] = [[]]
        tokens = 0
        for prompt, repeats in groupby(request.prompt_ids for request in requests):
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

        hidden = self.model.hidden(self.model.embed(packing.ids), packing.positions, attend)[0]
        return hidden[right_aligned.on(hidden.device)[:, -1]]
