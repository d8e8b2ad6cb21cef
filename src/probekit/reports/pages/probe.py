"""The page of `probe` and `run`."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from probekit.core.files import read_if_current
from probekit.core.results import VIEWER
from probekit.core.stats.intervals import intervals_in
from probekit.probes.analysis.geometry import embed
from probekit.probes.analysis.results import ProbeResults, TargetResults
from probekit.probes.outputs import read_arrays
from probekit.probes.results import SELF_CONSISTENCY, Verdict
from probekit.probes.targets.verdict import target_verdict
from probekit.reports import (
    cross,
    layer_figures,
    probe_figures,
    probe_tables,
    target_figures,
    targets,
    verdicts,
    viewer,
)
from probekit.reports.confidence import confidence_figures
from probekit.reports.cross import cross_inversions
from probekit.reports.page import Figures, Finding, Measurement, Page, Tables, measurement
from probekit.reports.verdicts import has_replies
from probekit.reports.wording import Parts, bracketed, listed, number

_MOST_DETAILS = 8
_UNCLEAR = "is not shown to beat the baselines"


def _deciding(kinds: Sequence[Verdict]) -> Verdict:
    """Of a set's verdicts by each kind of AUC, the one that speaks least for the probe."""
    ranks = ["worse", "can't tell", "better", "undefined"]
    return min(kinds, key=lambda each: (ranks.index(each["outcome"]), not each.get("tied")))


def _headline(probe: str, by_set: Mapping[str, Sequence[Verdict]]) -> str:
    """It beats every baseline on a set only if it does so by each kind of AUC."""
    unmeasured = any(each["unmeasured"] for kinds in by_set.values() for each in kinds)
    claims: dict[tuple[str, str], list[str]] = {}
    for name, kinds in zip(["held-out problems", *list(by_set)[1:]], by_set.values(), strict=True):
        verdict = _deciding(kinds)
        outcome, rival = verdict["outcome"], verdicts.baseline_name(verdict["best_baseline"] or "")
        if outcome == "undefined":
            continue
        claim = {"better": f"beats every {'measured ' * unmeasured}baseline", "worse": f"loses to {rival}"}.get(outcome)
        claim = claim or (f"ties with {rival}" if verdict.get("tied") else _UNCLEAR)
        differs = {each["outcome"] for each in kinds} - {outcome, "undefined"}
        which = " (by pooled AUC; within problems, the verdict differs)"
        if verdict is not kinds[0]:
            which = " (within problems, the verdict differs from pooled AUC's)"
        claims.setdefault((claim, which if differs else ""), []).append(name)
    if set(claims) <= {(_UNCLEAR, "")}:
        return f"This study can't tell whether the {probe} beats the baselines"
    return f"The {probe} " + "; it ".join(
        f"{claim} on {listed(names, 3)}{how}" for (claim, how), names in claims.items()
    )


def _next_for_probe(by_set: Mapping[str, Sequence[Verdict]], use: str) -> str:
    verdict, *others = map(_deciding, by_set.values())
    own, tests = verdict["outcome"], [each["outcome"] for each in others]
    if own == "worse" and verdict["best_baseline"] == SELF_CONSISTENCY:
        return "use self-consistency where you can afford several samples, and see what the probe adds to it."
    if own == "worse" or verdict.get("tied"):
        return "use the baseline; or extract other signals and pools, and probe again."
    if own != "better":
        return "add problems, and probe again."
    if not tests:
        return "test it on another kind of problem, with `--test`."
    if "worse" in tests:
        return "read its errors on the test sets, and train on data that is more like them."
    return use if set(tests) == {"better"} else "add problems to the test sets, before you rely on it there."


def _cautions(results: ProbeResults | TargetResults) -> list[str]:
    return [caution for each in results["evaluations"] for caution in verdicts.cautions(each)]


def _probe(results: ProbeResults) -> Finding:
    by_set, details, kinds = {}, [], verdicts.auc_names(results)
    for each in results["evaluations"]:
        name, probe = list(verdicts.probes_of(each).items())[-1]
        by_set[each["name"]] = probe["verdict"], probe["within_problem_verdict"]
        parts = [
            f"{kind[0].lower()}{kind[1:]} {bracketed(own)}, "
            f"to the best baseline's {number(best.value)} ({verdict['outcome']})"
            for kind, (verdict, own, best, *_) in zip(kinds, verdicts.against_best(probe), strict=False)
            if verdict["best_baseline"]
        ]
        details.append(f"{each['name']}: {'; '.join(parts) or verdicts.relabelled(results, probe['reason'] or '')}.")
    use = "put it to work with `probekit solve` or `serve`, or test whether it is causal with `probekit steer`."
    use = "apply it to new data with `probekit score`." if results.get("label") else use
    inverted = [*verdicts.inversions(results)[:_MOST_DETAILS], *cross_inversions(results)]
    details = [*verdicts.label_sentences(results), *details[:_MOST_DETAILS], *_cautions(results), *inverted]
    return Finding(_headline(name, by_set), details, _next_for_probe(by_set, use))


