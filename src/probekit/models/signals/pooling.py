"""Pooling each layer's values on the device, before the next layer runs."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from probekit.core.vocabulary import VECTOR_POOLS
from probekit.models.devices import PerDeviceTensor
from probekit.models.signals.forward import ForwardPass

Pooled = dict[str | None, np.ndarray]  # one trace's values of one signal, by pool: [layer, row, column]


class Pooler:
    """Each output row is the mean of a bag of input rows. A sequence pool has one bag for each token."""

    def __init__(self, forward: ForwardPass, signal: str, rows: Sequence[Mapping[str | None, np.ndarray]]) -> None:
        """`rows` gives, for each trace and pool, the input rows that the pool covers."""
        self._forward, self._signal = forward, signal
        self._layers: list[Tensor] = []  # [bag, column] each
        self._bags: list[dict[str | None, slice]] = []
        sizes: list[int] = []
        for trace in rows:
            self._bags.append({})
            for pool, covered in trace.items():
                bags = [len(covered)] if pool in (None, *VECTOR_POOLS) else [1] * len(covered)
                self._bags[-1][pool] = slice(len(sizes), len(sizes) + len(bags))
                sizes += bags
        self._empty = np.array(sizes) == 0
        in_order = [covered for trace in rows for covered in trace.values()]
        self._rows = PerDeviceTensor(np.concatenate([np.empty(0, np.int64), *in_order]))
        self._offsets = PerDeviceTensor(np.cumsum([0, *sizes])[:-1])

    def add(self, values: Tensor) -> None:
        """Pool the next layer's [row, column] values."""
        if self._empty.all():
            means = values.new_zeros(len(self._empty), values.shape[1]).float()
        else:
            rows, offsets = self._rows.on(values.device), self._offsets.on(values.device)
            means = F.embedding_bag(rows, values.float(), offsets, mode="mean")
        self._layers.append(self._forward.to_host(means))

    def collect(self, layers: int = 1) -> list[Pooled]:
        """Each trace's pools. An empty span is NaN."""
        shapes = [layer.shape for layer in self._layers]
        self._forward.require(len(shapes) == layers and len(set(shapes)) == 1, self._signal)
        pooled = np.stack([layer.numpy() for layer in self._layers])
        self._layers.clear()
        pooled[:, self._empty] = np.nan
        return [{pool: pooled[:, bags] for pool, bags in trace.items()} for trace in self._bags]
