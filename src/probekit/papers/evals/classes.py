"""A confusion matrix, and each class's precision, recall, F1 and AUC."""

from collections.abc import Sequence

import numpy as np

from probekit.core.stats.auc import mean_auc
from probekit.core.stats.intervals import FEWEST_PROBLEMS, Interval, resample
from probekit.core.stats.shares import as_metric
from probekit.papers.evals.scores import EvalResult, Item


def add_class_metrics(result: EvalResult, records: Sequence[Item], classes: Sequence[str]) -> None:
    """From records with `actual` and `said`. Each problem counts once, and the matrix counts replies."""
    parsed = [record for record in records if record["said"]]
    names, problems = np.unique([record["problem_id"] for record in parsed], return_inverse=True)
    counts = np.zeros((len(names), len(classes), len(classes)))
    for problem, record in zip(problems, parsed, strict=True):
        counts[problem, classes.index(record["actual"]), classes.index(record["said"])] += 1
    unparsed = [sum(each["actual"] == name and not each["said"] for each in records) for name in classes]
    result.details["confusion"] = {
        "classes": list(classes),
        "counts": counts.sum(0).astype(int).tolist(),
        "unparsed": unparsed,
    }
    weights = np.column_stack([np.ones(len(names)), resample(len(names), result.seed)])  # as it is, and then resampled
    matrices = np.einsum("pr,pas->ras", weights, counts / counts.sum((1, 2), keepdims=True))
    hits, actual, said = np.diagonal(matrices, axis1=1, axis2=2), matrices.sum(2), matrices.sum(1)

    def add(name: str, label: str, values: np.ndarray, basis: float) -> None:
        """`basis` is the number of problems in the smallest group that the metric rests on."""
        value, draws = values[0], values[1:][~np.isnan(values[1:])]
        sure = basis >= FEWEST_PROBLEMS and len(draws) and np.ptp(draws) > 0  # resamples of 0 say nothing
        interval = Interval.from_draws(None if np.isnan(value) else float(value), draws if sure else None)
        result.metrics[name] = as_metric(label, "share", interval, len(names))

    with np.errstate(invalid="ignore"):
        recalls, present = hits / actual, actual[0] > 0
        mean_recall = recalls[:, present].sum(1) / present.sum()
        add("balanced_accuracy", "Mean recall of the classes", mean_recall, min(actual[0, present], default=0))
        add("majority", "Always the commonest class", actual.max(1) / actual.sum(1), len(names))
        for index, name in enumerate(classes):
            add(f"precision_{name}", f"Precision, {name}", (hits / said)[:, index], said[0, index])
            add(f"recall_{name}", f"Recall, {name}", recalls[:, index], actual[0, index])
            add(f"f1_{name}", f"F1, {name}", (2 * hits / (actual + said))[:, index], actual[0, index])


def add_auc(
    result: EvalResult, name: str, label: str, records: Sequence[Item], widening: float = 1.0
) -> Interval | None:
    """Of each class against the rest, and averaged. It needs records with `actual` and `likelihoods`."""
    known = [record for record in records if record.get("likelihoods")]
    classes = sorted({record["actual"] for record in known})
    if len(classes) < 2:
        return None
    labels = np.array([[record["actual"] == each for record in known] for each in classes])
    scores = np.array([[record["likelihoods"][each] for record in known] for each in classes])
    problems = np.array([record["problem_id"] for record in known])
    auc = mean_auc(labels, scores, problems, result.seed).widened(widening)
    result.metrics[name] = as_metric(label, "share", auc, len(set(problems)))
    return auc
