"""Options: frozen dataclasses that hold each option's help, default and checks once.

A job's options are composed of the groups that the packages below it own. Flags and keywords are flat, so each value
goes to every field of its name, however deep.
"""

import math
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ClassVar, Self, dataclass_transform, get_args, get_origin

from probekit.core.errors import ProbekitError
from probekit.core.spelling import CHOICES, SWITCHES


class Address(str):
    """A store's path, or its fsspec URL."""


def option(
    help: str,
    default: Any = MISSING,
    *,
    choices: Collection[str] | None = None,
    least: float | None = None,
    share: bool = False,
    positional: bool = False,
) -> Any:
    """A `share` is above 0 and at most 1.

    The field's type says the rest. A tuple takes several values, and `Any` is for Python alone. In `Path | X`,
    anything but a path becomes an `X`.
    """
    metadata = {"help": help, "choices": choices, "least": least, "share": share, "positional": positional}
    return field(default=default, metadata=metadata)


def seed_option() -> Any:
    return option("seed of every random choice", 0, least=0)


def same_as(owner: type["Options"], name: str) -> Any:
    """One option of another group, where the rest of that group does not apply."""
    item = owner.flat_fields()[name]
    return field(default=item.default, metadata=item.metadata)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Options:
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)
        for item in (item for item in fields(cls) if not _group(item)):
            CHOICES.setdefault(item.name, set()).update(item.metadata["choices"] or ())
            SWITCHES.update([item.name] * (item.type is bool))

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if not _group(item) and not (value is None and item.default is None):
                object.__setattr__(self, item.name, _checked(item, value))
        self.check()

    def check(self) -> None:
        """Refuse options that do not go together."""

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        values = {item.name: keywords[item.name] for item in fields(cls) if item.name in keywords}
        return cls(**values | {item.name: group.of(keywords) for item in fields(cls) if (group := _group(item))})

    @classmethod
    def flat_fields(cls) -> dict[str, Field[Any]]:
        found: dict[str, Field[Any]] = {}
        for item in fields(cls):
            found |= group.flat_fields() if (group := _group(item)) else {item.name: item}
        return found

    def keywords(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in vars(self).items():
            found |= value.keywords() if isinstance(value, Options) else {name: value}
        return found

    def recorded(self, names: Iterable[str]) -> dict[str, Any]:
        """These options for a JSON file. A path, or an object in its place, is given by its name."""
        given, plain = self.keywords(), int | float | str | tuple | None
        return {name: given[name] if isinstance(given[name], plain) else str(given[name]) for name in names}


def flag(item: Field[Any]) -> str:
    return item.name if item.metadata["positional"] else "--" + item.name.replace("_", "-")


def described(item: Field[Any]) -> str:
    """Its help, with its choices and its default."""
    text, choices, default = item.metadata["help"], item.metadata["choices"], item.default
    if choices:
        text += f" [{' | '.join(choices)}]"
    if default not in (MISSING, None, ()) and item.type is not bool:
        text += f" (default: {' '.join(map(str, default)) if isinstance(default, tuple) else default})"
    return text


def value_types(item: Field[Any]) -> tuple[list[Any], bool]:
    """The types of the option's values, and whether it takes several."""
    kinds = _members(item.type)
    return (_members(get_args(kinds[0])[0]), True) if get_origin(kinds[0]) is tuple else (kinds, False)


def _members(kind: Any) -> list[Any]:
    return [each for each in get_args(kind) if each is not NoneType] if isinstance(kind, UnionType) else [kind]


def _group(item: Field[Any]) -> type[Options] | None:
    return item.type if isinstance(item.type, type) and issubclass(item.type, Options) else None


def _checked(item: Field[Any], value: Any) -> Any:
    kinds, several = value_types(item)
    if not several:
        return _converted(item, value, *kinds)
    listed = list(value) if isinstance(value, Iterable) and not _is_one(value) else [value]
    if isinstance(value, dict) and len(kinds) > 1:  # a row in place of a table, which its type refuses
        return (_converted(item, value, *kinds),)
    if listed and isinstance(listed[0], Mapping) and not _is_one(listed[0]):  # the rows of one table
        listed = [listed]
    if not listed and item.default != ():
        raise ProbekitError(f"{flag(item)} needs at least one value.")
    return tuple(dict.fromkeys(_converted(item, each, *kinds) for each in listed))


def _is_one(value: Any) -> bool:
    """Results and DataFrames can be iterated over, but each is one value."""
    return isinstance(value, str | os.PathLike) or hasattr(value, "columns")


def _converted(item: Field[Any], value: Any, kind: Any, other: Any = None) -> Any:
    if kind is Any or (kind is Address and getattr(value, "storage_options", None)):  # its text would lack those
        return value
    if kind in (Address, str, Path) and (isinstance(value, os.PathLike) or hasattr(value, "protocol")):
        value = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if other and not isinstance(value, str):
        return value if other is Any or isinstance(value, other) else other(item.name, value)
    if kind is Path and "://" in str(value):
        if other is Any:  # a probe
            return value
        raise ProbekitError(f"{flag(item)} takes a local path, not {value}. Only stores can be at a URL, and probes.")
    kind = str if kind is Address else kind
    accepted = {int: Integral, float: Real, Path: str}.get(kind, kind)
    if not isinstance(value, accepted) or (isinstance(value, float) and not math.isfinite(value)):
        raise ProbekitError(f"{flag(item)} takes a value of type {kind.__name__}, not {value!r:.60}.")
    choices, least = item.metadata["choices"], item.metadata["least"]
    if choices and value not in choices:
        raise ProbekitError(f"{flag(item)} has no choice {value!r}. Pick from: {', '.join(choices)}.")
    if least is not None and value < least:
        raise ProbekitError(f"{flag(item)} must be at least {least}, not {value}.")
    if item.metadata["share"] and not 0 < value <= 1:
        raise ProbekitError(f"{flag(item)} must be above 0 and at most 1, not {value}.")
    return Path(value).expanduser() if kind is Path else kind(value)
