"""The tables of `probe` and `compare`. Each row stands by itself, so that it reads as CSV too."""

from itertools import product

from probekit.analysis.results import ComparisonResults, ProbeResults
from probekit.probing.results import (
    PartialResults,
)
from probekit.reporting.verdicts import AUC_NAMES, baseline_name, probes_of, relabelled
from probekit.reporting.wording import Parts, Rows, bracketed, feature_name, number, signed
from probekit.stats.results import Aucs, aucs_of, differences_of


def members_rows(results: ProbeResults) -> Rows:
    members = ([feature_name(each), number(each["coefficient"])] for each in results["stack"]["members"])
    return [["Feature", "Log-odds for one standard deviation of its probe"], *members]


def three_aucs_rows(results: ProbeResults) -> Rows:
    """The selected feature's name stands beside three in-distribution AUCs, which answer different questions."""
    selected, name = results["selected"], results["evaluations"][0]["name"]
    signal = next(each for each in results["signals"] if each["signal"] == selected["signal"])
    fixed = next(each for each in results["features"] if feature_name(each) == feature_name(selected))
    return [
        ["Shown in", "Each fold chooses", *AUC_NAMES],
        ["The verdict", "its signal, layer, pool and penalty", *_aucs(results["evaluations"][0])],
        ["Each signal on each set", "its layer, pool and penalty", *_aucs(signal["sets"][name])],
        ["AUC by layer", "its penalty alone", *_aucs(fixed["sets"][name])],
    ]


def _aucs(row: Aucs) -> list[str]:
    return list(map(bracketed, aucs_of(row)))


def _remark(results: ProbeResults, row: Aucs) -> str:
    return relabelled(results, row["reason"] or row["within_problem_reason"] or "")


def baselines_rows(results: ProbeResults) -> Rows:
    leads = [f"{name.capitalize()} minus it" for name in probes_of(results["evaluations"][0])]
    rows: Rows = [["Set", "Predictor", AUC_NAMES[0], *leads, AUC_NAMES[1], *leads, "Remark"]]
    for each in results["evaluations"]:
        probes, blank = probes_of(each), [""] * len(leads)
        for name, probe in probes.items():
            pooled, within = _aucs(probe)
            rows.append([each["name"], name, pooled, *blank, within, *blank, _remark(results, probe)])
        for name, baseline in each["baselines"].items():
            if baseline["auc"] is not None or baseline["reason"] != each["reason"]:
                gaps = [list(map(signed, differences_of(probe["baselines"][name]))) for probe in probes.values()]
                cells = [cell for auc, *own in zip(_aucs(baseline), *gaps, strict=True) for cell in (auc, *own)]
                remark = _remark(results, baseline) if baseline["auc"] is None else ""
                rows.append([each["name"], baseline_name(name), *cells, remark])
    return rows


def table_columns(results: ProbeResults) -> list[tuple[str, str]]:
    """Each set's name and role. A lone training set is the in-distribution one, and is not repeated."""
    pooled, *tests = results["evaluations"]
    apart = results["training_sets"] if len(results["training_sets"]) > 1 else []
    return [(each["name"], "train") for each in (pooled, *apart)] + [(each["name"], "test") for each in tests]


def signals_rows(results: ProbeResults) -> Rows:
    rows: Rows = [["Signal", "Set", "Traces", *AUC_NAMES, "Remark"]]
    for signal, (name, role) in product(results["signals"], table_columns(results)):
        cell = signal["sets"][name]
        rows.append([feature_name(signal), f"{name} ({role})", cell["traces"], *_aucs(cell), _remark(results, cell)])
    return rows


def tokens_seen_rows(results: ProbeResults, partial: PartialResults) -> Rows:
    header = ["Set", "Tokens seen", "Traces", relabelled(results, "Right"), *AUC_NAMES, "ECE", "Brier score"]
    return [header] + [
        [each["name"], at["tokens"], at["traces"], at["right"], *_aucs(at), number(at["ece"]), number(at["brier"])]
        for each in partial["sets"]
        for at in each["by_tokens"]
    ]


def data_rows(results: ProbeResults) -> Rows:
    classes = [relabelled(results, name) for name in ("Right", "Wrong")]
    left_out = ["Left out: cut off", "unlabelled", "empty", "also in a test set", "repeated", "no span"]
    rows: Rows = [["Set", "Problems", "With both outcomes", *classes, *left_out]]
    first, *tests = results["evaluations"]
    for each in (first, *results["training_sets"], *tests):
        counts = each["problems"], each["mixed_problems"], each["right"], each["wrong"]
        rows.append([each["name"], *counts, *each["excluded"].values(), each["unscored"]])
    return rows


def comparison_summary(results: ComparisonResults) -> Parts:
    rows: Rows = [["run", "set", "problems", f"pooled AUC minus {results['runs'][0]['name']}'s", "within-problem"]]
    for each in results["comparisons"]:
        rows.append([each["run"], each["set"], each["problems"], *map(signed, differences_of(each["selected"]))])
    return [rows]


def runs_rows(results: ComparisonResults) -> Rows:
    runs = ([run["name"], run["model"], feature_name(run["selected"])] for run in results["runs"])
    return [["Run", "Model", "Selected probe"], *runs]


def selected_rows(results: ComparisonResults) -> Rows:
    reference, share = results["runs"][0]["name"], "Share positive" if results.get("label") else "Accuracy"
    rows: Rows = [["Run", "Set", "Shared problems", "Measure", reference, "This run", "Difference", "Remark"]]
    for each in results["comparisons"]:
        name = each["set"] + (f" against {each['reference_set']}" if each["set"] != each["reference_set"] else "")
        lead, pair = [each["run"], name, each["problems"]], each["selected"]
        before, after = each["accuracy"]["reference"], each["accuracy"]["other"]
        rows.append([*lead, share, number(before), number(after), number(after - before, "+.2f"), ""])
        columns = AUC_NAMES, _aucs(pair["reference"]), _aucs(pair["other"]), differences_of(pair)
        for *cells, gap in zip(*columns, strict=True):
            rows.append([*lead, *cells, signed(gap), relabelled(results, gap.reason or "")])
    return rows
