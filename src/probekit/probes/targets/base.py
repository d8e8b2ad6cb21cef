"""What a kind of label has to give."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np


class Target:
    name: ClassVar[str]
    gives_probabilities: ClassVar[bool] = True

    @staticmethod
    def link(outputs: np.ndarray) -> np.ndarray:
        """From a linear model's [..., output, trace] to scores."""
        return outputs

    @staticmethod
    def meaning(label: Mapping[str, Any]) -> str:
        """What a score is, as a phrase."""
        return f"the predicted {label['column']}"
