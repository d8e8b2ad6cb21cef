"""The features that a sweep has fitted, kept on disk so that a killed `probe` resumes."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from probekit.core.cache import Cache, cache_key
from probekit.probes.crossfit import OUTER_FOLDS, CrossFit
from probekit.probes.linear import LinearModel
from probekit.probes.predictions import Predictions
from probekit.probes.sweep import Candidate
from probekit.probes.tokens import AttentionModel
from probekit.store.layout import Feature

FOLDER = ".sweep"
_FIT = ("penalties", "validation", "held_out", "spreads", "inner", "plausible")


class SweepJournal:
    """Of a candidate's models it keeps those of the outer folds, which are all that a study goes on to use."""

    def __init__(self, out: Path, inputs: str) -> None:
        self._cache, self._inputs = Cache(out / FOLDER / "features"), inputs

    def write(self, candidate: Candidate) -> None:
        reasons = [each.reason for each in candidate.outputs]
        facts = [candidate.width, candidate.undefined_traces, candidate.constant_within_problems, reasons]
        arrays: dict[str, np.ndarray | None] = {"facts": np.frombuffer(json.dumps(facts).encode(), np.uint8)}
        for index, outputs in enumerate(candidate.outputs):
            arrays |= {f"values.{index}": outputs.values, f"alternatives.{index}": outputs.alternatives}
        if candidate.fit:
            arrays |= {name: getattr(candidate.fit, name) for name in _FIT}
            for outer, model in candidate.fit.models.items():
                arrays |= {f"{outer}.{name}": value for name, value in vars(model).items()}
        tensors = {name: np.ascontiguousarray(each) for name, each in arrays.items() if each is not None}
        self._cache.put_bytes(self._key(candidate.feature), safetensors.numpy.save(tensors))

    def read(self, feature: Feature) -> Candidate | None:
        content = self._cache.get_bytes(self._key(feature))
        if content is None:
            return None
        arrays, fit = safetensors.numpy.load(content), None
        width, undefined, constant, reasons = json.loads(arrays["facts"].tobytes())
        outputs = [
            Predictions(arrays[f"values.{index}"], reason, alternatives=arrays.get(f"alternatives.{index}"))
            for index, reason in enumerate(reasons)
        ]
        if "held_out" in arrays:
            models = {outer: _model(arrays, outer) for outer in OUTER_FOLDS}
            fit = CrossFit(**{name: arrays[name] for name in _FIT}, models=models, alternatives=())
        return Candidate(feature, width, outputs, undefined, constant, fit)

    def _key(self, feature: Feature) -> str:
        return cache_key(inputs=self._inputs, feature=feature)


def _model(arrays: dict[str, np.ndarray], outer: int) -> LinearModel:
    centre, weight, bias = (arrays[f"{outer}.{name}"] for name in ("centre", "weight", "bias"))
    window = arrays.get(f"{outer}.window")
    return LinearModel(centre, weight, bias) if window is None else AttentionModel(centre, weight, bias, window.item())
