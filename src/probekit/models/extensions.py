"""Architectures that a user adds, and the file of calls that adds those and signals."""

import os
import runpy
from functools import cache
from pathlib import Path

from probekit.core.errors import ProbekitError
from probekit.models.architectures import Architecture

PLUGIN = "PROBEKIT_PLUGIN"
_ARCHITECTURES: dict[str, Architecture] = {}


def register_architecture(
    model_type: str, *, blocks: str = "layers", mlp: str = "mlp", down_projection: str | None = "mlp.down_proj"
) -> None:
    """Say where a transformers `model_type` keeps its parts, in place of those that probekit finds by itself.

    `blocks` is a path from the decoder, and the others are paths from a block. With experts, `down_projection` is None.
    """
    _ARCHITECTURES[model_type] = Architecture(blocks, mlp, down_projection)


def registered_architecture(model_type: str) -> Architecture | None:
    run_plugin()
    return _ARCHITECTURES.get(model_type)


def run_plugin() -> None:
    if path := os.environ.get(PLUGIN):
        _run_once(path)


@cache
def _run_once(path: str) -> None:
    if not Path(path).expanduser().is_file():
        raise ProbekitError(f"{PLUGIN} names {path}, which is no file. Correct it, or unset it.")
    runpy.run_path(str(Path(path).expanduser()))
