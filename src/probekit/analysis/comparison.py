"""Paired differences between runs, over the problems that they share."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from probekit.core.console import progress
from probekit.core.errors import ProbekitError
from probekit.core.results import PROBE, read_results
from probekit.probing.evaluation import as_figures
from probekit.probing.outputs import read_arrays, read_predictions
from probekit.stats.auc import Bootstrap, Estimate, Outcomes, resample
from probekit.store.layout import Feature


@dataclass(frozen=True)
class _Run:
    results: dict[str, Any]
    predictions: pd.DataFrame
    margins: dict[Feature, np.ndarray]


def compare_runs(folders: Mapping[str, Path], seed: int) -> dict[str, Any]:
    """Each later run minus the first. The runs' traces may differ: what is paired is the problems."""
    runs = {name: _read(folder) for name, folder in folders.items()}
    reference, *others = runs
    if len({str(run.results.get("label")) for run in runs.values()}) > 1:
        raise ProbekitError("These runs probed different labels, so their figures do not compare. Give runs of one.")
    comparisons = [
        {
            "run": name,
            "set": ours,
            "reference_set": theirs,
            **_compare(runs[reference], theirs, runs[name], ours, seed),
        }
        for name in others
        for theirs, ours in _matching_sets(runs[reference], runs[name], f"{folders[reference]} and {folders[name]}")
    ]
    described = [
        {"name": name, "model": run.results["model"], "selected": run.results["selected"]} for name, run in runs.items()
    ]
    return {"runs": described, "comparisons": comparisons, "label": runs[reference].results.get("label")}


def _read(folder: Path) -> _Run:
    results = read_results(folder)
    if results["kind"] != PROBE:
        raise ProbekitError(
            f"{folder} holds a comparison or a test. Give folders that `probekit probe` or `run` wrote."
        )
    features = [Feature(row["signal"], row["layer"], row["pool"]) for row in results["features"]]
    return _Run(results, read_predictions(folder), dict(zip(features, read_arrays(folder)["margins"], strict=True)))


def _matching_sets(first: _Run, second: _Run, both: str) -> list[tuple[str, str]]:
    """Sets are matched by their problems, whatever they are called."""
    theirs, ours = (
        {name: set(rows["problem"]) for name, rows in run.predictions.groupby("set", sort=False)}
        for run in (first, second)
    )
    pairs = [(name, max(ours, key=lambda other: len(ours[other] & problems))) for name, problems in theirs.items()]
    pairs = [(name, other) for name, other in pairs if theirs[name] & ours[other]]
    if not pairs:
        raise ProbekitError(f"{both} share no problems. Run both on the same sets, with the same --limit and --seed.")
    return pairs


def _compare(first: _Run, first_set: str, second: _Run, second_set: str, seed: int) -> dict[str, Any]:
    tables = [
        run.predictions[run.predictions["set"] == name] for run, name in ((first, first_set), (second, second_set))
    ]
    shared = pd.Index(sorted(set(tables[0]["problem"]) & set(tables[1]["problem"])))
    tables = [table[table["problem"].isin(shared)] for table in tables]
    counts = resample(len(shared), seed)
    sides = [
        (table.index.to_numpy(), table["correct"].to_numpy(bool), shared.get_indexer(table["problem"]))
        for table in tables
    ]

    def paired(*margins: np.ndarray) -> dict[str, Any]:
        estimates: list[tuple[Estimate, Estimate]] = []
        for values, (rows, labels, problems) in zip(margins, sides, strict=True):
            defined = ~np.isnan(values[rows])
            bootstrap = Bootstrap(Outcomes(labels[defined], problems[defined]), counts[np.unique(problems[defined])])
            estimates.append(bootstrap.estimate(values[rows][defined]))
        before, after = estimates
        return {
            "reference": as_figures(before, "auc"),
            "other": as_figures(after, "auc"),
            **as_figures((after[0] - before[0], after[1] - before[1]), "difference"),
        }

    features = [feature for feature in first.margins if feature in second.margins]
    rows = []
    with progress(f"compare {second_set}", len(features), "feature") as bar:
        for feature in features:
            rows.append(feature._asdict() | paired(first.margins[feature], second.margins[feature]))
            bar.update()
    return {
        "problems": len(shared),
        "accuracy": dict(
            zip(("reference", "other"), (float(table["correct"].mean()) for table in tables), strict=True)
        ),
        "selected": paired(*(run.predictions["margin"].to_numpy() for run in (first, second))),
        "features": rows,
    }
