"""The features that a sweep has fitted, kept on disk so that a killed `probe` resumes."""

import json
import shutil
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from probekit.probing.crossfit import CrossFit
from probekit.probing.saved import read_tensors, write_tensors
from probekit.probing.sweep import Candidate, Margins
from probekit.store.layout import Feature

FOLDER = ".sweep"
_VERSION = 1  # in the folder's name, so that a journal of another version is dropped


@dataclass(frozen=True)
class Fitted:
    candidate: Candidate
    non_finite: list[list[str]]  # for each set, the traces that held such values


class SweepJournal:
    def __init__(self, out: Path, inputs: str) -> None:
        """It removes the journal of any other inputs."""
        self._folder = out / FOLDER / f"{_VERSION}-{inputs}"
        self._folder.mkdir(parents=True, exist_ok=True)
        for other in set(self._folder.parent.iterdir()) - {self._folder}:
            shutil.rmtree(other)

    def discard(self) -> None:
        shutil.rmtree(self._folder.parent)

    def write(self, fitted: Fitted) -> None:
        own = fitted.candidate
        arrays: dict[str, Any] = {"centre": own.centre, "weight": own.weight, **(vars(own.fit) if own.fit else {})}
        for index, margins in enumerate(own.margins):
            arrays |= {f"values.{index}": margins.values, f"alternatives.{index}": margins.alternatives}
        reasons = [margins.reason for margins in own.margins]
        facts = json.dumps([own.undefined_traces, own.constant_within_problems, reasons, fitted.non_finite])
        arrays["facts"] = np.frombuffer(facts.encode(), np.uint8)
        write_tensors(self._path(own.feature), {name: each for name, each in arrays.items() if each is not None})

    def read(self, feature: Feature) -> Fitted | None:
        if not self._path(feature).is_file():
            return None
        arrays = read_tensors(self._path(feature))
        undefined, constant, reasons, non_finite = json.loads(arrays["facts"].tobytes())
        margins = [
            Margins(arrays[f"values.{index}"], reason, alternatives=arrays.get(f"alternatives.{index}"))
            for index, reason in enumerate(reasons)
        ]
        fit = CrossFit(*(arrays[each.name] for each in fields(CrossFit))) if "inner" in arrays else None
        candidate = Candidate(feature, margins, undefined, constant, fit, arrays["centre"], arrays["weight"])
        return Fitted(candidate, non_finite)

    def _path(self, feature: Feature) -> Path:
        return self._folder / f"{'.'.join(map(str, feature))}.safetensors"
