"""Arrays on disk, as safetensors."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from probekit.core.errors import ProbekitError
from probekit.core.files import write_bytes


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    write_bytes(path, safetensors.numpy.save({name: np.ascontiguousarray(each) for name, each in tensors.items()}))


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load(path.read_bytes())
    except (FileNotFoundError, safetensors.SafetensorError) as error:
        raise ProbekitError(f"{path} is missing or damaged ({error}). Run `probekit probe` again.") from None
