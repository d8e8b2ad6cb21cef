"""The sentences and tables of `probe` and `compare`. Each row stands by itself, so that it reads as CSV too."""

import re
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from probekit.analysis.results import ComparisonResults, ProbeResults
from probekit.probing.results import Evaluation, PartialResults, Verdict
from probekit.reporting.wording import Parts, Rows, bracketed, feature_name, number, signed
from probekit.stats.intervals import Interval
from probekit.stats.results import Aucs, aucs_of, differences_of

AUC_NAMES = ("Pooled AUC", "Within-problem AUC")  # in the order of an `AucPair`
BASELINE_NAMES = {
    "length": "length",
    "logprob": "mean log-probability",
    "confidence": "token confidence",
    "text": "TF-IDF of the text",
    "question_only": "question alone",
    "shuffled": "shuffled labels",
}
_LABEL_TERMS = {"right": "positive", "wrong": "negative", "Right": "Positive", "Wrong": "Negative"}
_LABEL_TERMS |= {"answer": "trace", "answers": "traces"}
_ANSWERS = {"better": "Yes", "worse": "No", "can't tell": "Can't tell", "undefined": "Undefined"}


class BestBaseline(NamedTuple):
    """The probe against the best baseline, by one kind of AUC."""

    verdict: Verdict
    probe: Interval
    baseline: Interval
    difference: Interval


def relabelled(results: ProbeResults | ComparisonResults, text: str) -> str:
    """One of our own sentences, in the terms of the user's label if there is one."""
    if not results.get("label"):
        return text
    return re.sub(r"\b([Rr]ight|[Ww]rong|answers?)\b", lambda word: _LABEL_TERMS[word[0]], text)


def against_best(evaluation: Evaluation) -> list[BestBaseline]:
    """Pooled, and within problems."""
    found = []
    for kind, verdict in enumerate((evaluation["verdict"], evaluation["within_problem_verdict"])):
        best = evaluation["baselines"].get(verdict["best_baseline"] or "")
        baseline = (aucs_of(best)[kind], differences_of(best)[kind]) if best else (Interval(), Interval())
        found.append(BestBaseline(verdict, aucs_of(evaluation)[kind], *baseline))
    return found


def verdicts(evaluation: Evaluation) -> Iterator[tuple[str, str, str]]:
    """Each kind of AUC, and whether the probe beats the best baseline: in a word, and then in a sentence."""
    for kind, (verdict, probe, baseline, difference) in zip(AUC_NAMES, against_best(evaluation), strict=True):
        outcome, best = verdict["outcome"], verdict["best_baseline"]
        why = f"The AUC is undefined here: {verdict['reason']}."
        if best:
            endings = {"better": "the probe beats every baseline that was measured", "worse": "the baseline is better"}
            ending = endings.get(outcome) or str(verdict["reason"])
            why = (
                f"The probe scores {bracketed(probe)}, and the best baseline, {BASELINE_NAMES[best]}, "
                f"{number(baseline.value)}: a difference of {signed(difference)}. "
                f"{ending[0].upper()}{ending[1:]}. {_unmeasured(verdict)}"
            )
        yield kind, _ANSWERS[outcome], why.strip()
        if evaluation["auc"] is None:  # the same reason holds within problems
            return


def _unmeasured(verdict: Verdict) -> str:
    names = " and ".join(BASELINE_NAMES[name] for name in verdict["unmeasured"])
    return names and f"Not measured, for want of the topk signal: {names}."


def label_sentences(results: ProbeResults) -> list[str]:
    if not (label := results.get("label")):
        return []
    return [f"The label is {label['column']}: a trace is positive if that is {' or '.join(label['positive'])}."]


def probe_summary(results: ProbeResults) -> Parts:
    selected = f"Selected: {feature_name(results['selected'])} (by {results['selection']['criterion']} AUC)"
    rows: Rows = [["set", "traces", "AUC", "probe", "best baseline", "beats it?"]]
    remarks = []
    for each in results["evaluations"]:
        leads = [each["name"], str(each["traces"]), "pooled"], ["", "", "within-problem"]
        for lead, (verdict, probe, baseline, _) in zip(leads, against_best(each), strict=True):
            best = verdict["best_baseline"] and f"{number(baseline.value)} {verdict['best_baseline']}"
            rows.append([*lead, bracketed(probe), best or "-", _ANSWERS[verdict["outcome"]].lower()])
        if reason := each["reason"] or each["within_problem_reason"]:
            remarks.append(f"{each['name']}: {reason}.")
        if unmeasured := _unmeasured(each["verdict"]):
            remarks.append(f"{each['name']}: {unmeasured}")
    if results["selected"]["signal"] == "ig" and (live := results.get("live")):
        remarks.append(f"This probe cannot run live. live-probe reads {feature_name(live['selected'])}.")
    return [*label_sentences(results), selected, rows, *(relabelled(results, remark) for remark in remarks)]


def _aucs(row: Aucs) -> list[str]:
    return list(map(bracketed, aucs_of(row)))


def _remark(results: ProbeResults, row: Aucs) -> str:
    return relabelled(results, row["reason"] or row["within_problem_reason"] or "")


def baselines_rows(results: ProbeResults) -> Rows:
    rows: Rows = [["Set", "Predictor", AUC_NAMES[0], "Probe minus it", AUC_NAMES[1], "Probe minus it", "Remark"]]
    for each in results["evaluations"]:
        pooled, within = _aucs(each)
        rows.append([each["name"], "probe", pooled, "", within, "", _remark(results, each)])
        for name, baseline in each["baselines"].items():
            if baseline["auc"] is not None or baseline["reason"] != each["reason"]:
                (pooled, within), gaps = _aucs(baseline), list(map(signed, differences_of(baseline)))
                remark = _remark(results, baseline) if baseline["auc"] is None else ""
                rows.append([each["name"], BASELINE_NAMES[name], pooled, gaps[0], within, gaps[1], remark])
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
