"""The tables of `eval`."""

from collections.abc import Mapping

from probekit.papers.evals.registry import TESTS
from probekit.papers.evals.results import Confusion, EvalResults, EvalRun, RatingLength
from probekit.papers.replies import parsed_rows
from probekit.reports.wording import Rows, metric_cell, model_name, number

_MUST_AGREE = {
    ("problems_digest", "content_digest"): "on different problems",
    ("rivals_digest",): "against replies that are not known to be the same",
    ("judge",): "with different judges",
    ("grading",): "with graders that are not known to be the same",
}


def tests_of(results: EvalResults) -> list[str]:
    return [test for test in TESTS if runs_of(results, test)]


def short_names(results: EvalResults) -> dict[str, str]:
    """The last part of each name, if that tells the models apart."""
    names = {name: model_name(name) for name in results["models"]}
    return names if len(set(names.values())) == len(names) else {name: name for name in names}


def runs_of(results: EvalResults, test: str) -> dict[str, EvalRun]:
    """By the model's short name."""
    names = short_names(results)
    return {names[name]: tests[test] for name, tests in results["models"].items() if test in tests}


def pair_rows(results: EvalResults, test: str) -> Rows:
    """Empty if no two models had the same problems."""
    names, by_test = short_names(results), {"accuracy": results.get("pairs", []), **results.get("judged_pairs", {})}
    pairs = by_test.get(test, [])
    rows = [
        [f"{names[pair['model']]} minus {names[pair['minus']]}"]
        + [metric_cell(each, with_count=False) for each in pair["metrics"].values()]
        for pair in pairs
    ]
    return [["Paired difference", *(each["label"] for each in pairs[0]["metrics"].values())], *rows] if rows else []


def metric_rows(runs: Mapping[str, EvalRun]) -> Rows:
    """Metrics share a row only if both their names and their labels agree."""
    metrics = [{(name, each["label"]): each for name, each in run["metrics"].items()} for run in runs.values()]
    shown = dict.fromkeys(key for column in metrics for key in column)
    rows = [[label, *(metric_cell(column.get((name, label))) for column in metrics)] for name, label in shown]
    return [["", *runs], *rows, *parsed_rows([run["replies"] for run in runs.values()])]


def caveats(runs: Mapping[str, EvalRun]) -> list[str]:
    """What a reader must know before any metric."""
    lines = [f"{name}: {run['reason']}" for name, run in runs.items() if run["reason"]]
    for keys, what in _MUST_AGREE.items():
        if len({str([run.get(key) for key in keys]) for run in runs.values()}) > 1:
            lines.append(f"The models were tested {what}, so their metrics do not compare.")
    # A model's name shows its thinking mode and budget.
    settings, unset = [run["sampling"] for run in runs.values()], {"thinking_budget": None}
    if len({str({**each, "mode": None, "sampling": {**each["sampling"], **unset}}) for each in settings}) > 1:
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
