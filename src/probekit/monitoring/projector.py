"""Reducing each token's signals to a short reading, on the device.

A probe is linear and a pool is a mean, so the pool of the readings is the reading of the pool.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from probekit.core.vocabulary import TOP_K
from probekit.models.attention import AttentionCall
from probekit.models.backends import Hook, sites
from probekit.models.cache import KVCache
from probekit.models.devices import PerDeviceTensor
from probekit.models.model import Model
from probekit.probing.ood import SKETCH_COLUMNS
from probekit.probing.saved import Probe
from probekit.signals.attention import read_latest

# A reading holds the confidence, and then each probe's margin followed by its sketch.
CONFIDENCE = 0
WHOLE = slice(1, 2 + SKETCH_COLUMNS)
PARTIAL = slice(WHOLE.stop, None)


class ProbeProjector:
    def __init__(self, probe: Probe | None) -> None:
        self.probe = probe
        self.layer = probe.layer if probe else None
        heads = []
        if probe:
            sketch = np.zeros((len(probe.weight), SKETCH_COLUMNS)) if probe.sketch is None else probe.sketch
            heads.append((probe.signal, probe.centre, np.column_stack([probe.weight, sketch])))
            if partial := probe.running:
                heads.append((partial.signal, partial.centre, np.column_stack([partial.weight, partial.sketch])))
        self._heads = [
            (signal, PerDeviceTensor(centre.astype(np.float32)), PerDeviceTensor(matrix.astype(np.float32)))
            for signal, centre, matrix in heads
        ]
        self.reads_attention = probe is not None and probe.signal == "attention"
        self.reads_topk = any(signal == "topk" for signal, _, _ in heads)

    def hooks(self, read: Callable[[Tensor], None]) -> list[Hook]:
        probe = self.probe
        return [Hook(self.layer or 0, probe.signal, read)] if probe and probe.signal in sites() else []

    def run(
        self, model: Model, cache: KVCache, ids: Tensor, prompt_lengths: Tensor, count: int = 1, all_layers: bool = True
    ) -> tuple[Tensor | None, Tensor | None]:
        """Run [row, token] ids after those in the cache, through all layers or up to the probe's.

        Returns any final states, and the values at the probe's layer of each row's last `count` tokens.
        """
        found: dict[str, Tensor] = {}

        def observe(call: AttentionCall) -> None:
            if self.reads_attention and call.layer == self.layer:
                latest = replace(call, query=call.query[:, :, -count:])
                found["values"] = read_latest(latest, cache.positions, prompt_lengths)

        def forward() -> None:
            with model.stopping_after(None if all_layers else self.layer or 0):
                found["states"] = model.run_cached(cache, model.embed(ids), observe)

        hooks = self.hooks(lambda values: found.update(values=values.flatten(0, -2)[-count * len(ids) :]))
        model.backend.run(forward, hooks)
        return found.get("states"), found.get("values")

    def read(self, values: Tensor | None, topk: Tensor | None) -> Tensor:
        """[token, column], from [token, feature] values at the probe's layer and [token, 22] top-k values."""
        columns = [] if topk is None else [-topk[:, :TOP_K].mean(1, keepdim=True)]
        for signal, centre, matrix in self._heads:
            source = topk if signal == "topk" else values
            assert source is not None
            columns.append((source.float() - centre.on(source.device)) @ matrix.on(source.device))
        if topk is None:
            columns.insert(0, torch.full_like(columns[0][:, :1], torch.nan))
        return torch.cat([column.to(columns[0].device) for column in columns], dim=1)
