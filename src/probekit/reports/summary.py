"""What commands return: their results, with views for a terminal, a notebook and pandas."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from probekit.core.display import as_html, as_lines
from probekit.core.errors import ProbekitError
from probekit.core.results import COMPARISON, EVAL, PROBE, SOLVE, STEER, TARGET, TRAIN, page_of
from probekit.core.stats.intervals import Interval
from probekit.core.stats.results import Aucs, Differences, aucs_of, differences_of, interval_of
from probekit.core.vocabulary import LOOP
from probekit.inference.solving.results import LoopResults, Performance, SolveResults, performance_of
from probekit.inference.steering.results import Metrics, SteerResults
from probekit.papers.evals.results import EvalResults
from probekit.papers.training.results import TrainResults
from probekit.probes.analysis.results import ComparisonResults, ProbeResults, TargetResults
from probekit.probes.results import as_feature
from probekit.probes.targets.results import METRICS, metric_of
from probekit.reports import evals, probe_tables, solving, steering, targets, training, verdicts
from probekit.reports.cross import cross_summary
from probekit.reports.wording import Parts

_NUMBERS = ("value", "low", "high")
_Groups = Iterator[tuple[dict[str, object], dict[str, Interval]]]  # the columns that say what was measured; the metrics


def _aucs(row: Aucs) -> dict[str, Interval]:
    return dict(zip(("auc", "within_problem_auc"), aucs_of(row), strict=True))


def _differences(row: Differences) -> dict[str, Interval]:
    return dict(zip(("difference", "within_problem_difference"), differences_of(row), strict=True))


def _performance(row: Performance) -> dict[str, Interval]:
    return dict(zip(("accuracy", "tokens", "difference"), performance_of(row), strict=True))


def _evaluations(results: ProbeResults) -> _Groups:
    for each in results["evaluations"]:
        yield {"set": each["name"]}, _aucs(each) | {"ece": Interval(each["ece"]), "brier": Interval(each["brier"])}


def _stacked(results: ProbeResults) -> _Groups:
    for each in results["evaluations"]:
        if stacked := each.get("stacked"):
            calibration = {"ece": Interval(stacked["ece"]), "brier": Interval(stacked["brier"])}
            yield {"set": each["name"], "baseline": None}, _aucs(stacked) | calibration
            for name, baseline in stacked["baselines"].items():
                yield {"set": each["name"], "baseline": name}, _differences(baseline)


def _baselines(results: ProbeResults) -> _Groups:
    for each in results["evaluations"]:
        for name, baseline in each["baselines"].items():
            yield {"set": each["name"], "baseline": name}, _aucs(baseline) | _differences(baseline)


def _features(results: ProbeResults) -> _Groups:
    for each in results["features"]:
        for name, aucs in each["sets"].items():
            yield {"set": name, "signal": each["signal"], "layer": each["layer"], "pool": each["pool"]}, _aucs(aucs)


def _comparisons(results: ComparisonResults) -> _Groups:
    for each in results["comparisons"]:
        yield {"run": each["run"], "set": each["set"]}, _differences(each["selected"])


def _compared_features(results: ComparisonResults) -> _Groups:
    for each in results["comparisons"]:
        for row in each["features"]:
            feature = as_feature(row["signal"], row["layer"], row["pool"])
            yield {"run": each["run"], "set": each["set"], **feature}, _differences(row)


def _strategies(results: SolveResults) -> _Groups:
    for each in results["comparison"]["strategies"] if results["comparison"] else ():
        for point in each["points"]:
            yield {"strategy": each["name"], "samples": point["samples"]}, _performance(point)


def _rules(results: SolveResults) -> _Groups:
    for rule in results["rules"]:
        if measured := rule["measured"]:
            metrics = _performance(measured) | {"coverage": Interval(measured["coverage"])}
            yield {"rule": rule["name"], "threshold": rule["threshold"]}, metrics


def _loop(results: LoopResults) -> _Groups:
    for row in results["loop"]["rows"]:
        yield {"strategy": row["name"]}, {name: interval_of(row[name]) for name in ("accuracy", "tokens", "difference")}


def _tests(results: EvalResults) -> _Groups:
    for model, runs in results["models"].items():
        for test, run in runs.items():
            yield {"model": model, "test": test}, {name: interval_of(each) for name, each in run["figures"].items()}


def _log(results: TrainResults) -> _Groups:
    for stage in results["stages"]:
        for step in stage["log"]:
            metrics = {name: Interval(value) for name, value in step.items() if name != "step"}
            yield {"stage": stage["name"], "step": step["step"]}, metrics


def _target_metrics(results: TargetResults, row: Any) -> dict[str, Interval]:
    return {name: metric_of(row, name) for name in (*METRICS[results["target"]], "difference") if name in row}


def _target_evaluations(results: TargetResults) -> _Groups:
    return (({"set": each["name"]}, _target_metrics(results, each)) for each in results["evaluations"])


def _target_baselines(results: TargetResults) -> _Groups:
    for each in results["evaluations"]:
        for name, baseline in each["baselines"].items():
            yield {"set": each["name"], "baseline": name}, _target_metrics(results, baseline)


def _target_features(results: TargetResults) -> _Groups:
    for each in results["features"]:
        for name, row in each["sets"].items():
            yield (
                {"set": name, **as_feature(each["signal"], each["layer"], each["pool"])},
                _target_metrics(results, row),
            )


def _cross(results: Any) -> _Groups:
    for each in results.get("cross", ()):
        metrics = _target_metrics(results, each) if TARGET in results else _aucs(each)
        yield {"train": each["train"], "test": each["test"]}, metrics


def _effects(results: SteerResults) -> _Groups:
    def intervals(metrics: Metrics) -> dict[str, Interval]:
        return {name: interval_of(each) for name, each in metrics.items()}

    yield {"intervention": None, "strength": 0.0, "of": "plain"}, intervals(results["plain"])
    for each in results["effects"]:
        for name in ("steered", "random", "minus_plain", "minus_random", "random_minus_plain"):
            yield (
                {"intervention": each["intervention"], "strength": each["strength"], "of": name},
                intervals(each[name]),
            )


_TABLES: dict[str, dict[str, Callable[[Any], _Groups]]] = {  # the first of each kind is its default
    PROBE: {
        "evaluations": _evaluations,
        "baselines": _baselines,
        "features": _features,
        "stacked": _stacked,
        "cross": _cross,
    },
    TARGET: {
        "evaluations": _target_evaluations,
        "baselines": _target_baselines,
        "features": _target_features,
        "cross": _cross,
    },
    STEER: {"effects": _effects},
    COMPARISON: {"selected": _comparisons, "features": _compared_features},
    SOLVE: {"strategies": _strategies, "rules": _rules},
    LOOP: {"strategies": _loop},
    EVAL: {"metrics": _tests},
    TRAIN: {"log": _log},
}
_SUMMARIES: dict[str, Callable[[Any], Parts]] = {
    PROBE: lambda results: verdicts.probe_summary(results) + cross_summary(results),
    TARGET: targets.target_summary,
    STEER: steering.steer_summary,
    COMPARISON: probe_tables.comparison_summary,
    SOLVE: solving.solve_summary,
    LOOP: solving.loop_summary,
    EVAL: evals.eval_summary,
    TRAIN: training.train_summary,
}


class Results(dict[str, Any]):
    """The content of `results.json`. `folder` is where that lies."""

    def __init__(self, record: Any = (), folder: Path | None = None) -> None:
        super().__init__(record)
        self.folder = folder

    def __fspath__(self) -> str:
        if self.folder is None:
            raise ProbekitError("These results have no folder. Give them as a command returned them, or their folder.")
        return str(self.folder)

    def __repr__(self) -> str:
        return f"<Results of {self.get('kind')} in {self.folder}: see .summary() and .to_pandas()>"

    def to_pandas(self, table: str | None = None) -> pd.DataFrame:
        """A row for each `metric`, with its `value` and the `low` and `high` of its 95% interval. NaN is undefined.

        The tables are these, with the default first. `probe`: evaluations, baselines, features, cross, and (with
        two classes) stacked. `compare`: selected, features. `solve`: strategies, and (but for the loop) rules.
        `steer`: effects. `eval`: metrics. `train`: log.
        """
        tables = _TABLES[page_of(self)]
        if (table := table or next(iter(tables))) not in tables:
            raise ProbekitError(f"These results have no table {table!r}. They have: {', '.join(tables)}.")
        rows = [
            {**keys, "metric": name, **dict(zip(_NUMBERS, interval.numbers(), strict=True))}
            for keys, metrics in tables[table](self)
            for name, interval in metrics.items()
        ]
        return pd.DataFrame(rows, columns=None if rows else ["metric", *_NUMBERS])

    def summary(self) -> str:
        """As the command prints it."""
        return "\n".join(as_lines(_SUMMARIES[page_of(self)](self)))

    def _repr_html_(self) -> str:
        return as_html(_SUMMARIES[page_of(self)](self))

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(self.summary())
