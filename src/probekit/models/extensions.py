"""Signals and architectures that a user adds."""

import dis
import hashlib
import inspect
import os
import re
import runpy
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
import torch

from probekit.core.digests import Identity, digest
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import SIGNALS, UNLAYERED
from probekit.models.architectures import Architecture

PLUGIN = "PROBEKIT_PLUGIN"


@dataclass(frozen=True)
class CustomSignal:
    module: str
    transform: Callable[[Any], Any] | None

    @property
    def definition(self) -> Identity[str]:
        """A store keeps this, so that values from two definitions are never mixed."""
        shallow = f"{self.module or 'block'} {digest(_described(self.transform, depth=3))}"
        deeper = list(_held(self.transform, 3, {}))
        return Identity(f"{shallow} {digest(*deeper)}" if deeper else shallow, shallow)


def _held(value: Any, depth: int, seen: dict[int, object]) -> Iterator[object]:
    """What `_described` does not reach, such as a module's weights. Past its reach, `depth` is negative."""
    if value is None or isinstance(value, int | float | str | torch.Tensor | np.ndarray):
        if depth < 0:
            yield _tensor_digest(value) if isinstance(value, torch.Tensor | np.ndarray) else value
        return
    if inspect.ismodule(value) or inspect.isclass(value) or id(value) in seen:
        return
    seen[id(value)] = value
    inner: list[Any]
    if isinstance(value, torch.nn.Module):
        settings = {name: each for name, each in vars(value).items() if not name.startswith("_")}
        inner, depth = [type(value).__name__, settings, value._parameters, value._buffers, value._modules], 0
    elif inspect.ismethod(value) or inspect.isbuiltin(value):
        inner, depth = [value.__self__], 0
    elif isinstance(value, partial):
        inner = [value.func, value.args, value.keywords]
    elif inspect.isfunction(value):
        if "site-packages" in value.__code__.co_filename:  # a library's globals differ between processes
            yield from _held(getattr(value, "__wrapped__", None) or (), -1, seen)
            return
        direct = _variables(value)
        for name in sorted(_global_names(value.__code__) & value.__globals__.keys() - direct.keys()):
            yield from _held(value.__globals__[name], -1, seen)
        yield from (each for held in (value.__kwdefaults__ or {}).values() for each in _held(held, -1, seen))
        inner = [*sorted(direct.items()), value.__defaults__]
    elif isinstance(value, list | tuple | dict):
        inner = list(value.values() if isinstance(value, dict) else value)
    else:
        inner = [each for name, each in getattr(value, "__dict__", {}).items() if not name.startswith("__")]
    for each in inner:
        yield from _held(each, depth - 1, seen)


def _variables(function: Any) -> dict[str, Any]:
    names = inspect.getclosurevars(function)
    return {**names.globals, **names.nonlocals}


def _global_names(code: CodeType) -> set[str]:
    """With those of the comprehensions and functions inside it."""
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return own.union(*(_global_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _tensor_digest(value: torch.Tensor | np.ndarray) -> str:
    tensor = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy() if torch.is_tensor(value) else value
    return hashlib.sha256(np.ascontiguousarray(tensor).data).hexdigest()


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
        held = [*sorted(_variables(value).items()), value.__defaults__]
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
    """Say where a transformers `model_type` keeps its parts, in place of those that probekit finds by itself.

    `blocks` is a path from the decoder, and the others are paths from a block. With experts, `down_projection` is None.
    """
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
    found = (custom_signals()[name].definition.settings(f"signal {name}") for name in sorted(own))
    return {name: value for settings in found for name, value in settings.items()}


def registered_architecture(model_type: str) -> Architecture | None:
    _run_plugin(os.environ.get(PLUGIN, ""))
    return _ARCHITECTURES.get(model_type)


@cache
def _run_plugin(path: str) -> None:
    if path and not Path(path).expanduser().is_file():
        raise ProbekitError(f"{PLUGIN} names {path}, which is no file. Correct it, or unset it.")
    if path:
        runpy.run_path(str(Path(path).expanduser()))