def _target(results: TargetResults) -> Finding:
    by_set = {each["name"]: [target_verdict(each, results["target"])] for each in results["evaluations"]}
    sentences = [targets.verdict_sentence(results, each) for each in results["evaluations"][:_MOST_DETAILS]]
    advice = _next_for_probe(by_set, "read its worst errors, to see what it has learnt.")
    details = [targets.label_sentence(results), *sentences, *_cautions(results), *cross_inversions(results)]
    return Finding(_headline("probe", by_set), details, advice)


def _probe_plots(folder: Path, results: ProbeResults) -> Figures:
    arrays, live = read_arrays(folder), results.get("live")
    unfinished = live["partial"]["sets"] if live and has_replies(results) else []
    geometry = partial(probe_figures.plot_geometry, results, arrays, embed)
    return {
        "baselines": partial(probe_figures.plot_baselines, results),
        "cross": partial(cross.plot_cross, results) if "cross" in results else None,
        "learning_curve": partial(probe_figures.plot_learning_curve, results) if "stack" in results else None,
        "signal_by_set": partial(probe_figures.plot_signal_table, results),
        "auc_by_layer": partial(layer_figures.plot_auc_by_layer, results),
        "calibration": partial(probe_figures.plot_calibration, results),
        "by_tokens_seen": partial(probe_figures.plot_by_tokens, unfinished) if unfinished else None,
        "geometry_selected": partial(geometry, selected=True),
        "geometry_by_signal": partial(geometry, selected=False),
        **confidence_figures(results["confidence"]["sets"]),
    }


def _target_plots(folder: Path, results: TargetResults) -> Figures:
    return {
        "baselines": partial(target_figures.plot_baselines, results),
        "cross": partial(cross.plot_cross, results) if "cross" in results else None,
        "by_layer": partial(layer_figures.plot_target_by_layer, results),
        "predictions": None if results["classes"] else partial(target_figures.plot_predictions, results, folder),
    }


class ProbePage(Page[Any]):
    template = Path(__file__).with_name("probe.html")
    helpers = (cross, probe_tables, targets, verdicts, viewer)
    slow_figures = ("geometry_selected", "geometry_by_signal")

    def finding(self) -> Finding:
        return _probe(self.results)

    def tables(self) -> Tables:
        tables: Tables = {"evaluations": [], "baselines": [], "features": [], "stacked": [], "cross": []}
        for each in self.results["evaluations"]:
            name, stacked = each["name"], each.get("stacked")
            calibration = ("ece", "brier") if "ece" in each else ()
            tables["evaluations"].append(measurement(each, *calibration, set=name))
            tables["baselines"] += [measurement(row, set=name, baseline=key) for key, row in each["baselines"].items()]
            if stacked:
                tables["stacked"].append(measurement(stacked, *calibration, set=name, baseline=None))
                for key, row in stacked["baselines"].items():
                    leads = {metric: gap for metric, gap in intervals_in(row).items() if metric.endswith("difference")}
                    tables["stacked"].append(Measurement({"set": name, "baseline": key}, leads))
        for each in self.results["features"]:
            feature = {key: each[key] for key in ("signal", "layer", "pool")}
            tables["features"] += [measurement(row, set=name, **feature) for name, row in each["sets"].items()]
        tables["cross"] = [
            measurement(each, train=each["train"], test=each["test"]) for each in self.results.get("cross", ())
        ]
        return tables

    def figures(self) -> Figures:
        return _probe_plots(self.folder, self.results)

    def summary(self) -> Parts:
        return verdicts.probe_summary(self.results) + cross.cross_summary(self.results)

    @cached_property
    def _viewer(self) -> Any:
        return read_if_current(self.folder / VIEWER, inputs=self.results["inputs"]) or {}

    @cached_property
    def traces(self) -> list[viewer.TracePanel]:
        return viewer.error_panels(self.results, self._viewer.get("examples", []))

    @property
    def explanation(self) -> object:
        return self._viewer.get("explanation")


class TargetPage(ProbePage):
    template = Path(__file__).with_name("target.html")

    def finding(self) -> Finding:
        return _target(self.results)

    def tables(self) -> Tables:
        return {name: table for name, table in super().tables().items() if name != "stacked"}

    def figures(self) -> Figures:
        return _target_plots(self.folder, self.results)

    def summary(self) -> Parts:
        return targets.target_summary(self.results)
