"""The packed runner's key/value cache: for sampling, replaying a stream, and Integrated Gradients."""

import copy
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from probekit.models.attention import AttentionCall, causal_attention, masked_attention

_GROWTH = 64  # tokens, at least


def left_padded_positions(columns: int, padding: Tensor) -> Tensor:
    """[row, column] positions, which are negative in each row's padding."""
    return torch.arange(columns, device=padding.device) - padding[:, None]


class KVCache:
    """Rows are padded on the left, so that every row writes its next token to one column."""

    def __init__(self, prompt_lengths: Tensor | None = None, max_new_tokens: int = 0) -> None:
        """`store` must be given the prompts. Without any, the cache is empty and has no padding."""
        lengths = torch.tensor([0]) if prompt_lengths is None else prompt_lengths
        self.length = int(lengths.max())
        self._limit = self.length + max_new_tokens
        self._padding = self.length - lengths
        self._layers: dict[int, list[Tensor]] = {}  # keys and values: [row, key_head, column, dim]
        self._shared: dict[int, list[Tensor]] | None = None  # those of the cache that this is a fork of
        self._masks: dict[torch.device, Tensor] = {}

    @property
    def positions(self) -> Tensor:
        return left_padded_positions(self.length, self._padding)

    def fork(self) -> Self:
        """A differentiable continuation, for one pass. It writes nothing in place, and may have more rows."""
        fork = copy.copy(self)
        fork._shared, fork._layers, fork._masks = {layer: self._stored(layer) for layer in self._layers}, {}, {}
        return fork

    def store(self, layer: int, rows: slice, key: Tensor, value: Tensor) -> None:
        """Store the [row, key_head, token, dim] keys and values of these rows' last columns."""
        if (stored := self._layers.get(layer)) is None:
            stored = self._layers[layer] = [key[:1, :, :0], value[:1, :, :0]]
        for index, new in enumerate((key, value)):
            if (old := stored[index]).shape[2] < self.length:
                columns = min(self.length + max(_GROWTH, old.shape[2] // 4), max(self.length, self._limit))
                stored[index] = new.new_zeros(len(self._padding), new.shape[1], columns, new.shape[3])
                stored[index][:, :, : old.shape[2]] = old
            stored[index][rows, :, self.length - new.shape[2] : self.length] = new

    def advance(self, tokens: int) -> Tensor:
        """Open the next columns, and return the [row, token] positions of the tokens that will go in them."""
        positions = left_padded_positions(tokens, self._padding - self.length)
        self.length += tokens
        self._masks.clear()
        return positions

    def update(self, call: AttentionCall) -> AttentionCall:
        """Store the call's keys and values, and return it with the earlier ones too."""
        if self._shared is None:
            self.store(call.layer, slice(None), call.key, call.value)
            states = self._stored(call.layer)
        else:
            states = [call.key, call.value]
            for index, earlier in enumerate(self._shared.get(call.layer, ())):
                states[index] = torch.cat([earlier.expand(len(call.key), -1, -1, -1), states[index]], dim=2)
            self._layers.setdefault(call.layer, states)  # a block that is recomputed must not replace them
        return replace(call, key=states[0], value=states[1], padding=self._padding)

    def attend(self, call: AttentionCall) -> Tensor:
        """For a call that `update` returned. Padded rows must take one token at a time."""
        if call.query.shape[2] > 1:
            return causal_attention(call)
        if (device := call.key.device) not in self._masks:
            self._masks[device] = (self.positions >= 0).to(device)[:, None, None, :]
        key, value, mask = call.key, call.value, self._masks[device]
        if window := call.window:
            key, value, mask = key[:, :, -window:], value[:, :, -window:], mask[..., -window:]
        return masked_attention(call, call.query, key, value, mask)

    def drop(self, finished: list[int]) -> list[int]:
        """Move the last rows into the places of finished ones. Returns each remaining row's old index."""
        order = list(range(len(self._padding) - len(finished)))
        holes = [row for row in finished if row < len(order)]
        movers = sorted(set(range(len(order), len(self._padding))).difference(finished))
        for hole, mover in zip(holes, movers, strict=True):
            order[hole] = mover
        for layer, stored in self._layers.items():
            for states in self._stored(layer):
                for hole in holes:
                    states[hole] = states[order[hole]]
            self._layers[layer] = [states[: len(order)] for states in stored]
        self._padding = self._padding[order]
        return order

    def _stored(self, layer: int) -> list[Tensor]:
        return [states[:, :, : self.length] for states in self._layers[layer]]
