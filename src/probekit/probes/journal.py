"""The features that a sweep has fitted, kept on disk so that a killed `probe` resumes."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from probekit.core.cache import Cache, cache_key
from probekit.probes.crossfit import CrossFit
from probekit.probes.sweep import Candidate, Margins
from probekit.store.layout import Feature

FOLDER = ".sweep"


class SweepJournal:
    def __init__(self, out: Path, inputs: str) -> None:
        self._cache, self._inputs = Cache(out / FOLDER / "features"), inputs

    def write(self, own: Candidate) -> None:
        arrays: dict[str, Any] = {"centre": own.centre, "weight": own.weight, **(vars(own.fit) if own.fit else {})}
        for index, margins in enumerate(own.margins):
            arrays |= {f"values.{index}": margins.values, f"alternatives.{index}": margins.alternatives}
        facts = json.dumps([own.undefined_traces, own.constant_within_problems, [each.reason for each in own.margins]])
        arrays["facts"] = np.frombuffer(facts.encode(), np.uint8)
        tensors = {name: np.ascontiguousarray(each) for name, each in arrays.items() if each is not None}
        self._cache.put_bytes(self._key(own.feature), safetensors.numpy.save(tensors))

    def read(self, feature: Feature) -> Candidate | None:
        content = self._cache.get_bytes(self._key(feature))
        if content is None:
            return None
        arrays = safetensors.numpy.load(content)
        undefined, constant, reasons = json.loads(arrays["facts"].tobytes())
        margins = [
            Margins(arrays[f"values.{index}"], reason, alternatives=arrays.get(f"alternatives.{index}"))
            for index, reason in enumerate(reasons)
        ]
        fit = CrossFit(*(arrays[each.name] for each in fields(CrossFit))) if "inner" in arrays else None
        return Candidate(feature, margins, undefined, constant, fit, arrays["centre"], arrays["weight"])

    def _key(self, feature: Feature) -> str:
        return cache_key(inputs=self._inputs, feature=feature)
