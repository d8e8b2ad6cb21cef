"""The keys and values of a batch of responses in progress."""

import torch
from torch import Tensor

from probekit.models.attention import AttentionCall, masked_attention

_GROWTH = 64  # tokens, at least


class KVCache:
    """Rows are aligned at the end of their prompts, so that every row writes its next token to one column."""

    def __init__(self, prompt_lengths: Tensor, max_new_tokens: int) -> None:
        self.length = int(prompt_lengths.max())
        self._limit = self.length + max_new_tokens
        self._starts = self.length - prompt_lengths  # [row] first column in use
        self._layers: dict[int, Tensor] = {}  # [key or value, row, key_head, column, dim]
        self._masks: dict[torch.device, Tensor] = {}

    def fill(self, layer: int, rows: slice, key: Tensor, value: Tensor) -> None:
        """Store the [row, key_head, token, dim] prompts of some rows, padded on the left."""
        if layer not in self._layers:
            columns = min(self.length + _GROWTH, self._limit)
            self._layers[layer] = key.new_zeros(2, len(self._starts), key.shape[1], columns, key.shape[3])
        self._layers[layer][0, rows, :, self.length - key.shape[2] : self.length] = key
        self._layers[layer][1, rows, :, self.length - key.shape[2] : self.length] = value

    def advance(self) -> Tensor:
        """Open the next column, and return the [row, 1] position of the token that will go in it."""
        self.length += 1
        self._masks.clear()
        return (self.length - 1 - self._starts)[:, None]

    def attend(self, call: AttentionCall) -> Tensor:
        stored = self._with_room(call.layer)
        stored[0, :, :, self.length - 1] = call.key[:, :, 0]
        stored[1, :, :, self.length - 1] = call.value[:, :, 0]
        columns = slice(0 if call.window is None else max(0, self.length - call.window), self.length)
        key, value = stored[:, :, :, columns]
        return masked_attention(call, call.query, key, value, self._mask(key.device)[..., columns])

    def keys(self, layer: int) -> tuple[Tensor, Tensor]:
        """A layer's keys so far, and their [row, key] positions, which are negative for padding."""
        positions = torch.arange(self.length, device=self._starts.device) - self._starts[:, None]
        return self._layers[layer][0, :, :, : self.length], positions

    def drop(self, finished: list[int]) -> list[int]:
        """Move the last rows into the places of finished ones. Returns each remaining row's old index."""
        remaining, gone = len(self._starts) - len(finished), set(finished)
        holes = [row for row in finished if row < remaining]
        movers = [row for row in range(remaining, len(self._starts)) if row not in gone]
        order = list(range(remaining))
        for hole, mover in zip(holes, movers, strict=True):
            order[hole] = mover
        for layer, stored in self._layers.items():
            for hole, mover in zip(holes, movers, strict=True):
                stored[:, hole, :, : self.length] = stored[:, mover, :, : self.length]
            self._layers[layer] = stored[:, :remaining]
        self._starts = self._starts[order]
        return order

    def _with_room(self, layer: int) -> Tensor:
        stored = self._layers[layer]
        if stored.shape[3] < self.length:
            columns = min(self.length + max(_GROWTH, self.length // 4), self._limit)
            grown = stored.new_empty(*stored.shape[:3], columns, stored.shape[4])
            grown[:, :, :, : stored.shape[3]] = stored
            self._layers[layer] = stored = grown
        return stored

    def _mask(self, device: torch.device) -> Tensor:
        if device not in self._masks:
            used = torch.arange(self.length, device=device) >= self._starts.to(device)[:, None]
            self._masks[device] = used[:, None, None, :]
        return self._masks[device]
