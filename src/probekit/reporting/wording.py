"""Results in plain words, for the page and the terminal alike."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from probekit.core.display import Table

Figures = Mapping[str, Any]
Parts = list[str | Table]

KINDS = {"": "Pooled AUC", "within_problem_": "Within-problem AUC"}  # by the prefix of their keys
_SIGNAL_NAMES = {
    "topk": "Top-k probabilities",
    "mlp": "MLP activations",
    "attention": "Attention scores",
    "ig": "Integrated Gradients",
    "residual": "Residual stream",
    "neurons": "MLP neurons",
}
BASELINE_NAMES = {
    "length": "length",
    "logprob": "mean log-probability",
    "confidence": "token confidence",
    "text": "TF-IDF of the text",
    "question_only": "question alone",
    "shuffled": "shuffled labels",
}
CERTAINTY_NAMES = {"assurance": "agreement weighted by the probe", "agreement": "agreement alone"}
_LABEL_TERMS = {"right": "positive", "wrong": "negative", "Right": "Positive", "Wrong": "Negative"}
_LABEL_TERMS |= {"answer": "trace", "answers": "traces"}
_ANSWERS = {"better": "Yes.", "worse": "No.", "can't tell": "Can't tell.", "undefined": "Undefined."}


def number(value: float | None, interval: Sequence[float] | None = None, sign: str = "") -> str:
    if value is None:
        return "undefined"
    return f"{value:{sign}.2f}" + (f" [{interval[0]:{sign}.2f}, {interval[1]:{sign}.2f}]" if interval else "")


def auc(figures: Figures, prefix: str = "") -> str:
    return number(figures[f"{prefix}auc"], figures[f"{prefix}auc_ci"])


def difference(figures: Figures, prefix: str = "") -> str:
    return number(figures[f"{prefix}difference"], figures[f"{prefix}difference_ci"], "+")


def signal_name(signal: str) -> str:
    return _SIGNAL_NAMES.get(signal, signal)


def placement(feature: Figures) -> str:
    parts = [
        None if feature["layer"] is None else f"layer {feature['layer']}",
        feature["pool"] and f"{feature['pool']} pool",
    ]
    return ", ".join(part for part in parts if part)


def feature_name(feature: Figures) -> str:
    return ", ".join(filter(None, [signal_name(feature["signal"]), placement(feature)]))


def label_sentences(results: Figures) -> list[str]:
    label = results.get("label")
    return (
        [f"The label is {label['column']}: a trace is positive if that is {' or '.join(label['positive'])}."]
        if label
        else []
    )


def relabelled(results: Figures, text: str) -> str:
    """One of our own sentences, in the terms of the user's label if there is one."""
    if not results.get("label"):
        return text
    return re.sub(r"\b([Rr]ight|[Ww]rong|answers?)\b", lambda word: _LABEL_TERMS[word[0]], text)


def verdict(evaluation: Figures, prefix: str) -> tuple[str, str]:
    """Whether the probe beats the best baseline, in a word and then in a sentence."""
    found = evaluation[f"{prefix}verdict"]
    outcome, best = found["outcome"], found["best_baseline"]
    if outcome == "undefined":
        return _ANSWERS[outcome], f"The AUC is undefined here: {found['reason']}."
    baseline = evaluation["baselines"][best]
    facts = (
        f"The probe scores {auc(evaluation, prefix)}, and the best baseline, {BASELINE_NAMES[best]}, "
        f"{number(baseline[f'{prefix}auc'])}: a difference of {difference(baseline, prefix)}."
    )
    endings = {"better": "the probe beats every baseline that was measured", "worse": "the baseline is better"}
    ending = endings.get(outcome) or found["reason"]
    return _ANSWERS[outcome], f"{facts} {ending[0].upper()}{ending[1:]}. {_unmeasured(found)}".strip()


def _unmeasured(found: Figures) -> str:
    names = " and ".join(BASELINE_NAMES[name] for name in found["unmeasured"])
    return names and f"Not measured, for want of the topk signal: {names}."


def probe_summary(results: Figures) -> Parts:
    lines = [
        *label_sentences(results),
        f"Selected: {feature_name(results['selected'])} (by {results['selection']['criterion']} AUC)",
    ]
    rows = [["set", "traces", "AUC", "probe", "best baseline", "beats it?"]]
    remarks = []
    for evaluation in results["evaluations"]:
        for prefix, kind in zip(KINDS, ("pooled", "within-problem"), strict=True):
            found = evaluation[f"{prefix}verdict"]
            best = found["best_baseline"]
            baseline = f"{number(evaluation['baselines'][best][f'{prefix}auc'])} {best}" if best else "-"
            lead = ["", ""] if prefix else [evaluation["name"], str(evaluation["traces"])]
            rows.append([*lead, kind, auc(evaluation, prefix), baseline, _ANSWERS[found["outcome"]][:-1].lower()])
        if reason := evaluation["reason"] or evaluation["within_problem_reason"]:
            remarks.append(f"{evaluation['name']}: {reason}.")
        if unmeasured := _unmeasured(evaluation["verdict"]):
            remarks.append(f"{evaluation['name']}: {unmeasured}")
    if results["selected"]["signal"] == "ig" and results["live"]:
        remarks.append(f"This probe cannot run live. live-probe reads {feature_name(results['live']['selected'])}.")
    return [*lines, rows, *(relabelled(results, remark) for remark in remarks)]


def comparison_summary(results: Figures) -> Parts:
    rows = [["run", "set", "problems", f"pooled AUC minus {results['runs'][0]['name']}'s", "within-problem"]]
    rows += [
        [
            each["run"],
            each["set"],
            str(each["problems"]),
            *(difference(each["selected"], prefix) for prefix in KINDS),
        ]
        for each in results["comparisons"]
    ]
    return [rows]
