"""The signals that a hook reads at a module of each block: `mlp`, `neurons` and `residual`."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from probekit.models.backends import Hook
from probekit.models.model import Model
from probekit.models.signals.base import Collect, Signal
from probekit.models.signals.forward import ForwardPass, Pooled, Pooler
from probekit.models.signals.plain import PlainPass
from probekit.store.layout import Grid


class HookedSignal(Signal):
    """It has a vector for each token, which its `hooks` give."""

    is_live = True

    def capture(self, forward: ForwardPass, grid: Grid) -> Collect:
        rows = [
            {pool: slots[self.positions(trace, pool)] for pool in grid.pools}
            for trace, slots in zip(forward.traces, forward.layout.slots, strict=True)
        ]
        pooler = Pooler(forward, self.name, rows)

        def read(values: Tensor) -> None:
            forward.require(len(values) == forward.layout.size, self.name)
            pooler.add(values)

        for layer in grid.numbered_layers:
            forward.hooks += self.hooks(layer, read)
        return partial(pooler.collect, len(grid.layers))


class Activation(HookedSignal):
    """It is read at the hook point of its name."""

    is_activation = True
    checked_pools = ("tokens",)

    def layers(self, model: Model) -> list[int]:
        return model.structure.layers_with(self.name)

    def width(self, model: Model) -> int:
        return model.sizes.hidden

    def hooks(self, layer: int, read: Callable[[Tensor], None]) -> list[Hook]:
        return [Hook(layer, self.name, read)]

    def beside_plain(self, values: Pooled, plain: PlainPass) -> tuple[np.ndarray, np.ndarray]:
        return values["tokens"], plain.activations[self.name]


class Residual(Activation):
    name = "residual"


class Mlp(Activation):
    name = "mlp"
    why_absent = "not every block has one MLP"


class Neurons(Activation):
    name = "neurons"
    why_absent = "a mixture of experts has no one set of neurons, and a store holds one width"

    def width(self, model: Model) -> int:
        return model.sizes.neurons
