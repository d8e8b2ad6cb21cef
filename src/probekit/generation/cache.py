"""The keys and values of a batch of responses in progress."""

import torch
from torch import Tensor

from probekit.models.attention import AttentionCall, masked_attention, visible


class Cache:
    """Rows are aligned at the end of their prompts, so that every row writes its next token to one column.

    A `steady` cache attends over its spare columns too, under a mask, so that a step can be recorded and replayed.
    """

    def __init__(self, prompt_lengths: Tensor, max_new_tokens: int, steady: bool) -> None:
        self.length = int(prompt_lengths.max())
        self._limit, self._steady = self.length + max_new_tokens, steady
        self._growth = 128 if steady else 64  # tokens, at least
        self._columns = self._widened(self._growth)
        self._starts = self.length - prompt_lengths  # [row] first column in use
        self._latest = prompt_lengths.new_zeros(1)  # the open column, on the device
        self._layers: dict[int, Tensor] = {}  # [key or value, row, key_head, column, dim]
        self._masks: dict[tuple[torch.device, int | None], Tensor] = {}

    def layout(self) -> tuple[int, int]:
        """It changes whenever a tensor moves, or changes its shape."""
        return len(self._starts), self._width

    def fill(self, layer: int, rows: slice, key: Tensor, value: Tensor) -> None:
        """Store the [row, key_head, token, dim] prompts of some rows, padded on the left."""
        if layer not in self._layers:
            self._layers[layer] = key.new_zeros(2, len(self._starts), key.shape[1], self._columns, key.shape[3])
        self._layers[layer][0, rows, :, self.length - key.shape[2] : self.length] = key
        self._layers[layer][1, rows, :, self.length - key.shape[2] : self.length] = value

    def advance(self) -> None:
        """Open the next column."""
        self._latest.fill_(self.length)
        self.length += 1
        if self._columns < self.length:
            added = self._widened(max(self._growth, self.length // 4)) - self._columns
            for layer, stored in self._layers.items():
                self._layers[layer] = torch.nn.functional.pad(stored, (0, 0, 0, added))
            self._columns += added

    def begin_step(self) -> Tensor:
        """The [row, 1] position of the token that will go in the open column."""
        self._masks.clear()
        return (self._latest - self._starts)[:, None]

    def attend(self, call: AttentionCall) -> Tensor:
        stored, device = self._layers[call.layer], call.key.device
        stored[0].index_copy_(2, self._latest.to(device), call.key)
        stored[1].index_copy_(2, self._latest.to(device), call.value)
        first = 0 if call.window is None or self._steady else max(0, self.length - call.window)
        key, value = stored[:, :, :, first : self._width]
        return masked_attention(call, call.query, key, value, self._mask(device, call.window)[..., first:])

    def keys(self, layer: int) -> tuple[Tensor, Tensor]:
        """A layer's keys, and their [row, key] positions, which are negative for padding and spare columns."""
        columns = torch.arange(self._width, device=self._starts.device)
        positions = (columns - self._starts[:, None]).masked_fill_(columns > self._latest, -1)
        return self._layers[layer][0, :, :, : self._width], positions

    def drop(self, finished: list[int]) -> list[int]:
        """Move the last rows into the places of finished ones. Returns each remaining row's old index."""
        remaining, gone = len(self._starts) - len(finished), set(finished)
        holes = [row for row in finished if row < remaining]
        movers = [row for row in range(remaining, len(self._starts)) if row not in gone]
        order = list(range(remaining))
        for hole, mover in zip(holes, movers, strict=True):
            order[hole] = mover
        for layer, stored in self._layers.items():
            stored[:, holes, :, : self.length] = stored[:, movers, :, : self.length]
            self._layers[layer] = stored[:, :remaining]
        self._starts = self._starts[order]
        return order

    @property
    def _width(self) -> int:
        return self._columns if self._steady else self.length

    def _widened(self, spare: int) -> int:
        """A multiple of 16, or the fused kernels would copy the mask at every layer."""
        return -(-min(self.length + spare, self._limit) // 16) * 16

    def _mask(self, device: torch.device, window: int | None) -> Tensor:
        if (device, window) not in self._masks:
            columns = torch.arange(self._width, device=self._starts.device)
            allowed = visible(self._latest, columns, window) & (columns >= self._starts[:, None])
            self._masks[device, window] = allowed[:, None, None, :].to(device)
        return self._masks[device, window]
