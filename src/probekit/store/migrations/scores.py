"""How version 0.1.0 named the probe that scored a sample."""

from collections.abc import Mapping
from itertools import count, takewhile

import numpy as np

from probekit.core.digests import digest


def earlier_probe_digest(tensors: Mapping[str, np.ndarray]) -> str:
    """From the arrays of `probe.safetensors`."""
    members = takewhile(tensors.__contains__, (f"stack.{index}.weight" for index in count()))
    names = [name for name in ("weight", "partial.weight", "stack.coefficients", *members) if name in tensors]
    return digest(*tensors.get("bias", np.zeros(0)).tolist(), *(tensors[name].tobytes().hex() for name in names))
