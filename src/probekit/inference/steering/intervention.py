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
from probekit.models.signals.registry import signal_named
from probekit.probes.heads.base import Direction


@dataclass(frozen=True, eq=False)
class Steering:
    """`add` gives `x + strength * unit * d`, and `ablate` gives `x - strength * ((x - centre) @ d) * d`."""

    signal: str
    layer: int
    vector: np.ndarray  # d, of length 1
    centre: np.ndarray  # the mean activation in training
    kind: Kind = "add"
    strength: float = 0.0

    @classmethod
    def along(cls, direction: Direction, probe: object) -> Self:
        """At strength 0."""
        (signal, layer, _), centre, weight, _ = direction
        if not signal_named(signal).is_activation or layer is None:
            raise ProbekitError(
                f"{probe} reads {signal}, which is not a vector that the model computes with. "
                f"Train a probe with --signals and any of: {', '.join(ACTIVATIONS)}."
            )
        if not (weight.any() and centre.any()):
            raise ProbekitError(f"{probe} has weights or a mean of zero, so it has no direction. Train another.")
        return cls(signal, layer, _normalised(weight), centre)

    def at_random(self, seed: int, number: int) -> Self:
        return replace(self, vector=_normalised(np.random.default_rng([seed, number]).normal(size=len(self.vector))))

    @property
    def name(self) -> str:
        return f"{self.kind}{self.strength:+}".removesuffix(".0")

    @property
    def unit(self) -> float:
        return float(np.linalg.norm(self.centre))

    @property
    def settings(self) -> dict[str, Any]:
        direction = digest(self.vector.tolist(), self.centre.tolist())
        where = {"signal": self.signal, "layer": self.layer, "direction": direction}
        return {"intervention": self.kind, "strength": self.strength, **where}

    @contextmanager
    def applied(self, model: Model) -> Iterator[None]:
        """It treats all tokens alike, so it is right however they are packed, cached or computed again."""
        structure, vector = model.structure, PerDeviceTensor(self.vector)
        block = model.network.get_submodule(structure.blocks[self.layer])
        point = structure.hook_points[self.signal][self.layer]
        removed = self.strength if self.kind == "ablate" else 0.0
        added = removed * float(self.centre @ self.vector) if self.kind == "ablate" else self.strength * self.unit

        def edited(offset: float, values: Any) -> Any:
            if isinstance(values, tuple | list):
                return type(values)([edited(offset, values[0]), *values[1:]])
            rows, along = by_token(values, structure).float(), vector.on(values.device)
            rows = rows + (offset - removed * (rows @ along))[:, None] * along
            return _shaped_like(rows.to(values.dtype), values, structure.streams_first)

        with ExitStack() as handles:
            for place, module in enumerate(map(block.get_submodule, point.paths)):
                edit = partial(edited, 0.0 if place else added)  # the signal is the sum over these modules
                if point.side == "input":
                    handles.enter_context(module.register_forward_pre_hook(lambda _, x, edit=edit: edit(x)))
                else:
                    handles.enter_context(module.register_forward_hook(lambda _, __, y, edit=edit: edit(y)))
            yield


def _normalised(vector: np.ndarray) -> np.ndarray:
    return (vector / np.linalg.norm(vector.astype(np.float64))).astype(np.float32)


def _shaped_like(rows: Tensor, values: Tensor, streams_first: bool) -> Tensor:
    if values.ndim == 4 and streams_first:
        return rows.view(values.movedim(0, 2).shape).movedim(2, 0)
    return rows.view(values.shape)
