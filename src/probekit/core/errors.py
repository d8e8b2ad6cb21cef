"""The one exception that means "the input needs changing", as opposed to a fault in probekit."""

import shlex
import sys
from collections.abc import Iterable, Mapping
from importlib.metadata import requires
from typing import Any

from probekit.core.digests import same_setting


class ProbekitError(ValueError):
    """A mistake that the user can mend. Its message names the cause and says what to do next."""


def missing_extra(purpose: str, extra: str) -> ProbekitError:
    """It names the extra's own packages, since the probekit that pip would find by name is another project."""
    listed = (line.partition(";") for line in requires("probekit") or ())
    needs = [need.strip() for need, _, marker in listed if marker.replace('"', "'").strip() == f"extra == '{extra}'"]
    command = shlex.join([sys.executable, "-m", "pip", "install", *needs])
    return ProbekitError(f"{purpose} needs the packages of the extra probekit[{extra}]. Install them with: {command}")


def differences(there: Mapping[str, Any], here: Mapping[str, Any], names: Iterable[str] | None = None) -> str:
    """The settings that differ, of these or of all, for a message. It is empty if none do."""
    found = []
    for name in dict.fromkeys([*here, *there] if names is None else names):
        old, new = there.get(name), here.get(name)
        if same_setting(name, there, here):
            continue
        nested = isinstance(old, dict) and isinstance(new, dict) and differences(old, new)
        found.append(f"in {name}, {nested}" if nested else f"{name} {old} there, {new} here")
    return "; ".join(found)
