"""The tables that a study shows. In a report's, each row stands by itself, so that it reads as CSV too."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from probekit.core.stats.intervals import Interval
from probekit.probes.results import COMBINED, SELF_CONSISTENCY
from probekit.reports.study.metrics import (
    AUCS,
    Record,
    baseline_name,
    measured_baselines,
    metrics_of,
    probes_of,
    relabelled,
    sets_with_roles,
)
from probekit.reports.wording import Rows, bracketed, feature_name, number, signed, without_blank_remarks

_MOST_ROWS = 2000
_LEFT_OUT = {
    "cut_off": "cut off",
    "unlabelled": "unlabelled",
    "empty": "empty",
    "in_test_set": "also in a test set",
    "repeated": "repeated",
    "not_finite": "NaN or infinite",
    "unscored": "no score",
}


def _with_metrics(results: Record, header: Sequence[str], rows: Iterable[tuple[Sequence[object], Record]]) -> Rows:
    """Each row's cells, the metrics of its record, and a remark if any is missing."""
    metrics = metrics_of(results)
    body = [
        [*cells, *(bracketed(each.of(record)) for each in metrics), remark(results, record)] for cells, record in rows
    ]
    return without_blank_remarks([[*header, *(each.title for each in metrics), "Remark"], *body])


def remark(results: Record, record: Record) -> str:
    """Why a metric, or its interval, is missing."""
    reasons = (metric.of(record).reason for metric in metrics_of(results))
    return relabelled(results, next(filter(None, reasons), ""))


def baselines_rows(results: Record) -> Rows:
    metrics, header = metrics_of(results), ["Set", "Predictor"]
    for metric in metrics:
        header.append(metric.title)
        if metric.chance is not None:
            header += [f"{name.capitalize()}'s lead, {metric.short}" for name in probes_of(results["evaluations"][0])]
    rows: Rows = [[*header, "Remark"]]
    for each in results["evaluations"]:
        for name, probe in probes_of(each).items():
            rows.append([each["name"], name, *_with_leads(results, each, probe), remark(results, probe)])
        for name in measured_baselines(results):
            baseline = each["baselines"][name]
            why = remark(results, baseline) if baseline[metrics[0].name] is None else ""
            if not why or baseline["reason"] != each["reason"]:
                rows.append([each["name"], baseline_name(name), *_with_leads(results, each, baseline, name), why])
    return without_blank_remarks(rows)


def _with_leads(results: Record, evaluation: Record, record: Record, baseline: str | None = None) -> Iterator[str]:
    """Each metric of a probe or a baseline, and then each probe's lead over that baseline."""
    for metric in metrics_of(results):
        yield bracketed(metric.of(record))
        for probe in probes_of(evaluation).values() if metric.chance is not None else ():
            yield signed(metric.lead(probe["baselines"][baseline])) if baseline else ""


def _with_answer(lead: Interval) -> tuple[str, str]:
    return signed(lead), "-" if lead.value is None else {1: "yes", -1: "no", 0: "can't tell"}[lead.sign()]


def leads_rows(results: Record) -> Rows:
    """What activations add to the cheap features, and what the stacked probe adds to self-consistency."""
    header = ["set", "AUC", "stacked minus combined", "beats it?", "self-consistency", "gain from stacked", "adds?"]
    rows: Rows = [header]
    for each, metric in product(results["evaluations"], metrics_of(results)):
        stacked = each["stacked"]
        lead, gain = metric.lead(stacked["baselines"][COMBINED]), metric.lead(stacked["with_self_consistency"])
        alone = number(metric.of(stacked["baselines"][SELF_CONSISTENCY]).value)
        rows.append([each["name"], metric.short, *_with_answer(lead), alone, *_with_answer(gain)])
    measured = measured_baselines(results)
    if SELF_CONSISTENCY in measured:
        return rows
    return [row[:4] for row in rows] if COMBINED in measured else []


def members_rows(results: Record) -> Rows:
    members = ([feature_name(each), number(each["coefficient"])] for each in results["stack"]["members"])
    return [["Feature", "Log-odds for one standard deviation of its probe"], *members]


