"""A signal that the user defines: the output of a module in each block, and perhaps a function of it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from probekit.core.errors import ProbekitError
from probekit.models.backends import Hook
from probekit.models.model import Model
from probekit.models.signals.activations import HookedSignal
from probekit.models.signals.function_digests import deep_digest, shallow_digest
from probekit.models.signals.registry import BUILT_IN, register
from probekit.store.layout import OTHER_ARRAYS
from probekit.store.migrations.identities import with_earlier
from probekit.store.settings import Settings


def register_signal(name: str, *, module: str = "", transform: Callable[[Any], Any] | None = None) -> None:
    """Add a signal: the output of `module`, a path within each block such as `self_attn`, or else of the block.

    `transform` takes a [token, width] tensor to a [token, feature] one. It must treat each row by itself, since the
    rows come from several traces.
    """
    if not re.fullmatch("[a-z][a-z0-9_]*", name) or name in (*(signal.name for signal in BUILT_IN), *OTHER_ARRAYS):
        raise ProbekitError(f"{name!r} cannot name a signal. Use a new name of lower-case letters, digits and _.")
    register(CustomSignal(name, module, transform))


@dataclass
class CustomSignal(HookedSignal):
    name: str
    module: str
    transform: Callable[[Any], Any] | None

    def layers(self, model: Model) -> list[int]:
        return model.structure.layers_with("residual")

    def width(self, model: Model) -> None:
        return None

    def check(self, model: Model) -> None:
        if model.backend_name != "hooks":
            raise ProbekitError("Your own signals are read by torch's hooks. Leave --backend out.")

    def settings(self) -> Settings:
        shallow, deep = f"{self.module or 'block'} {shallow_digest(self.transform)}", deep_digest(self.transform)
        return with_earlier(f"signal {self.name}", f"{shallow} {deep}" if deep else shallow, shallow)

    def hooks(self, layer: int, read: Callable[[Tensor], None]) -> list[Hook]:
        return [Hook(layer, self.name, lambda output: read(self._transformed(output)), self.module)]

    def _transformed(self, output: Tensor) -> Tensor:
        """The transform gets a copy, so it cannot change what the model computes."""
        if output.ndim == 3:
            rows = output.flatten(0, 1).float().clone()
            found = self.transform(rows) if self.transform else rows
            if isinstance(found, Tensor) and found.shape[:1] == rows.shape[:1]:
                return found.reshape(len(rows), -1)
        raise ProbekitError(
            f"The signal {self.name} needs a module whose output is [batch, token, width], and a transform that gives "
            "a tensor with a row for each of its rows."
        )
