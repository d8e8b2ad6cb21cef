"""Signals and architectures that a user adds."""

import inspect
import os
import re
import runpy
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import SIGNALS, UNLAYERED
from probekit.models.architectures import ARCHITECTURES, Architecture

PLUGIN = "PROBEKIT_PLUGIN"


@dataclass(frozen=True)
class CustomSignal:
    module: str
    transform: Callable[[Any], Any] | None

    @property
    def definition(self) -> str:
        """A store keeps this, so that values from two definitions are never mixed."""
        return f"{self.module or 'block'} {digest(_described(self.transform, depth=3))}"


def _described(value: Any, depth: int) -> object:
    """Its source, with the numbers, text and tensors that it holds on to; the same in every process."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        return digest(torch.as_tensor(value).detach().cpu().double().numpy().tobytes().hex())
    if depth == 0 or inspect.ismodule(value):
        return None
    held: Any = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", {})
    code = getattr(value, "__name__", type(value).__name__)
    if isinstance(value, partial):
        held = [value.func, value.args, value.keywords]
    elif inspect.isfunction(value):
        names = inspect.getclosurevars(value)
        held = [*sorted({**names.globals, **names.nonlocals}.items()), value.__defaults__]
        with suppress(OSError):  # it was typed at a prompt
            code = inspect.getsource(value).strip()
    return code, [_described(each, depth - 1) for each in (held.values() if isinstance(held, dict) else held)]


_SIGNALS: dict[str, CustomSignal] = {}
_ARCHITECTURES: dict[str, Architecture] = {}


def register_signal(name: str, *, module: str = "", transform: Callable[[Any], Any] | None = None) -> None:
    """Add a signal: the output of `module`, a path within each block such as `self_attn`, or else of the block.

    `transform` takes a [token, width] tensor to a [token, feature] one. It must treat each row by itself, since the
    rows come from several traces.
    """
    if not re.fullmatch("[a-z][a-z0-9_]*", name) or name in (*SIGNALS, *UNLAYERED):
        raise ProbekitError(f"{name!r} cannot name a signal. Use a new name of lower-case letters, digits and _.")
    _SIGNALS[name] = CustomSignal(module, transform)


def register_architecture(
    model_type: str, *, blocks: str = "layers", mlp: str = "mlp", down_projection: str | None = "mlp.down_proj"
) -> None:
    """Add a transformers `model_type`, by where it keeps its parts. It is checked against plain attention on loading.

    `blocks` is a path from the decoder, and the others are paths from a block. With experts, `down_projection` is None.
    """
    if model_type in ARCHITECTURES:
        raise ProbekitError(f"probekit already knows {model_type!r}. Leave the registration out.")
    _ARCHITECTURES[model_type] = Architecture(blocks, mlp, down_projection)


def custom_signals() -> dict[str, CustomSignal]:
    _run_plugin(os.environ.get(PLUGIN, ""))
    return _SIGNALS


def definitions(signals: Iterable[str]) -> dict[str, str]:
    """Those of the user's own among these signals, as settings of a store or a probe."""
    if unknown := sorted((own := set(signals).difference(SIGNALS)) - custom_signals().keys()):
        raise ProbekitError(
            f"The signals have no choice {unknown[0]!r}. Pick from: {', '.join([*SIGNALS, *custom_signals()])}; "
            f"or register it, in Python or in the file that {PLUGIN} names."
        )
    return {f"signal {name}": custom_signals()[name].definition for name in sorted(own)}


def architecture_of(model_type: str, name: str) -> Architecture:
    _run_plugin(os.environ.get(PLUGIN, ""))
    if model_type not in (known := ARCHITECTURES | _ARCHITECTURES):
        raise ProbekitError(
            f"{name} is a '{model_type}' model, whose signals probekit cannot read. Choose a model of one of these "
            f"types: {', '.join(known)}; or add this one with probekit.register_architecture."
        )
    return known[model_type]


@cache
def _run_plugin(path: str) -> None:
    if path and not Path(path).expanduser().is_file():
        raise ProbekitError(f"{PLUGIN} names {path}, which is no file. Correct it, or unset it.")
    if path:
        runpy.run_path(str(Path(path).expanduser()))
