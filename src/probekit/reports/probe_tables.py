"""The tables of `probe` and `compare`. Each row stands by itself, so that it reads as CSV too."""

from collections.abc import Sequence
from itertools import chain, product

from probekit.core.stats.results import Aucs, aucs_of, differences_of
from probekit.probes.analysis.results import ComparisonResults, ProbeResults
from probekit.probes.results import (
    Evaluation,
    PartialResults,
)
from probekit.probes.targets.results import TargetEvaluation
from probekit.reports.verdicts import AUC_NAMES, auc_names, baseline_name, measured_baselines, probes_of, relabelled
from probekit.reports.wording import Parts, Rows, bracketed, feature_name, number, signed

_LEFT_OUT = {
    "cut_off": "cut off",
    "unlabelled": "unlabelled",
    "empty": "empty",
    "in_test_set": "also in a test set",
    "repeated": "repeated",
    "not_finite": "NaN or infinite",
    "unscored": "no score",
}


def members_rows(results: ProbeResults) -> Rows:
    members = ([feature_name(each), number(each["coefficient"])] for each in results["stack"]["members"])
    return [["Feature", "Log-odds for one standard deviation of its probe"], *members]


def three_aucs_rows(results: ProbeResults) -> Rows:
    """The selected feature's name stands beside three in-distribution AUCs, which answer different questions."""
    selected, name = results["selected"], results["evaluations"][0]["name"]
    signal = next(each for each in results["signals"] if each["signal"] == selected["signal"])
    fixed = next(each for each in results["features"] if feature_name(each) == feature_name(selected))
    return [
        ["Shown in", "Each fold chooses", *auc_names(results)],
        ["The verdict", "its signal, layer, pool and penalty", *_aucs(results["evaluations"][0], results)],
        ["Each signal on each set", "its layer, pool and penalty", *_aucs(signal["sets"][name], results)],
        ["AUC by layer", "its penalty alone", *_aucs(fixed["sets"][name], results)],
    ]


def _aucs(row: Aucs, results: ProbeResults | None = None) -> Sequence[str]:
    """With `results`, only the kinds that apply to them."""
    return list(map(bracketed, aucs_of(row)))[: len(auc_names(results) if results else AUC_NAMES)]


def _remark(results: ProbeResults, row: Aucs) -> str:
    within = row["within_problem_reason"] if auc_names(results)[1:] else None
    return relabelled(results, row["reason"] or within or "")


def _without_blank_remarks(rows: Rows) -> Rows:
    return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]


def baselines_rows(results: ProbeResults) -> Rows:
    probes, kinds = probes_of(results["evaluations"][0]), auc_names(results)
    leads = ((kind, *(f"{name.capitalize()}'s lead, {kind.split()[0].lower()}" for name in probes)) for kind in kinds)
    rows: Rows = [["Set", "Predictor", *chain(*leads), "Remark"]]
    for each in results["evaluations"]:
        probes = probes_of(each)
        for name, probe in probes.items():
            cells = chain(*((auc, *[""] * len(probes)) for auc in _aucs(probe, results)))
            rows.append([each["name"], name, *cells, _remark(results, probe)])
        for name, baseline in ((name, each["baselines"][name]) for name in measured_baselines(results)):
            if baseline["auc"] is not None or baseline["reason"] != each["reason"]:
                gaps = [map(signed, differences_of(probe["baselines"][name])) for probe in probes.values()]
                cells = chain(*zip(_aucs(baseline, results), *gaps, strict=False))
                remark = _remark(results, baseline) if baseline["auc"] is None else ""
                rows.append([each["name"], baseline_name(name), *cells, remark])
    return _without_blank_remarks(rows)


def table_columns(results: ProbeResults) -> list[tuple[str, str]]:
    """Each set's name and role. A lone training set is the in-distribution one, and is not repeated."""
    pooled, *tests = results["evaluations"]
    apart = results["training_sets"] if len(results["training_sets"]) > 1 else []
    return [(each["name"], "train") for each in (pooled, *apart)] + [(each["name"], "test") for each in tests]


