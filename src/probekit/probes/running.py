"""The probe for unfinished responses, and its score as the tokens come."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np

from probekit.probes.distance import is_far
from probekit.probes.heads.base import Projection, Score, Tensors
from probekit.store.layout import Feature


def calibration_terms(margins: np.ndarray, seen: np.ndarray, doublings: int) -> np.ndarray:
    """[..., 2 * doublings + 2]. Slope and intercept may both change with each doubling of the tokens seen."""
    passed = (np.log2(seen)[..., None] - np.arange(-1, doublings)).clip(0, 1)  # the first column is 1
    return np.concatenate([passed * margins[..., None], passed], axis=-1)


@dataclass(frozen=True, eq=False)
class RunningProbe:
    """It reads each step's end if `pool` is `steps`, or else the mean so far."""

    signal: str
    layer: int | None
    pool: str
    prior: float  # the score until the first step ends
    centre: np.ndarray
    weight: np.ndarray
    random_projection: np.ndarray
    calibration: np.ndarray

    @cached_property
    def projection(self) -> Projection:
        matrix = np.column_stack([self.weight, self.random_projection])
        return Projection(Feature(self.signal, self.layer, self.pool), self.centre, matrix)

    def log_odds(self, margins: np.ndarray, seen: np.ndarray) -> np.ndarray:
        return calibration_terms(margins, seen, len(self.calibration) // 2 - 1) @ self.calibration

    def save(self) -> tuple[dict[str, Any], Tensors]:
        described = {"signal": self.signal, "layer": self.layer, "pool": self.pool, "prior": self.prior}
        arrays = (self.centre, self.weight, self.random_projection, self.calibration)
        return {"partial": described}, dict(zip(_TENSORS, arrays, strict=True))

    @classmethod
    def load(cls, described: Mapping[str, Any], tensors: Tensors) -> Self:
        own = described["partial"]
        return cls(own["signal"], own["layer"], own["pool"], own["prior"], *(tensors[name] for name in _TENSORS))


_TENSORS = ("partial.centre", "partial.weight", "partial.sketch", "partial.calibration")


class RunningScore:
    """Of one response. `add` runs for every token of every sample, so it keeps to plain floats where it can."""

    def __init__(self, probe: RunningProbe) -> None:
        self._probe, self._latest = probe, Score(probe.prior, False)
        self._seen = 0
        self._total: np.ndarray | float = 0.0

    def add(self, projected: np.ndarray, step_ends: Sequence[bool]) -> list[Score]:
        """The score after each of the next [token, column]."""
        at_steps, scores = self._probe.pool == "steps", []
        if not at_steps:
            sums = self._total + projected.cumsum(0, dtype=np.float64)
            self._total = sums[-1]
            projected = sums / np.arange(self._seen + 1, self._seen + 1 + len(sums))[:, None]
        margins, far = projected[:, 0].tolist(), is_far(projected[:, 1:]).tolist()
        for margin, is_distant, ends_step in zip(margins, far, step_ends, strict=True):
            self._seen += 1
            if ends_step or not at_steps:
                slope, intercept = _calibration(self._probe, self._seen)
                self._latest = Score(_probability(slope * margin + intercept), is_distant)
            scores.append(self._latest)
        return scores


@lru_cache(2**16)
def _calibration(probe: RunningProbe, seen: int) -> tuple[float, float]:
    at_zero, at_one = probe.log_odds(np.array([0.0, 1.0]), np.array([seen, seen])).tolist()
    return at_one - at_zero, at_zero


def _probability(log_odds: float) -> float | None:
    return 0.5 + 0.5 * math.tanh(log_odds / 2) if math.isfinite(log_odds) else None
