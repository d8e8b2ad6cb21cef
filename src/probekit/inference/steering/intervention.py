"""Changing one layer's activations along a direction, at every token."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from torch import Tensor

from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import ACTIVATIONS
from probekit.inference.steering.results import Kind
from probekit.models.backends import by_token
from probekit.models.devices import PerDeviceTensor
from probekit.models.model import Model
from probekit.probes.saved import Probe


@dataclass(frozen=True, eq=False)
class Direction:
    signal: str
    layer: int
    vector: np.ndarray  # of length 1
    centre: np.ndarray  # the mean activation in training

    @classmethod
    def of(cls, probe: Probe) -> Self:
        if probe.signal not in ACTIVATIONS or probe.layer is None:
            raise ProbekitError(
                f"{probe.folder} reads {probe.signal}, which is not a vector that the model computes with. "
                f"Train a probe with --signals and any of: {', '.join(ACTIVATIONS)}."
            )
        if not (probe.weight.any() and probe.centre.any()):
            raise ProbekitError(f"{probe.folder} has weights or a mean of zero, so it has no direction. Train another.")
        return cls(probe.signal, probe.layer, _normalised(probe.weight), probe.centre)

    @property
    def unit(self) -> float:
        return float(np.linalg.norm(self.centre))

    def random(self, seed: int, number: int) -> Self:
        return replace(self, vector=_normalised(np.random.default_rng([seed, number]).normal(size=len(self.vector))))


def _normalised(vector: np.ndarray) -> np.ndarray:
    return (vector / np.linalg.norm(vector.astype(np.float64))).astype(np.float32)


@dataclass(frozen=True)
class Intervention:
    """`add` gives `x + strength * unit * d`, and `ablate` gives `x - strength * ((x - centre) @ d) * d`."""

    kind: Kind
    strength: float
    direction: Direction

    @property
    def settings(self) -> dict[str, Any]:
        own = self.direction
        where = {
            "signal": own.signal,
            "layer": own.layer,
            "direction": digest(own.vector.tolist(), own.centre.tolist()),
        }
        return {"intervention": self.kind, "strength": self.strength, **where}

    @contextmanager
    def applied(self, model: Model) -> Iterator[None]:
        """It treats all tokens alike, so it is right however they are packed, cached or computed again."""
        own, structure = self.direction, model.structure
        block, site = (
            model.network.get_submodule(structure.blocks[own.layer]),
            structure.hook_points[own.signal][own.layer],
        )
        removed = self.strength if self.kind == "ablate" else 0.0
        added = removed * float(own.centre @ own.vector) if self.kind == "ablate" else self.strength * own.unit
        vector = PerDeviceTensor(own.vector)

        def edited(offset: float, values: Any) -> Any:
            if isinstance(values, tuple | list):
                return type(values)([edited(offset, values[0]), *values[1:]])
            rows, along = by_token(values, structure).float(), vector.on(values.device)
            rows = rows + (offset - removed * (rows @ along))[:, None] * along
            return _shaped_like(rows.to(values.dtype), values, structure.streams_first)

        with ExitStack() as handles:
            for place, module in enumerate(map(block.get_submodule, site.paths)):
                edit = partial(edited, 0.0 if place else added)  # the signal is the sum over these modules
                if site.side == "input":
                    handles.enter_context(module.register_forward_pre_hook(lambda _, x, edit=edit: edit(x)))
                else:
                    handles.enter_context(module.register_forward_hook(lambda _, __, y, edit=edit: edit(y)))
            yield


def _shaped_like(rows: Tensor, values: Tensor, streams_first: bool) -> Tensor:
    if values.ndim == 4 and streams_first:
        return rows.view(values.movedim(0, 2).shape).movedim(2, 0)
    return rows.view(values.shape)
