"""Paired differences between the models that took `eval accuracy` in one folder."""

import json
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path

from probekit.evals.results import EvalRun, ModelPair
from probekit.stats.shares import difference

_MEASURES = {
    "accuracy": ("Accuracy", "correct"),
    "tokens": ("Tokens", "tokens"),
    "thinking": ("Responses that think", "thought"),
}


def model_pairs(folder: Path, models: Mapping[str, Mapping[str, EvalRun]], seed: int) -> list[ModelPair]:
    """Each model minus each earlier one that had the same problems, and whose records are still there."""
    runs = {name: tests["accuracy"] for name, tests in models.items() if "accuracy" in tests}
    records = {
        name: list(map(json.loads, path.read_bytes().splitlines()))
        for name, run in runs.items()
        if (path := folder / run["records"]).is_file()
    }

    def scores(name: str, key: str) -> list[tuple[str, float | None]]:
        return [(record["problem_id"], record[key]) for record in records[name]]

    return [
        {
            "model": later,
            "minus": earlier,
            "figures": {
                name: difference(label, scores(later, key), scores(earlier, key), seed)
                for name, (label, key) in _MEASURES.items()
            },
        }
        for earlier, later in combinations(records, 2)
        if runs[earlier]["problems_digest"] == runs[later]["problems_digest"]
    ]
