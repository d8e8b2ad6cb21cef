"""The packed runner: probekit lays out attention itself, with no padding and each shared prompt once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probekit.models.devices import PerDeviceTensor
from probekit.models.parts import Parts
from probekit.models.runners.attention import IMPLEMENTATION, AttentionCall, Observe
from probekit.models.runners.base import Fork, Runner, TokenIds
from probekit.models.runners.branches import PackedBranches
from probekit.models.runners.cache import JoinedCaches, KVCache
from probekit.models.runners.packing import Packing
from probekit.models.runners.prefixes import PrefixFinder
from probekit.models.runners.stock_attention import HANDLER


class PackedRunner(Runner):
    name, can_join = "packed", True

    def __init__(self, parts: Parts, batch_tokens: int, windows: Mapping[int, int | None]) -> None:
        """`windows` are those of each layer's own mask. Some models do not tell their attention function."""
        super().__init__(parts, batch_tokens)
        parts.use_attention(IMPLEMENTATION)
        for layer, window in windows.items():
            setattr(parts.network.get_submodule(parts.structure.attention_path(layer)), HANDLER, (layer, window))

    @torch.inference_mode()
    def read_prefix(self, ids: np.ndarray) -> KVCache | None:
        cache = self.empty_cache(len(ids))
        for start in range(0, len(ids), self.batch_tokens):
            self.extend(cache, torch.tensor(ids[None, start : start + self.batch_tokens]))
        return cache if len(ids) else None

    def lay_out(self, traces: Sequence[tuple[np.ndarray, np.ndarray]], prefix: KVCache | None = None) -> Packing:
        return Packing(traces, prefix)

    def replay(self, layout: Packing, observe: Any = None) -> Tensor:
        ids, positions = layout.inputs.on(self.parts.device)
        return self._run(layout, ids, positions, observe)[0]

    def branches(
        self, traces: Sequence[np.ndarray], forks: Sequence[Fork], prefix: KVCache | None = None
    ) -> PackedBranches:
        def run(layout: PackedBranches, ids: Tensor, positions: Tensor) -> Tensor:
            return self._run(layout, ids.to(self.parts.device), positions, None)

        return PackedBranches(list(map(len, traces)), forks, prefix, run)

    def prefill(self, prompts: list[TokenIds], max_new_tokens: int) -> tuple[KVCache, Tensor]:
        cache = KVCache(torch.tensor(list(map(len, prompts)), device=self.parts.device), max_new_tokens)
        finder, states, start = PrefixFinder(), [], 0
        keys = {prompt: finder.add(np.array(prompt)) for prompt in dict.fromkeys(prompts)}
        for (shared, _), run in groupby(prompts, lambda prompt: finder.prefix(keys[prompt])):
            prefix = self.read_prefix(np.array(prompts[start][:shared]))
            for rows in _passes(run, shared, self.batch_tokens):
                states.append(self._prefill_rows(rows, slice(start, start + len(rows)), cache, prefix))
                start += len(rows)
        return cache, torch.cat(states)

    def join(self, cache: KVCache | JoinedCaches, new: KVCache) -> JoinedCaches:
        return JoinedCaches([cache, new] if isinstance(cache, KVCache) else [*cache.caches, new])

    def rewind(self, cache: KVCache | JoinedCaches, row: int, tokens: int) -> bool:
        cache.rewind(row, tokens)
        return True

    def empty_cache(self, max_new_tokens: int) -> KVCache:
        return KVCache(max_new_tokens=max_new_tokens)

    def most_tokens(self, cache: KVCache) -> int:
        return self.batch_tokens

    def extend(self, cache: KVCache | JoinedCaches, ids: Tensor, observe: Observe | None = None) -> Tensor:
        return self._run(cache, ids.to(self.parts.device), cache.advance(ids.shape[1]), observe)

    def _run(
        self,
        layout: Packing | PackedBranches | KVCache | JoinedCaches,
        ids: Tensor,
        positions: Tensor,
        observe: Observe | None,
    ) -> Tensor:
        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
            layer, window = getattr(module, HANDLER)
            scaling = options.get("scaling") or query.shape[3] ** -0.5
            call = AttentionCall(
                layer, query, key, value, scaling, window, options.get("softcap"), options.get("s_aux")
            )
            if isinstance(layout, JoinedCaches):
                return layout.attend(call, observe)
            call = layout.unpack(call) if isinstance(layout, Packing) else layout.update(call)
            if observe:
                observe(call)
            return layout.attend(call)

        output = self.parts.decoder(
            input_ids=ids,
            position_ids=positions.to(ids.device),
            use_cache=False,
            output_hidden_states=False,
            output_attentions=False,
            attend=attend,
        )
        return output.last_hidden_state

    def _prefill_rows(self, prompts: list[TokenIds], rows: slice, cache: KVCache, prefix: KVCache | None) -> Tensor:
        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}
        packing = Packing([(np.array(prompt), np.array([], dtype=np.int64)) for prompt in distinct], prefix)
        traces = PerDeviceTensor(np.array([[distinct[prompt]] for prompt in prompts]))
        longest = max(map(len, prompts))
        left_padded = PerDeviceTensor(np.stack([np.arange(len(p) - longest, len(p)).clip(0) for p in prompts]))

        def store(call: AttentionCall) -> None:
            places = traces.on(call.key.device), slice(None), left_padded.on(call.key.device)
            cache.store(call.layer, rows, call.key[places].transpose(1, 2), call.value[places].transpose(1, 2))

        return self.replay(packing, store)[[packing.slots[distinct[prompt]][-1] for prompt in prompts]]


def _passes(prompts: Iterable[TokenIds], shared: int, budget: int) -> Iterator[list[TokenIds]]:
    """Runs of prompts whose distinct ones have at most this many tokens after the shared ones, or are only one."""
    rows, tokens = list[TokenIds](), 0
    for prompt, repeats in groupby(prompts):
        if rows and tokens + len(prompt) - shared > budget:
            yield rows
            rows, tokens = [], 0
        rows += repeats
        tokens += len(prompt) - shared
    yield rows
