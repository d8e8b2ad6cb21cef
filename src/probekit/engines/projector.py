"""Reducing each token's signals to a few numbers, on the device.

A projection is linear and a pool is a mean, so the pool of the projected values is the projection of the pool.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from probekit.core.vocabulary import TOP_K
from probekit.engines.interface import SignalProjection
from probekit.models.backends import Hook
from probekit.models.devices import PerDeviceTensor
from probekit.models.logits import summarise_logits
from probekit.models.model import Model
from probekit.models.runners.attention import AttentionRows
from probekit.models.runners.base import Cache
from probekit.models.signals.registry import signal_named

Source = tuple[str, int | None]  # a signal and its layer
_TOPK: Source = ("topk", None)


class Projector:
    def __init__(self, projections: Iterable[SignalProjection]) -> None:
        self.projections = [
            SignalProjection(signal, layer, _single(centre), _single(matrix))
            for signal, layer, centre, matrix in projections
        ]
        self._on_device = [
            ((signal, layer), PerDeviceTensor(centre), PerDeviceTensor(matrix))
            for signal, layer, centre, matrix in self.projections
        ]
        self._sources = dict.fromkeys(source for source, _, _ in self._on_device)
        self.layer = max((layer for _, layer in self._sources if layer is not None), default=None)  # the deepest
        self._signals = [(signal_named(name), layer) for name, layer in self._sources if layer is not None]
        self.attention_layers = sorted({layer for signal, layer in self._signals if signal.reads_attention})
        self.reads_topk = _TOPK in self._sources

    def hooks(self, read: Callable[[Source, Tensor], None]) -> list[Hook]:
        return [
            hook for signal, layer in self._signals for hook in signal.hooks(layer, partial(read, (signal.name, layer)))
        ]

    def read_attention(
        self, call: AttentionRows, count: int, positions: Tensor, prompt_lengths: Tensor
    ) -> dict[Source, Tensor]:
        """The values that it reads from one layer's attention, for each row's last `count` tokens."""
        return {
            (signal.name, layer): signal.read_latest(call, count, positions, prompt_lengths)
            for signal, layer in self._signals
            if signal.reads_attention and layer == call.layer
        }

    def run(
        self, model: Model, cache: Cache, ids: Tensor, prompt_lengths: Tensor, count: int = 1, all_layers: bool = True
    ) -> tuple[Tensor | None, dict[Source, Tensor]]:
        """Run [row, token] ids after those in the cache, through all layers or up to the deepest that it reads.

        Returns any final states, and the values that it reads of each row's last `count` tokens.
        """
        states, found = list[Tensor](), dict[Source, Tensor]()

        def keep(source: Source, values: Tensor) -> None:
            found[source] = last_tokens(values, len(ids), count)

        rows_seen = dict.fromkeys(self.attention_layers, 0)

        def observe(call: AttentionRows) -> None:
            if call.layer in rows_seen:  # rows that joined late come in a call of their own
                rows = slice(rows_seen[call.layer], rows_seen[call.layer] + call.shape[0])
                rows_seen[call.layer] = rows.stop
                latest = self.read_attention(call, count, cache.positions[rows], prompt_lengths[rows])
                for source, values in latest.items():
                    found[source] = torch.cat([found[source], values]) if source in found else values

        def forward() -> None:
            # A model's own cache must see every layer.
            with model.stopping_after(None if all_layers or model.runner.name == "stock" else self.layer or 0):
                states.append(model.runner.extend(cache, ids, observe if self.attention_layers else None))

        model.backend.run(forward, self.hooks(keep))
        return states[0] if all_layers else None, found

    def step(
        self, model: Model, cache: Cache, logits: Tensor, tokens: Tensor, prompt_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Given the model, it is a batch's `ObservedStep`."""
        topk, _ = summarise_logits(logits, tokens)
        states, values = self.run(model, cache, tokens[:, None], prompt_lengths)
        assert states is not None
        return model.logits(states[:, 0]), self.read(values, topk)

    def assemble(self, projected: np.ndarray, topk: np.ndarray | None) -> np.ndarray:
        """The same as `read`, where the projections that have a layer were applied elsewhere and gave `projected`."""
        unknown = np.full((len(projected), 1), np.nan, np.float32)
        columns, start = [unknown if topk is None else -topk[:, :TOP_K].mean(1, keepdims=True)], 0
        for signal, _, centre, matrix in self.projections:
            if signal == "topk":
                columns.append((topk - centre) @ matrix)
            else:
                columns.append(projected[:, start : start + matrix.shape[1]])
                start += matrix.shape[1]
        return np.concatenate(columns, axis=1)

    def read(self, values: Mapping[Source, Tensor], topk: Tensor | None) -> Tensor:
        """[token, column], from [token, feature] values of each source and [token, 22] top-k values."""
        columns = [] if topk is None else [-topk[:, :TOP_K].mean(1, keepdim=True)]
        for source, centre, matrix in self._on_device:
            inputs = topk if source == _TOPK else values[source]
            assert inputs is not None
            columns.append((inputs.float() - centre.on(inputs.device)) @ matrix.on(inputs.device))
        if topk is None:
            columns.insert(0, torch.full_like(columns[0][:, :1], torch.nan))
        return torch.cat([column.to(columns[0].device) for column in columns], dim=1)


def _single(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, np.float32)


def last_tokens(values: Tensor, rows: int, count: int) -> Tensor:
    """A copy of each row's last tokens, from [row * token, width] values."""
    return values.unflatten(0, (rows, -1))[:, -count:].flatten(0, 1).clone()