def three_aucs_rows(results: Record) -> Rows:
    """The selected feature's name stands beside three in-distribution figures, which answer different questions."""
    selected, held_out = results["selected"], results["evaluations"][0]
    signal = next(each for each in results["signals"] if each["signal"] == selected["signal"])
    fixed = next(each for each in results["features"] if feature_name(each) == feature_name(selected))
    rows = [
        (["The verdict", "its signal, layer, pool and penalty"], held_out),
        (["Each signal on each set", "its layer, pool and penalty"], signal["sets"][held_out["name"]]),
        (["By layer", "its penalty alone"], fixed["sets"][held_out["name"]]),
    ]
    return _with_metrics(results, ["Shown in", "Each fold chooses"], rows)


def signals_rows(results: Record) -> Rows:
    rows = [
        ([feature_name(signal), f"{name} ({role})", signal["sets"][name]["traces"]], signal["sets"][name])
        for signal, (name, role) in product(results["signals"], sets_with_roles(results))
    ]
    return _with_metrics(results, ["Signal", "Set", "Traces"], rows)


def layers_rows(results: Record) -> Rows:
    """Empty if it would be too long to read."""
    pairs = product(results["evaluations"], results["features"])
    rows = [([feature_name(feature), each["name"]], feature["sets"][each["name"]]) for each, feature in pairs]
    return _with_metrics(results, ["Feature", "Set"], rows) if len(rows) <= _MOST_ROWS else []


def _marked(results: Record, name: str) -> str:
    """A set's name, and whether it had another prompt, dtype or model than the training traces."""
    sets = (*results["evaluations"], *results.get("training_sets", ()))
    return name + " (made otherwise)" * any(each["name"] == name and each.get("differences") for each in sets)


def cross_rows(results: Record) -> Rows:
    rows = []
    for each in results["cross"]:
        feature = feature_name(each["selected"]) if each["selected"] else "-"
        train, test = _marked(results, each["train"]), _marked(results, each["test"])
        rows.append(([train, test, feature, each["shared_problems"]], each))
    return _with_metrics(results, ["Trained on", "Tested on", "Feature", "Shared problems"], rows)


def class_rows(results: Record) -> Rows:
    header = ["Set", "Class", "Traces", "AUC against the rest", *(f'Taken for "{name}"' for name in results["classes"])]
    return [header] + [
        [each["name"], own["name"], own["traces"], bracketed(Interval.read(own, "auc")), *own["predicted"]]
        for each in results["evaluations"]
        for own in each.get("classes", ())
    ]


def calibration_rows(results: Record) -> Rows:
    return [["Set", "Probe", "Traces", "Predicted", "Observed"]] + [
        [each["name"], name, row["traces"], number(row["predicted"]), number(row["observed"])]
        for each in results["evaluations"]
        for name, probe in probes_of(each).items()
        for row in probe["calibration"] or ()
    ]


def tokens_seen_rows(results: Record) -> Rows:
    titles = [metric.title for metric in AUCS]
    rows: Rows = [["Set", "Tokens seen", "Traces", relabelled(results, "Right"), *titles, "ECE", "Brier score"]]
    for each in results["live"]["partial"]["sets"]:
        for at in each["by_tokens"]:
            metrics = [*(bracketed(metric.of(at)) for metric in AUCS), number(at["ece"]), number(at["brier"])]
            rows.append([each["name"], at["tokens"], at["traces"], at["right"], *metrics])
    return rows


def data_rows(results: Record) -> Rows:
    """With a column for each cause of leaving traces out that occurs."""
    first, *tests = results["evaluations"]
    sets = [first, *results.get("training_sets", ()), *tests]
    counts = {"traces": "Traces"}
    if "target" not in results:
        counts = {"mixed_problems": "With both outcomes", "right": "Right", "wrong": "Wrong"}
    left_out = [each["excluded"] | {"unscored": each["unscored"]} for each in sets]
    causes = [cause for cause in _LEFT_OUT if any(own.get(cause) for own in left_out)]
    titles = [relabelled(results, title) for title in counts.values()]
    rows: Rows = [["Set", "Problems", *titles, *(f"Left out: {_LEFT_OUT[cause]}" for cause in causes)]]
    for each, own in zip(sets, left_out, strict=True):
        rows.append(
            [each["name"], each["problems"], *(each[key] for key in counts), *(own.get(key, 0) for key in causes)]
        )
    return rows
