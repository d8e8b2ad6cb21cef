"""Reducing per-token values to pools, on the device that holds them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from probekit.core.vocabulary import VECTOR_POOLS
from probekit.models.devices import PerDeviceTensor


class Pooler:
    """Each output row is the mean of a bag of input rows. A sequence pool has one bag for each token."""

    def __init__(self, rows: Sequence[Mapping[str, np.ndarray]]) -> None:
        """`rows` gives, for each trace and pool, the input rows that the pool covers."""
        self._outputs: list[dict[str, slice]] = []
        sizes: list[int] = []
        for trace in rows:
            self._outputs.append({})
            for pool, covered in trace.items():
                bags = [len(covered)] if pool in VECTOR_POOLS else [1] * len(covered)
                self._outputs[-1][pool] = slice(len(sizes), len(sizes) + len(bags))
                sizes += bags
        self._empty = np.array(sizes) == 0
        self._rows = PerDeviceTensor(np.concatenate([covered for trace in rows for covered in trace.values()]))
        self._offsets = PerDeviceTensor(np.cumsum([0, *sizes])[:-1])

    def __call__(self, values: Tensor) -> Tensor:
        """[bag, column] float32 means of [row, column] values."""
        if self._empty.all():
            return values.new_zeros(len(self._empty), values.shape[1]).float()
        device = values.device
        return F.embedding_bag(self._rows.on(device), values.float(), self._offsets.on(device), mode="mean")

    def split(self, pooled: np.ndarray) -> list[dict[str, np.ndarray]]:
        """From [layer, bag, column] to each trace's pools, as [layer, row, column]. An empty span is NaN."""
        pooled[:, self._empty] = np.nan
        return [{pool: pooled[:, bags] for pool, bags in trace.items()} for trace in self._outputs]
