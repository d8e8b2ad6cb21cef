"""A label of several classes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import log_expit, softmax

from probekit.probes.targets.base import Target


class Classes(Target):
    name = "classes"

    @staticmethod
    def link(outputs: np.ndarray) -> np.ndarray:
        return softmax(log_expit(outputs), axis=-2)

    @staticmethod
    def meaning(label: Mapping[str, Any]) -> str:
        return f"the probability of each class of {label['column']}"
