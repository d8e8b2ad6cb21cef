"""Comparing the settings that a file records with those of another file, or of this call."""

from collections.abc import Iterable, Mapping
from typing import Any

from probekit.store.migrations.identities import upgraded

Settings = Mapping[str, Any]


def changed_settings(there: Settings, here: Settings, names: Iterable[str] | None = None) -> list[str]:
    """The names of the settings that differ, of these or of all. One that is missing counts as None."""
    old, new = upgraded(there, here), upgraded(here, there)
    compared = dict.fromkeys([*here, *there] if names is None else names)
    return [name for name in compared if old.get(name) != new.get(name)]


def differences(there: Settings, here: Settings, names: Iterable[str] | None = None) -> str:
    """The same for a message. It is empty if none differ."""
    found = []
    for name in changed_settings(there, here, names):
        old, new = there.get(name), here.get(name)
        nested = isinstance(old, dict) and isinstance(new, dict) and differences(old, new)
        found.append(f"in {name}, {nested}" if nested else f"{name} {old} there, {new} here")
    return "; ".join(found)
