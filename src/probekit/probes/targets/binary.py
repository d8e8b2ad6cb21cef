"""A label of two classes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import expit

from probekit.probes.targets.base import Target


class Binary(Target):
    name = "binary"

    @staticmethod
    def link(outputs: np.ndarray) -> np.ndarray:
        return expit(outputs)

    @staticmethod
    def meaning(label: Mapping[str, Any]) -> str:
        return f"the probability that {label['column']} is {' or '.join(label['positive'])}"
