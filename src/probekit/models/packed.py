"""The packed runner: probekit lays out attention itself, with no padding and each shared prompt once."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probekit.models.attention import IMPLEMENTATION, AttentionCall, Observe, Packing
from probekit.models.cache import KVCache
from probekit.models.devices import PerDeviceTensor
from probekit.models.own_attention import HANDLER
from probekit.models.runner import Parts, Runner, TokenIds


class PackedRunner(Runner):
    name = "packed"

    def __init__(self, parts: Parts, batch_tokens: int, windows: Mapping[int, int | None]) -> None:
        """`windows` are those of each layer's own mask. Some models do not tell their attention function."""
        super().__init__(parts, batch_tokens)
        parts.use_attention(IMPLEMENTATION)
        for layer, window in windows.items():
            setattr(parts.network.get_submodule(parts.structure.attention_path(layer)), HANDLER, (layer, window))

    def lay_out(self, traces: Sequence[tuple[np.ndarray, np.ndarray]]) -> Packing:
        return Packing(traces)

    def replay(self, layout: Packing, observe: Any = None) -> Tensor:
        ids, positions = layout.inputs.on(self.parts.device)
        return self._run(layout, ids, positions, observe)[0]

    def prefill(self, prompts: list[TokenIds], max_new_tokens: int) -> tuple[KVCache, Tensor]:
        cache = KVCache(torch.tensor(list(map(len, prompts)), device=self.parts.device), max_new_tokens)
        states, start, end, tokens = [], 0, 0, 0
        for prompt, repeats in groupby(prompts):
            if tokens and tokens + len(prompt) > self.batch_tokens:
                states.append(self._prefill_rows(prompts[start:end], slice(start, end), cache))
                start, tokens = end, 0
            end, tokens = end + len(list(repeats)), tokens + len(prompt)
        return cache, torch.cat([*states, self._prefill_rows(prompts[start:], slice(start, end), cache)])

    def empty_cache(self, max_new_tokens: int) -> KVCache:
        return KVCache(max_new_tokens=max_new_tokens)

    def most_tokens(self, cache: KVCache) -> int:
        return self.batch_tokens

    def extend(self, cache: KVCache, ids: Tensor, observe: Observe | None = None) -> Tensor:
        return self._run(cache, ids.to(self.parts.device), cache.advance(ids.shape[1]), observe)

    def _run(self, layout: Packing | KVCache, ids: Tensor, positions: Tensor, observe: Observe | None) -> Tensor:
        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
            layer, window = getattr(module, HANDLER)
            scaling = options.get("scaling") or query.shape[3] ** -0.5
            call = AttentionCall(
                layer, query, key, value, scaling, window, options.get("softcap"), options.get("s_aux")
            )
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

    def _prefill_rows(self, prompts: list[TokenIds], rows: slice, cache: KVCache) -> Tensor:
        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}
        packing = Packing([(np.array(prompt), np.array([], dtype=np.int64)) for prompt in distinct])
        traces = PerDeviceTensor(np.array([[distinct[prompt]] for prompt in prompts]))
        longest = max(map(len, prompts))
        left_padded = PerDeviceTensor(np.stack([np.arange(len(p) - longest, len(p)).clip(0) for p in prompts]))

        def store(call: AttentionCall) -> None:
            places = traces.on(call.key.device), slice(None), left_padded.on(call.key.device)
            cache.store(call.layer, rows, call.key[places].transpose(1, 2), call.value[places].transpose(1, 2))

        return self.replay(packing, store)[[packing.slots[distinct[prompt]][-1] for prompt in prompts]]
