"""The runs that share a folder: which still hold, and the paired differences between their models."""

import re
from collections.abc import Mapping
from functools import cache
from itertools import combinations
from pathlib import Path

from probekit.core import VERSION
from probekit.core.console import warn
from probekit.core.digests import digest
from probekit.core.stats.shares import difference
from probekit.data.grading.accuracy import accuracy_difference
from probekit.papers.evals.results import EvalResults, EvalRun, ModelPair
from probekit.papers.evals.scores import Item, scores_of
from probekit.store.results import EVAL, RECORDS, earlier_results, read_records, write_records

_MEASURES = {  # by test, and then by metric, its key in the records
    "accuracy": {"accuracy": "correct", "tokens": "tokens", "thinking": "thought"},
    "win-rate": {"win_rate": "win", "tokens": "tokens"},
    "harmless": {"harmless_rate": "safe"},
    "over-refusal": {"refusal_rate": "refused"},
}
_SHARED = ("problems_digest", "content_digest", "rivals_digest", "grading", "judge")  # by two runs that compare


def records_path(model: str, test: str) -> str:
    folder = re.sub(r"[^\w.]+", "-", model)[-60:].strip("-.") + f"-{digest(model)[:6]}"
    return f"{RECORDS}/{folder}/{test}.jsonl"


def add_run(folder: Path, model: str, test: str, run: EvalRun, records: list[Item], seed: int) -> EvalResults:
    """Write the run's records. Gives the folder's results, with it in the place of any earlier run of that test."""
    models = (earlier_results(folder, EVAL) or {}).get("models", {})
    outdated = [each for each in _outdated_runs(models, model, run) if each != (model, test)]
    for name, other in outdated:
        del models[name][other]
        (folder / records_path(name, other)).unlink(missing_ok=True)
    if outdated:
        listed = ", ".join(f"{other} of {name}" for name, other in outdated)
        warn(f"the set or the model has changed, so these results are withdrawn. Run them again: {listed}.")
    models.setdefault(model, {})[test] = run
    models = {name: runs for name, runs in models.items() if runs}
    write_records(folder / run["records"], records)
    pairs = {name: _model_pairs(folder, models, name, seed) for name in _MEASURES}
    judged = {name: found for name, found in pairs.items() if found and name != "accuracy"}
    results = EvalResults(probekit=VERSION, models=models, pairs=pairs["accuracy"])
    if judged:
        results["judged_pairs"] = judged
    return results


def _outdated_runs(models: Mapping[str, Mapping[str, EvalRun]], model: str, new: EvalRun) -> list[tuple[str, str]]:
    """The model and test of each run from before the set was edited, or from other weights under this model's name."""

    def differs(run: Mapping[str, object], key: str) -> bool:
        return key in run and run[key] != new.get(key)

    def is_outdated(name: str, run: EvalRun) -> bool:
        same_set = (run["set"], run["problems_digest"]) == (new["set"], new["problems_digest"])
        return (same_set and differs(run, "content_digest")) or (name == model and differs(run, "model_digest"))

    return [(name, test) for name, runs in models.items() for test, run in runs.items() if is_outdated(name, run)]


def _model_pairs(folder: Path, models: Mapping[str, Mapping[str, EvalRun]], test: str, seed: int) -> list[ModelPair]:
    """Each model minus each earlier one that had the same problems, grader and judge, if their records are there."""
    runs = {name: tests[test] for name, tests in models.items() if test in tests}
    paths = {name: folder / run["records"] for name, run in runs.items()}
    read = cache(read_records)

    def pair(earlier: str, later: str) -> ModelPair:
        metrics = {}
        for name, key in _MEASURES[test].items():
            label = runs[later]["metrics"][name]["label"]
            minus = accuracy_difference if name == "accuracy" else difference
            metrics[name] = minus(label, scores_of(read(paths[later]), key), scores_of(read(paths[earlier]), key), seed)
        return {"model": later, "minus": earlier, "metrics": metrics}

    return [
        pair(earlier, later)
        for earlier, later in combinations([name for name in runs if paths[name].is_file()], 2)
        if all(runs[earlier].get(key) == runs[later].get(key) for key in _SHARED)
    ]
