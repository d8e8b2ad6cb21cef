"""Digests of a user's function, which are the same in every process. Stores hold them, so they must never change."""

import dis
import hashlib
import inspect
from collections.abc import Iterator
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
import torch

from probekit.core.digests import digest

_DEPTH = 3


def shallow_digest(function: Any) -> str:
    """Of its source, and the numbers, text and tensors that it holds on to."""
    return digest(_described(function, _DEPTH))


def deep_digest(function: Any) -> str | None:
    """Of all that the shallow one does not reach, if there is any."""
    deeper = list(_held(function, _DEPTH, {}))
    return digest(*deeper) if deeper else None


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
        if _source(value) is None:
            yield _bytecode(value.__code__)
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


def _source(function: Any) -> str | None:
    try:
        return inspect.getsource(function).strip()
    except OSError:  # it was typed at a prompt
        return None


def _bytecode(code: CodeType) -> str:
    def constant(value: object) -> object:
        if isinstance(value, CodeType):
            return _bytecode(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    return digest(code.co_code.hex(), code.co_names, *map(constant, code.co_consts))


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
        code = _source(value) or code
    return code, [_described(each, depth - 1) for each in (held.values() if isinstance(held, dict) else held)]
