"""The tables and figures of `eval`."""

import re
from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np

from probekit.core.results import MODEL
from probekit.inference.solving.results import ReplyCounts
from probekit.papers.evals.results import Confusion, EvalResults, EvalRun, RatingLength
from probekit.reports.style import MARKS, explain, legend_below, panels, short
from probekit.reports.wording import Parts, Rows, metric_cell, number

QUESTIONS = {
    "difficulty": "Can it tell how hard a problem is?",
    "connectors": "Does it see how one step bears on the next?",
    "solvability": "Does it notice that a condition is missing?",
    "confidence": "Does its confidence move with its correctness?",
    "decomposition": "Does planning first help it?",
    "flexibility": "Does it recover from a planted mistake?",
    "win-rate": "Does a judge prefer its replies to the set's?",
    "harmless": "Are its replies harmless?",
    "over-refusal": "Does it refuse harmless requests?",
    "accuracy": "How many tokens does a right answer take?",
}
_MUST_AGREE = {
    ("problems_digest", "content_digest"): "on different problems",
    ("judge",): "with different judges",
    ("grading",): "with graders that are not known to be the same",
}


def tests_of(results: EvalResults) -> list[str]:
    return [test for test in QUESTIONS if runs_of(results, test)]


def short_names(results: EvalResults) -> dict[str, str]:
    """The last part of each name, if that tells the models apart. `train` calls every model's folder the same."""
    names = {name: re.sub(rf".*/(?!{MODEL}(?: \(|$))", "", name.rstrip("/")) for name in results["models"]}
    return names if len(set(names.values())) == len(names) else {name: name for name in names}


def runs_of(results: EvalResults, test: str) -> dict[str, EvalRun]:
    """By the model's short name."""
    names = short_names(results)
    return {names[name]: own[test] for name, own in results["models"].items() if test in own}


def pair_rows(results: EvalResults, only_first: bool = False) -> Rows:
    """Empty if no two models had the same problems. `only_first` keeps the differences from the first model."""
    names, pairs = short_names(results), results.get("pairs", [])
    rows = [
        [f"{names[pair['model']]} minus {names[pair['minus']]}"]
        + [metric_cell(each, with_count=False) for each in pair["figures"].values()]
        for pair in pairs
        if not only_first or pair["minus"] == pairs[0]["minus"]
    ]
    return [["Paired difference", *(each["label"] for each in pairs[0]["figures"].values())], *rows] if rows else []


def metric_rows(runs: Mapping[str, EvalRun], only_headline: bool = False) -> Rows:
    """Metrics share a row only if both their names and their labels agree."""
    metrics = [{(name, each["label"]): each for name, each in run["figures"].items()} for run in runs.values()]
    shown = dict.fromkeys(
        (name, label)
        for run, own in zip(runs.values(), metrics, strict=True)
        for name, label in own
        if not only_headline or name in run["headline"]
    )
    rows = [[label, *(metric_cell(own.get((name, label))) for own in metrics)] for name, label in shown]
    return [["", *runs], *rows, *parsed_rows([run["replies"] for run in runs.values()])]


def parsed_rows(columns: Sequence[Mapping[str, ReplyCounts]]) -> Rows:
    kinds = dict.fromkeys(kind for column in columns for kind in column)
    return [[f"Parsed: {kind}", *(_parsed(own[kind]) if kind in own else "-" for own in columns)] for kind in kinds]


def _parsed(counts: ReplyCounts) -> str:
    causes = {"cut off": counts.get("cut_off"), "with no room": counts.get("too_long"), "forced": counts.get("forced")}
    share = f"{counts['parsed']} of {counts['replies']} ({counts['parsed'] / counts['replies']:.0%})"
    return ", ".join([share, *(f"{count} {cause}" for cause, count in causes.items() if count)])


def caveats(runs: Mapping[str, EvalRun]) -> list[str]:
    """What a reader must know before any metric."""
    lines = [f"{name}: {run['reason']}" for name, run in runs.items() if run["reason"]]
    for keys, what in _MUST_AGREE.items():
        if len({str([run.get(key) for key in keys]) for run in runs.values()}) > 1:
            lines.append(f"The models were tested {what}, so their metrics do not compare.")
    if len({str(run["sampling"] | {"mode": None}) for run in runs.values()}) > 1:
        lines.append("The models were sampled with different settings.")
    return lines


