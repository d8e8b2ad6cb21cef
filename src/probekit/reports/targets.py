"""The sentences and tables of a probe of a number, or of several classes."""

from collections.abc import Mapping
from typing import Any

from probekit.core.stats.intervals import Interval
from probekit.probes.analysis.results import TargetResults
from probekit.probes.results import Verdict
from probekit.probes.targets.results import CHANCE, METRICS, TargetEvaluation, metric_of
from probekit.probes.targets.verdict import target_verdict
from probekit.reports.cross import cross_summary
from probekit.reports.probe_tables import with_left_out
from probekit.reports.verdicts import ANSWERS, baseline_name, cautions, marked_name, measured_baselines, more_problems
from probekit.reports.wording import METRIC_NAMES, Parts, Rows, bracketed, feature_name, listed, number, signed


def metrics_of(results: TargetResults, row: Mapping[str, Any]) -> list[Interval]:
    return [metric_of(row, name) for name in METRICS[results["target"]]]


def metric_names(results: TargetResults) -> list[str]:
    return [METRIC_NAMES[name] for name in METRICS[results["target"]]]


def label_sentence(results: TargetResults) -> str:
    assert results["label"]
    kind = f"with the classes {listed(results['classes'], 8)}" if results["classes"] else "a number"
    return f"The label is the column {results['label']['column']!r}, {kind}."


def verdict_sentence(results: TargetResults, evaluation: TargetEvaluation) -> str:
    verdict, own = target_verdict(evaluation, results["target"]), metrics_of(results, evaluation)
    if not (best := verdict["best_baseline"]):
        return f"{evaluation['name']}: undefined, since {verdict['reason']}."
    (first, second), rival = metric_names(results), evaluation["baselines"][best]
    inverted = "The probe is inverted here." if own[0].sign(about=CHANCE[results["target"]]) < 0 else ""
    sentences = (
        f"{evaluation['name']}: {first} {bracketed(own[0])}, and {second.replace('Acc', 'acc')} {bracketed(own[1])}.",
        f"The best baseline, {baseline_name(best)}, has {number(metrics_of(results, rival)[0].value)}:",
        f"a difference of {signed(metric_of(rival, 'difference'))}.",
        f"There is no verdict: {verdict['reason']}." if _is_stuck(verdict) else more_problems(verdict),
        inverted,
    )
    return " ".join(filter(None, sentences))


def _is_stuck(verdict: Verdict) -> bool:
    return verdict["outcome"] == "can't tell" and not verdict.get("more_problems")


def baselines_rows(results: TargetResults) -> Rows:
    rows: Rows = [["Set", "Predictor", *metric_names(results), f"Probe's lead in {metric_names(results)[0]}"]]
    for each in results["evaluations"]:
        rows.append([each["name"], "probe", *map(bracketed, metrics_of(results, each)), ""])
        for name in measured_baselines(results):
            own, lead = metrics_of(results, each["baselines"][name]), metric_of(each["baselines"][name], "difference")
            rows.append([each["name"], baseline_name(name), *map(bracketed, own), signed(lead)])
    return rows


def class_rows(results: TargetResults) -> Rows:
    header = ["Set", "Class", "Traces", "AUC against the rest", *(f'Taken for "{name}"' for name in results["classes"])]
    return [header] + [
        [each["name"], own["name"], own["traces"], bracketed(metric_of(own, "auc")), *own["predicted"]]
        for each in results["evaluations"]
        for own in each.get("classes", ())
    ]


def data_rows(results: TargetResults) -> Rows:
    sets = results["evaluations"]
    rows: Rows = [["Set", "Problems", "Traces"], *([each["name"], each["problems"], each["traces"]] for each in sets)]
    return with_left_out(rows, sets)


def target_summary(results: TargetResults) -> Parts:
    rows: Rows = [["set", "traces", *metric_names(results), "best baseline", "beats them all?"]]
    remarks = []
    for each in results["evaluations"]:
        verdict, own = target_verdict(each, results["target"]), metrics_of(results, each)
        best, scored = verdict["best_baseline"], each["traces"] - each["unscored"]
        rival = f"{number(metrics_of(results, each['baselines'][best])[0].value)} {best}" if best else "-"
        rows.append([marked_name(each), scored, *map(bracketed, own), rival, ANSWERS[verdict["outcome"]].lower()])
        reason = each["reason"] or (_is_stuck(verdict) and verdict["reason"])
        remarks += [*cautions(each), *([f"{each['name']}: {reason}."] if reason else [])]
        remarks += [f"The probe is inverted on {each['name']}."] * (own[0].sign(about=CHANCE[results["target"]]) < 0)
    selected = f"Selected: {feature_name(results['selected'])}"
    return [label_sentence(results), selected, rows, *remarks, *cross_summary(results)]
