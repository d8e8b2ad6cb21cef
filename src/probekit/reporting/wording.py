"""Results in plain words, for the page and the terminal alike."""

from collections.abc import Mapping, Sequence
from typing import Any

Figures = Mapping[str, Any]

KINDS = {"": "Pooled AUC", "within_problem_": "Within-problem AUC"}  # by the prefix of their keys
SIGNAL_NAMES = {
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
_ANSWERS = {"better": "Yes.", "worse": "No.", "can't tell": "Can't tell.", "undefined": "Undefined."}


def number(value: float | None, interval: Sequence[float] | None = None, sign: str = "") -> str:
    if value is None:
        return "undefined"
    return f"{value:{sign}.2f}" + (f" [{interval[0]:{sign}.2f}, {interval[1]:{sign}.2f}]" if interval else "")


def auc(figures: Figures, prefix: str = "") -> str:
    return number(figures[f"{prefix}auc"], figures[f"{prefix}auc_ci"])


def difference(figures: Figures, prefix: str = "") -> str:
    return number(figures[f"{prefix}difference"], figures[f"{prefix}difference_ci"], "+")


def placement(feature: Figures) -> str:
    parts = [
        None if feature["layer"] is None else f"layer {feature['layer']}",
        feature["pool"] and f"{feature['pool']} pool",
    ]
    return ", ".join(part for part in parts if part)


def feature_name(feature: Figures) -> str:
    return ", ".join(filter(None, [SIGNAL_NAMES[feature["signal"]], placement(feature)]))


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


def results_lines(results: Figures) -> list[str]:
    lines = [f"Selected: {feature_name(results['selected'])} (by {results['selection']['criterion']} AUC)"]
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
    return lines + _aligned(rows) + remarks


def comparison_lines(results: Figures) -> list[str]:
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
    return _aligned(rows)


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
