"""The runs that share a folder: which still hold, and the paired differences between their accuracies."""

from collections.abc import Mapping
from functools import cache
from itertools import combinations
from pathlib import Path

from probekit.core.results import read_records
from probekit.core.stats.shares import difference
from probekit.data.grading.accuracy import accuracy_difference
from probekit.papers.evals.context import scores_of
from probekit.papers.evals.results import EvalRun, ModelPair

_MEASURES = {
    "accuracy": ("Accuracy", "correct"),
    "tokens": ("Tokens", "tokens"),
    "thinking": ("Responses that think", "thought"),
}
_SHARED = ("problems_digest", "content_digest", "grading")  # by two runs that compare


def outdated_runs(models: Mapping[str, Mapping[str, EvalRun]], model: str, new: EvalRun) -> list[tuple[str, str]]:
    """The model and test of each run from before the set was edited, or from other weights under this model's name."""

    def differs(run: Mapping[str, object], key: str) -> bool:
        return key in run and run[key] != new.get(key)

    def is_outdated(name: str, run: EvalRun) -> bool:
        same_set = (run["set"], run["problems_digest"]) == (new["set"], new["problems_digest"])
        return (same_set and differs(run, "content_digest")) or (name == model and differs(run, "model_digest"))

    return [(name, test) for name, runs in models.items() for test, run in runs.items() if is_outdated(name, run)]


def model_pairs(folder: Path, models: Mapping[str, Mapping[str, EvalRun]], seed: int) -> list[ModelPair]:
    """Each model minus each earlier one that had the same problems and grader, and whose records are still there."""
    runs = {name: tests["accuracy"] for name, tests in models.items() if "accuracy" in tests}
    paths = {name: folder / run["records"] for name, run in runs.items()}
    read = cache(read_records)

    def pair(earlier: str, later: str) -> ModelPair:
        metrics = {}
        for name, (label, key) in _MEASURES.items():
            minus = accuracy_difference if name == "accuracy" else difference
            metrics[name] = minus(label, scores_of(read(paths[later]), key), scores_of(read(paths[earlier]), key), seed)
        return {"model": later, "minus": earlier, "metrics": metrics}

    return [
        pair(earlier, later)
        for earlier, later in combinations([name for name in runs if paths[name].is_file()], 2)
        if all(runs[earlier].get(key) == runs[later].get(key) for key in _SHARED)
    ]
