"""How one frozen dataclass gives a command its flags, its keywords, its help and its checks."""

import inspect
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import wraps
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

from probekit.core.errors import ProbekitError

Result = TypeVar("Result")
Stage = TypeVar("Stage", bound="Options")


class Address(str):
    """A path, or an fsspec URL."""


class ModelName(str):
    """A Hub id or a folder. In Python, an option of this type also takes a loaded model."""


def option(
    help: str,
    default: Any = MISSING,
    *,
    choices: tuple[str, ...] | None = None,
    least: float | None = None,
    positional: bool = False,
    python_only: bool = False,
) -> Any:
    metadata = {"help": help, "choices": choices, "least": least, "positional": positional, "python_only": python_only}
    return field(default=default, metadata=metadata)


def flag(item: Field[Any]) -> str:
    return item.name if item.metadata["positional"] else "--" + item.name.replace("_", "-")


def shape(item: Field[Any]) -> tuple[type, bool]:
    """The type of the option's values, and whether it takes several."""
    kind: Any = item.type
    if isinstance(kind, UnionType):
        (kind,) = set(get_args(kind)) - {NoneType}
    return (get_args(kind)[0], True) if get_origin(kind) is tuple else (kind, False)


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if value is None and item.default is None:
                continue
            kind, several = shape(item)
            if several:
                listed = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
                value = tuple(dict.fromkeys(_checked(item, kind, each) for each in listed))
                if not value and item.default != ():
                    raise ProbekitError(f"{flag(item)} needs at least one value.")
            else:
                value = _checked(item, kind, value)
            object.__setattr__(self, item.name, value)

    def for_stage(self, stage: type[Stage], **values: Any) -> Stage:
        """Another command's options, with the values that the two share."""
        shared = {item.name: getattr(self, item.name) for item in fields(stage) if hasattr(self, item.name)}
        return stage(**shared | values)


def _checked(item: Field[Any], kind: type, value: Any) -> Any:
    if kind is object or (kind is ModelName and not isinstance(value, str | os.PathLike)):
        return value
    if kind in (Address, ModelName, str, Path) and (isinstance(value, os.PathLike) or hasattr(value, "protocol")):
        value = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if kind is Path and "://" in str(value):
        raise ProbekitError(f"{flag(item)} takes a local path, not {value}. Only stores can be at a URL.")
    kind = str if kind in (Address, ModelName) else kind
    accepted = {int: Integral, float: Real, Path: str}.get(kind, kind)
    if not isinstance(value, accepted) or (isinstance(value, float) and not math.isfinite(value)):
        raise ProbekitError(f"{flag(item)} takes a value of type {kind.__name__}, not {value!r:.60}.")
    choices, least = item.metadata["choices"], item.metadata["least"]
    if choices and value not in choices:
        raise ProbekitError(f"{flag(item)} has no choice {value!r}. Pick from: {', '.join(choices)}.")
    if least is not None and value < least:
        raise ProbekitError(f"{flag(item)} must be at least {least}, not {value}.")
    return Path(str(value)).expanduser() if kind is Path else kind(value)


def command(options: type[Stage]) -> Callable[[Callable[[Stage], Result]], Callable[..., Result]]:
    """Turn a function of an options object into one that takes the options as arguments."""
    parameters = [
        inspect.Parameter(
            item.name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD if item.metadata["positional"] else inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if item.default is MISSING else item.default,
        )
        for item in fields(options)
    ]
    signature = inspect.Signature(sorted(parameters, key=lambda p: (p.kind, p.default is not p.empty)))
    listing = "\n".join(f"    {item.name}: {item.metadata['help']}" for item in fields(options))

    def decorate(function: Callable[[Stage], Result]) -> Callable[..., Result]:
        @wraps(function)
        def public(*arguments: Any, **keywords: Any) -> Result:
            return function(options(**signature.bind(*arguments, **keywords).arguments))

        public.__signature__ = signature  # type: ignore[attr-defined]
        public.__doc__ = f"{inspect.getdoc(function)}\n\nOptions:\n{listing}"
        return public

    return decorate
