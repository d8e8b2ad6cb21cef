"""Digests that version 0.1.0 made another way: of weights, of a config, of a user's signal and of a probe.

An old digest cannot be turned into today's. So where the two differ, a record holds both, and that lets it be compared
with a record which holds only the old one.
"""

from collections.abc import Mapping
from typing import Any

_EARLIER = "earlier "  # begins the name of a setting that holds the old digest


def with_earlier(name: str, current: Any, earlier: Any) -> dict[str, Any]:
    """The settings by which a record names one thing, such as a model's weights."""
    return {name: current} if earlier == current else {name: current, _EARLIER + name: earlier}


def upgraded(settings: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` with today's digests only. Where it has just an old one, `other` may know what that is today."""
    result = {name: value for name, value in settings.items() if not name.startswith(_EARLIER)}
    for name, value in result.items():
        earlier = _EARLIER + name
        if earlier in other and earlier not in settings and other[earlier] == value:
            result[name] = other[name]
    return result


def merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of two records that agree. An old digest never takes the place of today's."""
    return {**first, **{name: value for name, value in second.items() if _EARLIER + name not in first}}


def without(settings: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name.removeprefix(_EARLIER) not in names}