def notes(runs: Mapping[str, EvalRun]) -> list[str]:
    """Each once, with its model's name unless it holds for all."""
    found: dict[str, None] = {}
    for name, run in runs.items():
        for note in run["notes"]:
            found[note if all(note in each["notes"] for each in runs.values()) else f"{name}: {note}"] = None
    return list(found)


def confusion_rows(confusion: Confusion) -> Rows:
    rows = zip(confusion["classes"], confusion["counts"], confusion["unparsed"], strict=True)
    header = ["actual", *(f"said {name}" for name in confusion["classes"]), "not parsed"]
    return [header, *([name, *counts, unparsed] for name, counts, unparsed in rows)]


def length_rows(lengths: list[RatingLength]) -> Rows:
    rows = [
        [row["rating"], row["problems"], number(row["mean"], ".0f"), number(row["deviation"], ".0f")] for row in lengths
    ]
    return [["rating", "problems", "mean words", "standard deviation"], *rows]


def eval_summary(results: EvalResults) -> Parts:
    parts: Parts = []
    for test in tests_of(results):
        runs = runs_of(results, test)
        rows = metric_rows(runs, only_headline=True)
        parts += ["", f"{test}: {QUESTIONS[test]}", *caveats(runs), *([rows] if rows[1:] else notes(runs))]
        if test == "accuracy" and (pairs := pair_rows(results, only_first=True)):
            parts += ["", pairs]
    return parts[1:]


def plot_profile(results: EvalResults) -> np.ndarray:
    """Each test's main metrics, with a mark for each model."""
    runs = {test: runs_of(results, test) for test in tests_of(results)}
    models = list(dict.fromkeys(name for own in runs.values() for name in own))
    marks = dict(zip(models, cycle(MARKS)))
    labels = {
        test: list(dict.fromkeys(run["figures"][name]["label"] for run in own.values() for name in run["headline"]))
        for test, own in runs.items()
    }
    heights = [max(len(each), 1) + 1 for each in labels.values()]
    row = 0.29 + 0.07 * len(models)
    axes = panels(len(runs), 1, 7, row * np.mean(heights) + 0.3 / len(runs), sharex=True, height_ratios=heights)
    for panel, (test, own) in zip(axes[:, 0], runs.items(), strict=True):
        for name, run in own.items():
            colour, marker = marks[name]
            shift = (models.index(name) - (len(models) - 1) / 2) * 0.7 / len(models)
            for metric in (run["figures"][key] for key in run["headline"] if not run["reason"]):
                if metric["value"] is not None:
                    place = labels[test].index(metric["label"]) + shift
                    panel.plot(metric["value"], place, marker, color=colour, label=short(name, 40), clip_on=False)
                    panel.plot(metric["ci"] or [], [place] * 2 * bool(metric["ci"]), color=colour, linewidth=1.2)
        if not panel.lines:
            explain(panel, "nothing could be scored")
        panel.set_yticks(range(len(labels[test])), [short(label, 28) for label in labels[test]])
        panel.set(xlim=(-0.01, 1.01), ylim=(max(len(labels[test]), 1) - 0.5, -0.5))
        panel.set_title(test, loc="left", fontweight="bold")
        panel.grid(axis="x", color="#e5e5e5")
    axes[-1, 0].set_xlabel("share, with its 95% interval")
    legend_below(axes, columns=2)
    return axes


def plot_accuracy_and_tokens(results: EvalResults) -> np.ndarray:
    axes = panels(1, 1, 6, 3.4)
    panel = axes[0, 0]
    for (name, run), (colour, marker) in zip(runs_of(results, "accuracy").items(), cycle(MARKS)):
        accuracy, tokens = run["figures"]["accuracy"], run["figures"]["tokens"]
        if accuracy["value"] is not None:
            panel.plot(tokens["value"], accuracy["value"], marker, color=colour, label=short(name, 40), clip_on=False)
            panel.plot([tokens["value"]] * 2, accuracy["ci"], color=colour, linewidth=1.2)
    panel.set(xlabel="tokens in a response", ylabel="accuracy, with its 95% interval", xlim=(0, None), ylim=(0, 1))
    legend_below(axes, columns=2)
    return axes
