"""The one exception that means "the input needs changing", as opposed to a fault in probekit."""

import shlex
import sys
from importlib.metadata import requires

from probekit.core.spelling import spelled


class ProbekitError(ValueError):
    """A mistake that the user can mend. Its message names the cause and says what to do next."""

    def __str__(self) -> str:
        return spelled(super().__str__())


def missing_extra(purpose: str, extra: str) -> ProbekitError:
    """It names the extra's own packages, since the probekit that pip would find by name is another project."""
    listed = (line.partition(";") for line in requires("probekit") or ())
    needs = [need.strip() for need, _, marker in listed if marker.replace('"', "'").strip() == f"extra == '{extra}'"]
    command = shlex.join([sys.executable, "-m", "pip", "install", *needs])
    return ProbekitError(f"{purpose} needs the packages of the extra probekit[{extra}]. Install them with: {command}")
