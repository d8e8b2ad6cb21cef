"""Reducing each token's signals to a short reading, on the device.

A probe is linear and a pool is a mean, so the pool of the readings is the reading of the pool.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from probekit.core.vocabulary import CHOSEN_COLUMN, ENTROPY_COLUMN, TOP_K
from probekit.models.attention import AttentionRows
from probekit.models.backends import Hook, sites
from probekit.models.devices import PerDeviceTensor
from probekit.models.logits import summarise_logits
from probekit.models.model import Model
from probekit.models.runner import Cache
from probekit.models.signals.attention import read_latest
from probekit.probes.ood import SKETCH_COLUMNS
from probekit.probes.saved import Probe
from probekit.probes.stack import Stack

# A reading holds the confidence, and then each probe's margin followed by its sketch. A stack adds the token's
# log-probability and entropy, and its members' margins.
CONFIDENCE = 0
WHOLE = slice(1, 2 + SKETCH_COLUMNS)
PARTIAL = slice(WHOLE.stop, WHOLE.stop + 1 + SKETCH_COLUMNS)
Site = tuple[str, int | None]  # a signal and its layer
_TOPK: Site = ("topk", None)


class Head(NamedTuple):
    """Its columns of a reading are `(values - centre) @ matrix`."""

    site: Site
    centre: np.ndarray
    matrix: np.ndarray


class ProbeProjector:
    def __init__(self, probe: Probe | None) -> None:
        self.probe = probe
        heads: list[tuple[Site, np.ndarray, np.ndarray]] = []  # what each reads, its centre, and its matrix
        if probe:
            sketch = np.zeros((len(probe.weight), SKETCH_COLUMNS)) if probe.sketch is None else probe.sketch
            heads.append(((probe.signal, probe.layer), probe.centre, np.column_stack([probe.weight, sketch])))
        if probe and (running := probe.running):
            heads.append(
                ((running.signal, running.layer), running.centre, np.column_stack([running.weight, running.sketch]))
            )
        if stack := probe and probe.stack:
            if stack.reads_tokens:
                heads.append((_TOPK, np.zeros(TOP_K + 2), np.eye(TOP_K + 2)[:, [CHOSEN_COLUMN, ENTROPY_COLUMN]]))
            heads += [(member.feature[:2], member.centre, member.weight[:, None]) for member in stack.members]
        self.heads = [Head(site, _single(centre), _single(matrix)) for site, centre, matrix in heads]
        self._heads = [(site, PerDeviceTensor(centre), PerDeviceTensor(matrix)) for site, centre, matrix in self.heads]
        self._sites = dict.fromkeys(site for site, _, _ in heads)
        self.layer = max((layer for _, layer in self._sites if layer is not None), default=None)  # the deepest
        self.attention_layers = [layer or 0 for signal, layer in self._sites if signal == "attention"]
        self.reads_topk = _TOPK in self._sites

    def hooks(self, read: Callable[[Site, Tensor], None]) -> list[Hook]:
        return [Hook(site[1] or 0, site[0], partial(read, site)) for site in self._sites if site[0] in sites()]

    def run(
        self, model: Model, cache: Cache, ids: Tensor, prompt_lengths: Tensor, count: int = 1, all_layers: bool = True
    ) -> tuple[Tensor | None, dict[Site, Tensor]]:
        """Run [row, token] ids after those in the cache, through all layers or up to the probe's deepest.

        Returns any final states, and the values that the probe reads of each row's last `count` tokens.
        """
        states, found = list[Tensor](), dict[Site, Tensor]()

        def keep(site: Site, values: Tensor) -> None:
            found[site] = last_tokens(values, len(ids), count)

        def observe(call: AttentionRows) -> None:
            if call.layer in self.attention_layers:  # rows that joined late come in a call of their own
                earlier = [found[site]] if (site := ("attention", call.layer)) in found else []
                start = sum(map(len, earlier)) // count
                rows = slice(start, start + call.shape[0])
                found[site] = torch.cat(
                    [*earlier, read_latest(call, count, cache.positions[rows], prompt_lengths[rows])]
                )

        def forward() -> None:
            # A model's own cache must see every layer.
            with model.stopping_after(None if all_layers or model.runner.name == "stock" else self.layer or 0):
                states.append(model.runner.extend(cache, ids, observe if self.attention_layers else None))

        model.backend.run(forward, self.hooks(keep))
        return states[0] if all_layers else None, found

    def step(
        self, model: Model, cache: Cache, logits: Tensor, tokens: Tensor, prompt_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Given the model, it is a batch's `Observer`."""
        topk, _ = summarise_logits(logits, tokens)
        states, values = self.run(model, cache, tokens[:, None], prompt_lengths)
        assert states is not None
        return model.logits(states[:, 0]), self.read(values, topk)

    def assemble(self, projected: np.ndarray, topk: np.ndarray | None) -> np.ndarray:
        """The same as `read`, where the heads that have a layer were applied elsewhere and gave `projected`."""
        unknown = np.full((len(projected), 1), np.nan, np.float32)
        columns, start = [unknown if topk is None else -topk[:, :TOP_K].mean(1, keepdims=True)], 0
        for site, centre, matrix in self.heads:
            if site == _TOPK:
                columns.append((topk - centre) @ matrix)
            else:
                columns.append(projected[:, start : start + matrix.shape[1]])
                start += matrix.shape[1]
        return np.concatenate(columns, axis=1)

    def read(self, values: Mapping[Site, Tensor], topk: Tensor | None) -> Tensor:
        """[token, column], from [token, feature] values at each site and [token, 22] top-k values."""
        columns = [] if topk is None else [-topk[:, :TOP_K].mean(1, keepdim=True)]
        for site, centre, matrix in self._heads:
            source = topk if site == _TOPK else values[site]
            assert source is not None
            columns.append((source.float() - centre.on(source.device)) @ matrix.on(source.device))
        if topk is None:
            columns.insert(0, torch.full_like(columns[0][:, :1], torch.nan))
        return torch.cat([column.to(columns[0].device) for column in columns], dim=1)


def _single(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, np.float32)


def last_tokens(values: Tensor, rows: int, count: int) -> Tensor:
    """A copy of each row's last tokens, from [row * token, width] values."""
    return values.unflatten(0, (rows, -1))[:, -count:].flatten(0, 1).clone()


def stack_readings(readings: np.ndarray, stack: Stack) -> tuple[np.ndarray, np.ndarray]:
    """The [token, 3] `token_values`, which mean nothing unless it reads them, and the [token, member] margins."""
    start = readings.shape[1] - len(stack.members)
    return readings[:, [CONFIDENCE, start - 2, start - 1]], readings[:, start:]
