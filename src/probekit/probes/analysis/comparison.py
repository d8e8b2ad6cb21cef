"""`compare`: paired differences between runs, over the problems that they share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from probekit.core.console import progress
from probekit.core.errors import ProbekitError
from probekit.core.stats.auc import CROSS_VALIDATED, Bootstrap, Outcomes
from probekit.core.stats.intervals import RESAMPLES, Interval, resample, stored
from probekit.data.sets import set_names
from probekit.probes.analysis.options import CompareOptions
from probekit.probes.analysis.results import Comparison, ComparisonResults, PairedAucs, PairedFeature, ProbeResults, Run
from probekit.probes.exits.results import EXIT
from probekit.probes.outputs import read_arrays, read_predictions
from probekit.probes.results import UNIT, as_feature
from probekit.store.layout import Feature
from probekit.store.results import COMPARISON, PROBE, TARGET, ResultsJob, read_results


class _ProbeFolder:
    def __init__(self, folder: Path) -> None:
        results = read_results(folder)
        if results["kind"] != PROBE:
            raise ProbekitError(
                f"{folder} holds a comparison or a test. Give folders that `probekit probe` or `run` wrote."
            )
        if EXIT in results or UNIT in results:
            what = "early exits" if EXIT in results else f"{results[UNIT]}s"
            raise ProbekitError(f"{folder} is a study of {what}. `compare` takes probes of whole traces.")
        if TARGET in results:
            raise ProbekitError(f"{folder} probed a number or several classes. `compare` takes probes of two classes.")
        self.path, self.results, self.predictions = folder, cast(ProbeResults, results), read_predictions(folder)
        features = [Feature(row["signal"], row["layer"], row["pool"]) for row in self.results["features"]]
        self.margins = dict(zip(features, read_arrays(folder)["margins"], strict=True))
        self.sets = dict(list(self.predictions.groupby("set", sort=False)))
        self._swept = dict(zip(features, self.results["features"], strict=True))

    def training_sd(self, name: str, feature: Feature | None) -> Sequence[float | None]:
        """A difference between runs is about their models, and not about which probe each happened to get."""
        evaluation = next(each for each in self.results["evaluations"] if each["name"] == name)
        return (self._swept[feature]["sets"][name] if feature else evaluation).get("training_sd", [None, None])


def compare_runs(folders: Mapping[str, Path], seed: int) -> ComparisonResults:
    """Each later run minus the first. The runs' traces may differ: what is paired is the problems."""
    runs = {name: _ProbeFolder(folder) for name, folder in folders.items()}
    (_, reference), *others = runs.items()
    if len({str(run.results.get("label")) for run in runs.values()}) > 1:
        raise ProbekitError("These runs probed different labels, so their results do not compare. Give runs of one.")
    described = [
        Run(name=name, model=run.results["model"], selected=run.results["selected"]) for name, run in runs.items()
    ]
    comparisons = [
        _compare(name, reference, run, *sets, seed) for name, run in others for sets in _matching_sets(reference, run)
    ]
    return {"runs": described, "comparisons": comparisons, "label": reference.results.get("label")}


def _matching_sets(first: _ProbeFolder, second: _ProbeFolder) -> list[tuple[str, str]]:
    """Sets are matched by their problems, whatever they are called."""
    theirs, ours = ({name: set(rows["problem"]) for name, rows in run.sets.items()} for run in (first, second))
    pairs = [(name, max(ours, key=lambda other: len(ours[other] & problems))) for name, problems in theirs.items()]
    pairs = [(name, other) for name, other in pairs if theirs[name] & ours[other]]
    if not pairs:
        both = f"{first.path} and {second.path}"
        raise ProbekitError(f"{both} share no problems. Run both on the same sets, with the same --limit and --seed.")
    return pairs


def _compare(
    name: str, first: _ProbeFolder, second: _ProbeFolder, first_set: str, second_set: str, seed: int
) -> Comparison:
    tables = [first.sets[first_set], second.sets[second_set]]
    shared = sorted(set(tables[0]["problem"]) & set(tables[1]["problem"]))
    tables = [table[table["problem"].isin(shared)] for table in tables]
    counts = resample(len(shared), seed)
    sides = [Bootstrap(Outcomes(each["correct"].to_numpy(), each["problem"].to_numpy(str)), counts) for each in tables]

    widenings = [CROSS_VALIDATED if (table["fold"] >= 0).all() else 1 for table in tables]
    luck = np.random.default_rng([seed, 1]).standard_normal((2, RESAMPLES))

    def aucs(side: int, feature: Feature | None) -> list[Interval]:
        run, name = (first, first_set) if side == 0 else (second, second_set)
        margins = run.margins[feature] if feature else run.predictions["margin"].to_numpy()
        values = margins[tables[side].index]
        found = sides[side].subset(~np.isnan(values)).aucs(values[~np.isnan(values)], widenings[side])
        if "stack" not in run.results and widenings[side] == 1:  # the interval would be too narrow
            reason = f"{run.path} does not record the luck of training; run its `probekit probe` again for an interval"
            return [Interval(each.value, reason=reason) if each.ci else each for each in found]
        return [
            _with_luck(each, sd, luck[side]) for each, sd in zip(found, run.training_sd(name, feature), strict=True)
        ]

    def paired(feature: Feature | None) -> PairedAucs:
        """Of one feature, or of each run's selected probe."""
        before, after = aucs(0, feature), aucs(1, feature)
        return {
            "reference": stored(auc=before[0], within_problem_auc=before[1]),
            "other": stored(auc=after[0], within_problem_auc=after[1]),
        } | stored(difference=after[0] - before[0], within_problem_difference=after[1] - before[1])

    features, rows = [feature for feature in first.margins if feature in second.margins], list[PairedFeature]()
    with progress(f"compare {second_set}", len(features), "feature") as bar:
        for feature in features:
            rows.append({**as_feature(*feature), **paired(feature)})
            bar.update()
    return {
        "run": name,
        "set": second_set,
        "reference_set": first_set,
        "problems": len(shared),
        "accuracy": {"reference": float(tables[0]["correct"].mean()), "other": float(tables[1]["correct"].mean())},
        "selected": paired(None),
        "features": rows,
    }


def _with_luck(auc: Interval, sd: float | None, noise: np.ndarray) -> Interval:
    return auc if auc.draws is None or not sd else Interval.from_draws(auc.value, (auc.draws + sd * noise).clip(0, 1))


class CompareJob(ResultsJob):
    name, kind = "compare", COMPARISON

    def __init__(self, options: CompareOptions) -> None:
        super().__init__(options.out)
        names = set_names([folder.resolve() for folder in options.folders])
        # Here, because only comparing the runs shows whether they can be compared.
        self._comparison = compare_runs(dict(zip(names, options.folders, strict=True)), options.seed)

    def run(self) -> None:
        self.save(self._comparison)
