"""What `train` stores in `results.json`, and in each `stage.json`."""

from typing import Any, TypedDict

from probekit.store.results import Provenance


class StageResults(TypedDict):
    format_version: int
    inputs: str  # a digest
    name: str
    rows: int  # examples or problems
    steps: int
    log: list[dict[str, float]]  # what the trainer logged at each step


class TrainResults(Provenance):
    recipe: str
    started_from: str
    problems: int
    notes: list[str]
    settings: dict[str, Any]
    stages: list[StageResults]