def signals_rows(results: ProbeResults) -> Rows:
    rows: Rows = [["Signal", "Set", "Traces", *auc_names(results), "Remark"]]
    for signal, (name, role) in product(results["signals"], table_columns(results)):
        cell = signal["sets"][name]
        rows.append(
            [feature_name(signal), f"{name} ({role})", cell["traces"], *_aucs(cell, results), _remark(results, cell)]
        )
    return _without_blank_remarks(rows)


def layers_rows(results: ProbeResults, most: int) -> Rows:
    """Empty if it would have over `most` rows."""
    rows: Rows = [
        [feature_name(feature), each["name"], *_aucs(feature["sets"][each["name"]], results)]
        for each, feature in product(results["evaluations"], results["features"])
    ]
    return [["Feature", "Set", *auc_names(results)], *rows] if len(rows) <= most else []


def tokens_seen_rows(results: ProbeResults, partial: PartialResults) -> Rows:
    header = ["Set", "Tokens seen", "Traces", relabelled(results, "Right"), *AUC_NAMES, "ECE", "Brier score"]
    return [header] + [
        [each["name"], at["tokens"], at["traces"], at["right"], *_aucs(at), number(at["ece"]), number(at["brier"])]
        for each in partial["sets"]
        for at in each["by_tokens"]
    ]


def data_rows(results: ProbeResults) -> Rows:
    first, *tests = results["evaluations"]
    sets = [first, *results["training_sets"], *tests]
    rows: Rows = [
        ["Set", "Problems", "With both outcomes", *(relabelled(results, each) for each in ("Right", "Wrong"))]
    ]
    rows += [[each["name"], each["problems"], each["mixed_problems"], each["right"], each["wrong"]] for each in sets]
    return with_left_out(rows, sets)


def with_left_out(rows: Rows, sets: Sequence[Evaluation | TargetEvaluation]) -> Rows:
    """A row for each set gains a column for each cause that occurs."""
    counts = [each["excluded"] | {"unscored": each["unscored"]} for each in sets]
    causes = [cause for cause in _LEFT_OUT if any(own.get(cause) for own in counts)]
    more: Rows = [
        [f"Left out: {_LEFT_OUT[cause]}" for cause in causes],
        *([own.get(cause, 0) for cause in causes] for own in counts),
    ]
    return [[*row, *cells] for row, cells in zip(rows, more, strict=True)]


def comparison_summary(results: ComparisonResults) -> Parts:
    rows: Rows = [["run", "set", "problems", f"pooled AUC minus {results['runs'][0]['name']}'s", "within-problem"]]
    for each in results["comparisons"]:
        rows.append([each["run"], each["set"], each["problems"], *map(signed, differences_of(each["selected"]))])
    return [rows]


def runs_rows(results: ComparisonResults) -> Rows:
    runs = ([run["name"], run["model"], feature_name(run["selected"])] for run in results["runs"])
    return [["Run", "Model", "Selected probe"], *runs]


def selected_rows(results: ComparisonResults) -> Rows:
    reference, share = (
        results["runs"][0]["name"],
        "Share positive" if results.get("label") else "Share right, of the traces used",
    )
    rows: Rows = [["Run", "Set", "Shared problems", "Measure", reference, "This run", "Difference", "Remark"]]
    for each in results["comparisons"]:
        name = each["set"] + (f" against {each['reference_set']}" if each["set"] != each["reference_set"] else "")
        lead, pair = [each["run"], name, each["problems"]], each["selected"]
        before, after = each["accuracy"]["reference"], each["accuracy"]["other"]
        rows.append([*lead, share, number(before), number(after), number(after - before, "+.2f"), ""])
        columns = AUC_NAMES, _aucs(pair["reference"]), _aucs(pair["other"]), differences_of(pair)
        for *cells, gap in zip(*columns, strict=True):
            rows.append([*lead, *cells, signed(gap), relabelled(results, gap.reason or "")])
    return _without_blank_remarks(rows)
