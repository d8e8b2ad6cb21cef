"""The stock runner: the model's own forward pass, masks and cache."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from probekit.core.errors import ProbekitError
from probekit.models.architectures import rope_switch
from probekit.models.devices import PerDeviceTensor, total_memory
from probekit.models.parts import Parts
from probekit.models.runners.attention import Observe
from probekit.models.runners.base import Branches, Extend, Fork, Runner, TokenIds
from probekit.models.runners.cache import left_padded_positions
from probekit.models.runners.masks import LazyMask
from probekit.models.runners.stock_attention import HANDLER, IMPLEMENTATION, StockCall, WholeMatrix, attend_in_blocks

CACHE_NAMES = ("past_key_values", "cache_params", "state")  # as a forward pass takes and returns its cache
_PREFILL_BATCHES = 4  # of `batch_tokens`, in the one pass over a batch's prompts
MATRIX_BYTES = 12  # for each weight in whole attention: the scores, the softmax and a copy


@dataclass(frozen=True)
class Decoding:
    """A way to sample. Not every model's own cache is right with padding, with several rows, or at all."""

    rows: Literal["padded", "equal", "single"]
    cached: bool = True
    positions: bool = True  # whether the model is told them


class RightPadded:
    """One row for each trace. Causality hides the padding, so there is no mask."""

    def __init__(self, traces: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        rows = [np.concatenate(trace).astype(np.int64) for trace in traces]
        longest = max(map(len, rows))
        self.slots = [index * longest + np.arange(len(row)) for index, row in enumerate(rows)]
        self.ids = PerDeviceTensor(np.stack([np.pad(row, (0, longest - len(row)), "edge") for row in rows]))
        self.size = len(rows) * longest


class StockCache:
    """The ids so far, and whatever the model keeps of them."""

    def __init__(self, ids: Tensor, padding: Tensor | None) -> None:
        self.ids, self.padding = ids, padding
        self.past: dict[str, Any] = {}  # by the name of its argument

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    @property
    def tokens(self) -> int:
        return self.ids.numel()

    @property
    def positions(self) -> Tensor:
        return left_padded_positions(
            self.length, self.ids.new_zeros(len(self.ids)) if self.padding is None else self.padding
        )

    def drop(self, finished: list[int]) -> list[int]:
        order = sorted(set(range(len(self.ids))).difference(finished))
        self.select(order)
        return order

    def select(self, order: list[int]) -> None:
        if order != list(range(len(self.ids))):
            rows = torch.tensor(order, device=self.ids.device)
            self.ids, self.padding = self.ids[rows], None if self.padding is None else self.padding[rows]
            for past in self.past.values():
                past.reorder_cache(rows)


@dataclass
class StockBranches(Branches):
    """A recurrent state cannot be wound back. So each trace is read again, and its cache is copied at each fork."""

    runner: "StockRunner"
    traces: Sequence[np.ndarray]
    forks: Sequence[Fork]

    def groups(self) -> Iterator[tuple[Sequence[int], Extend]]:
        runner, takes_runs = self.runner, self.runner.takes_runs()
        for branch, (trace, length) in enumerate(self.forks):
            if not branch or trace != self.forks[branch - 1].trace:
                cache = runner.empty_cache(0)
            ids = torch.from_numpy(self.traces[trace][None, :length])
            if not takes_runs:  # the branch's first pass then reads it all
                cache.ids = ids.to(cache.ids.device)
            elif length > cache.length:
                runner.extend(cache, ids[:, cache.length :])
            yield [branch], partial(self._extend, copy.deepcopy(cache))

    def _extend(self, cache: StockCache, tokens: Mapping[int, Sequence[int]]) -> Tensor:
        return self.runner.extend(cache, torch.tensor(list(tokens.values())))[:, -1]


class StockRunner(Runner):
    name = "stock"

    def __init__(self, parts: Parts, batch_tokens: int, in_blocks: bool) -> None:
        """Unless attention runs `in_blocks`, each layer builds its whole [token, token] matrix."""
        super().__init__(parts, batch_tokens)
        self.in_blocks, self.decoding, self.shares_passes = in_blocks, Decoding("single", cached=False), in_blocks
        self.takes_runs: Callable[[], bool] = lambda: False  # whether a copied cache can take several tokens at once
        self.query_block: int | None = None
        self.masks: dict[int, LazyMask] | None = None  # a dict here receives each layer's
        self._observe: Observe | None = None
        self._switch = rope_switch(parts.decoder.config)
        self._arguments = inspect.signature(parts.network.forward).parameters
        structure = parts.structure
        layers = {structure.attention_path(layer): layer for layer in structure.layers_with("attention")}
        self._layers = {parts.network.get_submodule(path): layer for path, layer in layers.items()}
        parts.use_attention(IMPLEMENTATION if in_blocks else "eager")
        for path in structure.attention:
            setattr(parts.network.get_submodule(path), HANDLER, self._attend)

    def passes(self, lengths: Sequence[int]) -> list[list[int]]:
        groups = defaultdict(list)
        for index, length in enumerate(lengths):
            groups[length > self._switch if self.shares_passes else index].append(index)
        return list(groups.values())

    def lay_out(self, traces: Sequence[tuple[np.ndarray, np.ndarray]], prefix: None = None) -> RightPadded:
        return RightPadded(traces)

    def replay(self, layout: RightPadded, observe: Observe | None = None) -> Tensor:
        return self._forward(layout.ids.on(self.parts.device), observe, use_cache=False)[0].flatten(0, 1)

    def run_embedded(self, ids: Tensor, embeddings: Tensor) -> Tensor:
        """[row, token, hidden] states of whole rows, which have these embeddings in place of their ids' own."""
        states = []
        for rows in self.passes([ids.shape[1]] * len(ids)):
            with self.parts.embedded_as(embeddings[rows]):
                states.append(self._forward(ids[rows], None, use_cache=False)[0])
        return torch.cat(states)

    def branches(self, traces: Sequence[np.ndarray], forks: Sequence[Fork], prefix: None = None) -> StockBranches:
        return StockBranches(self, traces, forks)

    def sampled_together(self, prompts: Sequence[TokenIds]) -> list[int]:
        if self.decoding.rows == "single":
            return [0]
        chosen, distinct, longest = list[int](), set[TokenIds](), 0
        for index, prompt in enumerate(prompts):
            if self.decoding.rows == "equal" and len(prompt) != len(prompts[0]):
                continue
            distinct.add(prompt)
            longest = max(longest, len(prompt))
            read = len(distinct) if self.decoding.cached else len(chosen) + 1
            if read > 1 and read * longest > _PREFILL_BATCHES * self.batch_tokens:
                break
            chosen.append(index)
        return chosen

    def prefill(self, prompts: list[TokenIds], max_new_tokens: int) -> tuple[StockCache, Tensor]:
        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}
        padding = [max(map(len, prompts)) - len(prompt) for prompt in distinct]
        rows = [prompt[:1] * count + prompt for prompt, count in zip(distinct, padding, strict=True)]
        ids = torch.tensor(rows, device=self.parts.device)
        cache = StockCache(ids[:, :0], ids.new_tensor(padding) if any(padding) else None)
        states, order = self.extend(cache, ids)[:, -1], [distinct[prompt] for prompt in prompts]
        cache.select(order)
        return cache, states[order]

    def empty_cache(self, max_new_tokens: int) -> StockCache:
        return StockCache(torch.empty(1, 0, dtype=torch.long, device=self.parts.device), None)

    def most_tokens(self, cache: StockCache) -> int:
        """Given several tokens, some recurrent layers forget their state."""
        return 1 if cache.past else 2**62

    def extend(self, cache: StockCache, ids: Tensor, observe: Observe | None = None) -> Tensor:
        before, cache.ids = cache.length, torch.cat([cache.ids, ids.to(cache.ids.device)], dim=1)
        if before <= self._switch < cache.length:
            cache.past = {}
        start, positions = before if cache.past else 0, cache.positions
        inputs: dict[str, Any] = {} if cache.padding is None else {"attention_mask": (positions >= 0).long()}
        if self.decoding.positions and "position_ids" in self._arguments:
            inputs["position_ids"] = positions[:, start:].clamp(min=0)
        output = self._forward(cache.ids[:, start:], observe, use_cache=self.decoding.cached, **inputs, **cache.past)
        if self.decoding.cached:
            cache.past = {name: output[name] for name in CACHE_NAMES if name in output and name in self._arguments}
        return output[0][:, -ids.shape[1] :]

    def _forward(self, ids: Tensor, observe: Observe | None, **inputs: Any) -> Any:
        with ExitStack() as handles:
            if not self.in_blocks:
                self._require_room(ids)
            if observe and not self.in_blocks:
                if self.parts.returns_weights_on_request:
                    inputs["output_attentions"] = True
                for module, layer in self._layers.items():
                    handles.enter_context(module.register_forward_hook(partial(_on_weights, observe, layer)))
            self._observe = observe
            handles.callback(setattr, self, "_observe", None)
            return self.parts.decode(input_ids=ids, **inputs)

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: LazyMask, options: dict[str, Any]
    ) -> Tensor:
        call = StockCall(self._layers.get(module, -1), query, key, value, module, options, mask.rows)
        if self.masks is not None:
            self.masks[call.layer] = mask
        if self._observe and module in self._layers:
            self._observe(call)
        return attend_in_blocks(call, mask, self.parts.decoder._supports_sdpa, self.query_block)

    def _require_room(self, ids: Tensor) -> None:
        needed = ids.numel() * ids.shape[1] * self.parts.structure.heads * MATRIX_BYTES
        if needed > total_memory(ids.device):
            if len(ids) > 1:
                raise torch.OutOfMemoryError
            raise ProbekitError(
                f"This model's own code builds whole attention matrices, and for {ids.shape[1]} tokens they need "
                f"{needed / 1e9:.0f} GB. Finished work is kept: use shorter traces, or a device with more memory."
            )


def _on_weights(observe: Observe, layer: int, _: object, __: object, output: Any) -> None:
    """Older layers return their weights among other things, and then keep them for the rest of the pass."""
    matrices = [each for each in output[1:] if isinstance(each, Tensor) and each.ndim == 4]
    if len(matrices) == 1:
        observe(WholeMatrix(layer, matrices[0], matrices[0].mT))
