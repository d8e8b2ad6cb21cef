"""The sentences, tables and figures of a probe of a number, or of several classes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from probekit.analysis.results import TargetResults
from probekit.probing.outputs import read_predictions
from probekit.probing.targets.results import CHANCE, METRICS, TargetEvaluation, metric_of
from probekit.reporting.cross import cross_summary
from probekit.reporting.probe_tables import LEFT_OUT, without_zeros
from probekit.reporting.style import BLUE, GREY, GUIDE, dot_plot, panels_in_rows, short
from probekit.reporting.verdicts import ANSWERS, baseline_name, measured_baselines, more_problems
from probekit.reporting.wording import METRIC_NAMES, Parts, Rows, bracketed, feature_name, listed, number, signed
from probekit.stats.intervals import Interval

_MOST_DRAWN = 2000


def _metrics(results: TargetResults, row: Mapping[str, Any]) -> list[Interval]:
    return [metric_of(row, name) for name in METRICS[results["target"]]]


def metric_names(results: TargetResults) -> list[str]:
    return [METRIC_NAMES[name] for name in METRICS[results["target"]]]


def label_sentence(results: TargetResults) -> str:
    assert results["label"]
    kind = f"with the classes {listed(results['classes'], 8)}" if results["classes"] else "a number"
    return f"The label is the column {results['label']['column']!r}, {kind}."


def verdict_sentence(results: TargetResults, evaluation: TargetEvaluation) -> str:
    verdict, own = evaluation["verdict"], _metrics(results, evaluation)
    if not (best := verdict["best_baseline"]):
        return f"{evaluation['name']}: undefined, since {verdict['reason']}."
    (first, second), rival = metric_names(results), evaluation["baselines"][best]
    inverted = "The probe is inverted here." if own[0].sign(about=CHANCE[results["target"]]) < 0 else ""
    sentences = (
        f"{evaluation['name']}: {first} {bracketed(own[0])}, and {second.replace('Acc', 'acc')} {bracketed(own[1])}.",
        f"The best baseline, {baseline_name(best)}, has {number(_metrics(results, rival)[0].value)}:",
        f"a difference of {signed(metric_of(rival, 'difference'))}.",
        more_problems(verdict),
        inverted,
    )
    return " ".join(filter(None, sentences))


def baselines_rows(results: TargetResults) -> Rows:
    rows: Rows = [["Set", "Predictor", *metric_names(results), f"Probe's lead in {metric_names(results)[0]}"]]
    for each in results["evaluations"]:
        rows.append([each["name"], "probe", *map(bracketed, _metrics(results, each)), ""])
        for name in measured_baselines(results):
            own, lead = _metrics(results, each["baselines"][name]), metric_of(each["baselines"][name], "difference")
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
    rows: Rows = [["Set", "Problems", "Traces", *(f"Left out: {each}" for each in LEFT_OUT)]]
    for each in results["evaluations"]:
        rows.append([each["name"], each["problems"], each["traces"], *each["excluded"].values(), each["unscored"]])
    return without_zeros(rows)


def target_summary(results: TargetResults) -> Parts:
    rows: Rows = [["set", "traces", *metric_names(results), "best baseline", "beats them all?"]]
    remarks = []
    for each in results["evaluations"]:
        best, own = each["verdict"]["best_baseline"], _metrics(results, each)
        rival = f"{number(_metrics(results, each['baselines'][best])[0].value)} {best}" if best else "-"
        rows.append(
            [each["name"], each["traces"], *map(bracketed, own), rival, ANSWERS[each["verdict"]["outcome"]].lower()]
        )
        remarks += [f"{each['name']}: {each['reason']}."] if each["reason"] else []
        remarks += [f"The probe is inverted on {each['name']}."] * (own[0].sign(about=CHANCE[results["target"]]) < 0)
    selected = f"Selected: {feature_name(results['selected'])}"
    return [label_sentence(results), selected, rows, *remarks, *cross_summary(results)]


def plot_baselines(results: TargetResults) -> np.ndarray:
    baselines, chance = measured_baselines(results), CHANCE[results["target"]]
    axes = panels_in_rows(len(results["evaluations"]), 3.8, 0.6 + 0.22 * len(baselines), sharex=True, sharey=True)
    for each, panel in zip(results["evaluations"], axes, strict=True):
        values = [_metrics(results, row)[0] for row in (each, *map(each["baselines"].__getitem__, baselines))]
        dot_plot(panel, values, [BLUE, *[GREY] * len(baselines)], chance)
        panel.set(title=short(each["name"], 40), xlabel=f"{metric_names(results)[0]}, with its 95% interval")
    axes[0].set(xlim=(2 * chance - 1, 1), ylim=(len(baselines) + 0.5, -0.5))
    axes[0].set_yticks(range(len(baselines) + 1), ["probe", *(baseline_name(name)[:40] for name in baselines)])
    return axes


def plot_predictions(results: TargetResults, folder: Path) -> np.ndarray:
    table, axes = read_predictions(folder), panels_in_rows(len(results["evaluations"]), 3.2, 3)
    for each, panel in zip(results["evaluations"], axes, strict=True):
        own = table[table["set"] == each["name"]].sample(frac=1, random_state=0).head(_MOST_DRAWN)
        panel.scatter(own["label"], own["prediction"].astype(float), s=10, color=BLUE, alpha=0.4, linewidths=0)
        panel.axline((table["label"].mean(),) * 2, slope=1, **GUIDE)
        panel.set(title=short(each["name"]), xlabel="label", ylabel="prediction")
    return axes
