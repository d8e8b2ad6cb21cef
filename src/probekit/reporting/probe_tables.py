"""The tables on the pages of `probe` and `compare`. Each row stands by itself, so that it reads as CSV too."""

from probekit.reporting.probe_figures import table_columns
from probekit.reporting.wording import BASELINE_NAMES, KINDS, Figures, auc, difference, feature_name, number, relabelled

Rows = list[list[object]]
_WITHIN = "within_problem_"


def _aucs(figures: Figures) -> list[str]:
    return [auc(figures), auc(figures, _WITHIN)]


def _remark(results: Figures, figures: Figures) -> str:
    return relabelled(results, figures["reason"] or figures[f"{_WITHIN}reason"] or "")


def baselines_rows(results: Figures) -> Rows:
    rows: Rows = [
        ["Set", "Predictor", "Pooled AUC", "Probe minus it", "Within-problem AUC", "Probe minus it", "Remark"]
    ]
    for each in results["evaluations"]:
        rows.append([each["name"], "probe", auc(each), "", auc(each, _WITHIN), "", _remark(results, each)])
        for name, baseline in each["baselines"].items():
            if baseline["auc"] is not None or baseline["reason"] != each["reason"]:
                figures = [cell(baseline, prefix) for prefix in KINDS for cell in (auc, difference)]
                remark = relabelled(results, baseline["reason"]) if baseline["auc"] is None else ""
                rows.append([each["name"], BASELINE_NAMES[name], *figures, remark])
    return rows


def signals_rows(results: Figures) -> Rows:
    rows: Rows = [["Signal", "Set", "Traces", *KINDS.values(), "Remark"]]
    for signal in results["signals"]:
        for name, role in table_columns(results):
            cell = signal["sets"][name]
            rows.append(
                [feature_name(signal), f"{name} ({role})", cell["traces"], *_aucs(cell), _remark(results, cell)]
            )
    return rows


def tokens_seen_rows(results: Figures) -> Rows:
    rows: Rows = [["Set", "Tokens seen", "Traces", relabelled(results, "Right"), *KINDS.values(), "ECE", "Brier score"]]
    for each in results["live"]["partial"]["sets"]:
        for at in each["by_tokens"]:
            counts = [at[name] for name in ("tokens", "traces", "right")]
            rows.append([each["name"], *counts, *_aucs(at), number(at["ece"]), number(at["brier"])])
    return rows


def data_rows(results: Figures) -> Rows:
    classes = [relabelled(results, name) for name in ("Right", "Wrong")]
    left_out = ["Left out: cut off", "unlabelled", "empty", "also in a test set", "repeated", "no span"]
    rows: Rows = [["Set", "Problems", "With both outcomes", *classes, *left_out]]
    first, *tests = results["evaluations"]
    for each in (first, *results["training_sets"], *tests):
        counts = [each[name] for name in ("name", "problems", "mixed_problems", "right", "wrong")]
        rows.append([*counts, *each["excluded"].values(), each["unscored"]])
    return rows


def runs_rows(results: Figures) -> Rows:
    runs = ([run["name"], run["model"], feature_name(run["selected"])] for run in results["runs"])
    return [["Run", "Model", "Selected probe"], *runs]


def selected_rows(results: Figures) -> Rows:
    reference = results["runs"][0]["name"]
    rows: Rows = [["Run", "Set", "Shared problems", "Measure", reference, "This run", "Difference", "Remark"]]
    for each in results["comparisons"]:
        name = each["set"] + (f" against {each['reference_set']}" if each["set"] != each["reference_set"] else "")
        lead, pair = [each["run"], name, each["problems"]], each["selected"]
        before, after = each["accuracy"]["reference"], each["accuracy"]["other"]
        share = "Share positive" if results.get("label") else "Accuracy"
        rows.append([*lead, share, number(before), number(after), number(after - before, sign="+"), ""])
        for prefix, kind in KINDS.items():
            figures = [auc(pair["reference"], prefix), auc(pair["other"], prefix), difference(pair, prefix)]
            rows.append([*lead, kind, *figures, relabelled(results, pair[f"{prefix}reason"] or "")])
    return rows
