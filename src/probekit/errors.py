"""The one exception that means "the input needs changing", as opposed to a fault in probekit."""

from collections.abc import Mapping
from typing import Any


class ProbekitError(ValueError):
    """A mistake that the user can mend. Its message names the cause and says what to do next."""


def missing_extra(purpose: str, extra: str) -> ProbekitError:
    return ProbekitError(
        f"{purpose} needs probekit's '{extra}' extra. In your clone of probekit, run: pip install '.[{extra}]'"
    )


def differences(there: Mapping[str, Any], here: Mapping[str, Any]) -> str:
    """The settings that differ, for a message. It is empty if none do."""
    found = []
    for name in dict.fromkeys([*here, *there]):
        old, new = there.get(name), here.get(name)
        if old != new and isinstance(old, dict) and isinstance(new, dict):
            found.append(f"in {name}, {differences(old, new)}")
        elif old != new:
            found.append(f"{name} {old} there, {new} here")
    return "; ".join(found)
