"""The packed runner's key/value cache: for sampling, replaying a stream, and Integrated Gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from probekit.models.runners.attention import AttentionCall, causal_attention, masked_attention

_GROWTH = 64  # tokens, at least
_MOST_JOINED = 6  # each cache adds a call of attention to every layer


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
        self.rows = self._allocated = len(lengths)
        self._masks: dict[torch.device, Tensor] = {}

    @property
    def positions(self) -> Tensor:
        return left_padded_positions(self.length, self._padding)

    @property
    def tokens(self) -> int:
        return self._allocated * self.length

    def store(self, layer: int, rows: slice, key: Tensor, value: Tensor) -> None:
        """Store the [row, key_head, token, dim] keys and values of these rows' last columns."""
        if layer not in self._layers:
            self._layers[layer] = [key[:1, :, :0], value[:1, :, :0]]
        stored = self._layers[layer]
        for index, new in enumerate((key, value)):
            old = stored[index]
            if old.shape[2] < self.length:
                columns = self.length + max(_GROWTH, old.shape[2] // 4)
                if self.length <= self._limit:  # rows that were rewound may pass it
                    columns = min(columns, self._limit)
                stored[index] = new.new_zeros(self.rows, new.shape[1], columns, new.shape[3])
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
        self.store(call.layer, slice(None), call.key, call.value)
        return self._with(call, *self._stored(call.layer))

    def before(self, call: AttentionCall) -> AttentionCall:
        """The call with these keys and values in front of its own. One row serves for any number of the call's."""
        if call.layer not in self._layers:
            return call
        pairs = zip(self._stored(call.layer), (call.key, call.value), strict=True)
        return self._with(call, *(torch.cat([old.expand(len(new), -1, -1, -1), new], dim=2) for old, new in pairs))

    def attend(self, call: AttentionCall) -> Tensor:
        """For a call that `update` returned. Padded rows must take one token at a time."""
        if call.query.shape[2] > 1:
            return causal_attention(call)
        device, window = call.key.device, call.window
        if device not in self._masks:
            self._masks[device] = (self.positions >= 0).to(device)[:, None, None, :]
        key, value, mask = call.key, call.value, self._masks[device]
        if window:
            key, value, mask = key[:, :, -window:], value[:, :, -window:], mask[..., -window:]
        return masked_attention(call, call.query, key, value, mask)

    def drop(self, finished: list[int]) -> list[int]:
        """Move the last rows into the places of finished ones. Returns each remaining row's old index."""
        order = list(range(self.rows - len(finished)))
        holes = [row for row in finished if row < len(order)]
        movers = sorted(set(range(len(order), self.rows)).difference(finished))
        for hole, mover in zip(holes, movers, strict=True):
            order[hole] = mover
        self.rows, self._padding = len(order), self._padding[order]
        shrinks = 4 * self.rows <= 3 * self._allocated
        if shrinks:
            self._allocated = self.rows
        for layer, stored in self._layers.items():
            for states in self._stored(layer):
                for hole in holes:
                    states[hole] = states[order[hole]]
            self._layers[layer] = [states[: self.rows].clone() if shrinks else states[: self.rows] for states in stored]
        return order

    def rewind(self, row: int, tokens: int) -> None:
        """Drop a row's last tokens. Unless it is alone, it moves to the right, and so has more padding."""
        self._masks.clear()
        if self.rows == 1:
            self.length -= tokens
            return
        for layer in self._layers:
            for states in self._stored(layer):
                states[row, :, tokens:] = states[row, :, :-tokens].clone()
        self._padding[row] += tokens

    def merged(self, other: "KVCache") -> "KVCache":
        """One cache with the rows of both. They give up their keys and values to it, a layer at a time."""
        parts = (self, other)
        whole = KVCache(
            torch.cat([each.length - each._padding for each in parts]), max(each._limit - each.length for each in parts)
        )

        def aligned(states: Tensor) -> Tensor:
            return F.pad(states, (0, 0, whole.length - states.shape[2], 0))  # it crops columns that are all padding

        for layer in list(self._layers):
            pairs = zip(self._stored(layer), other._stored(layer), strict=True)
            whole._layers[layer] = [torch.cat(list(map(aligned, pair))) for pair in pairs]
            del self._layers[layer], other._layers[layer]
        return whole

    def _stored(self, layer: int) -> list[Tensor]:
        return [states[:, :, : self.length] for states in self._layers[layer]]

    def _with(self, call: AttentionCall, key: Tensor, value: Tensor) -> AttentionCall:
        return replace(call, key=key, value=value, padding=self._padding)


class Continuation(KVCache):
    """One differentiable pass after the tokens of another cache. It writes nothing in place, and may have more rows."""

    def __init__(self, earlier: KVCache) -> None:
        super().__init__(torch.tensor([earlier.length]))
        self._earlier, self._keeps = earlier, False

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Within the block, it keeps its keys and values, so that it can be continued in turn.

        They hold the graph, whose recomputed blocks hold this cache. Python's collector cannot see that cycle.
        """
        self._keeps = True
        try:
            yield
        finally:
            self._keeps, self._layers = False, {}

    def update(self, call: AttentionCall) -> AttentionCall:
        call = self._earlier.before(call)
        if self._keeps:
            self._layers.setdefault(call.layer, [call.key, call.value])  # a recomputed block must not replace them
        return call


class JoinedCaches:
    """Rows that began at different times. Each group keeps its own cache, so none is padded to another's length."""

    def __init__(self, caches: Sequence[KVCache]) -> None:
        self.caches = groups = list(caches)
        if len(groups) > _MOST_JOINED:  # the two neighbours that are cheapest to copy become one
            sizes = [(a.rows + b.rows) * max(a.length, b.length) for a, b in pairwise(groups)]
            first = sizes.index(min(sizes))
            groups[first : first + 2] = [groups[first].merged(groups[first + 1])]

    @property
    def length(self) -> int:
        return max(cache.length for cache in self.caches)

    @property
    def tokens(self) -> int:
        return sum(cache.tokens for cache in self.caches)

    @property
    def positions(self) -> Tensor:
        return torch.cat([F.pad(each.positions, (self.length - each.length, 0), value=-1) for each in self.caches])

    def advance(self, tokens: int) -> Tensor:
        return torch.cat([cache.advance(tokens) for cache in self.caches])

    def attend(self, call: AttentionCall, observe: Callable[[AttentionCall], object] | None) -> Tensor:
        """Store the call's keys and values too. `observe` sees each group's part of the call, in the rows' order."""
        sizes, outputs = [cache.rows for cache in self.caches], []
        parts = (states.split(sizes) for states in (call.query, call.key, call.value))
        for cache, query, key, value in zip(self.caches, *parts, strict=True):
            part = cache.update(replace(call, query=query, key=key, value=value))
            if observe:
                observe(part)
            outputs.append(cache.attend(part))
        return torch.cat(outputs)

    def rewind(self, row: int, tokens: int) -> None:
        for cache in self.caches:
            if 0 <= row < cache.rows:
                cache.rewind(row, tokens)
            row -= cache.rows

    def drop(self, finished: list[int]) -> list[int]:
        order, start = list[int](), 0
        for cache in self.caches:
            rows = cache.rows
            own = [row - start for row in finished if start <= row < start + rows]
            order += [start + row for row in (cache.drop(own) if own else range(rows))]
            start += rows
        self.caches = [cache for cache in self.caches if cache.rows]
        return order
