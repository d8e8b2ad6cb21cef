"""Paired differences between the models that took `eval accuracy` in one folder."""

from collections.abc import Iterable, Mapping
from functools import cache
from itertools import combinations
from pathlib import Path

from probekit.core.results import read_records
from probekit.evals.results import EvalRun, ModelPair
from probekit.stats.shares import difference

_MEASURES = {
    "accuracy": ("Accuracy", "correct"),
    "tokens": ("Tokens", "tokens"),
    "thinking": ("Responses that think", "thought"),
}


def model_pairs(
    folder: Path, models: Mapping[str, Mapping[str, EvalRun]], seed: int, current: Iterable[ModelPair]
) -> list[ModelPair]:
    """Each model minus each earlier one that had the same problems, and whose records are still there.

    The pairs in `current` are not computed again.
    """
    runs = {name: tests["accuracy"] for name, tests in models.items() if "accuracy" in tests}
    paths = {name: path for name, run in runs.items() if (path := folder / run["records"]).is_file()}
    known, read = {(pair["minus"], pair["model"]): pair for pair in current}, cache(read_records)

    def scores(name: str, key: str) -> list[tuple[str, float | None]]:
        return [(record["problem_id"], record[key]) for record in read(paths[name])]

    def pair(earlier: str, later: str) -> ModelPair:
        figures = {
            name: difference(label, scores(later, key), scores(earlier, key), seed)
            for name, (label, key) in _MEASURES.items()
        }
        return {"model": later, "minus": earlier, "figures": figures}

    return [
        known.get((earlier, later)) or pair(earlier, later)
        for earlier, later in combinations(paths, 2)
        if runs[earlier]["problems_digest"] == runs[later]["problems_digest"]
    ]
