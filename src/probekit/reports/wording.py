"""Results in plain words, for the page and the terminal alike."""

import re
from collections.abc import Mapping, Sequence

from probekit.core.stats.intervals import Interval
from probekit.core.stats.shares import Metric
from probekit.probes.results import StoredFeature
from probekit.store.results import MODEL

Rows = list[Sequence[object]]  # the first is the header


MORE_PROBLEMS = "run it again on more problems, with a larger `--limit`. Finished work is kept."
_SIGNAL_NAMES = {
    "topk": "Top-k probabilities",
    "mlp": "MLP activations",
    "attention": "Attention scores",
    "ig": "Integrated Gradients",
    "residual": "Residual stream",
    "neurons": "MLP neurons",
}


class Measured(str):
    """A number as it is shown, which keeps its exact value for a download. A point estimate has no `interval`."""

    value: float | None
    interval: Interval | None
    problems: int | None

    def __new__(
        cls, text: str, value: float | None, interval: Interval | None = None, problems: int | None = None
    ) -> "Measured":
        shown = super().__new__(cls, text)
        shown.value, shown.interval, shown.problems = value, interval, problems
        return shown


def number(value: float | None, spec: str = ".2f") -> Measured:
    return Measured("undefined" if value is None else format(value, spec), value)


def bracketed(interval: Interval, spec: str = ".2f", problems: int | None = None) -> Measured:
    low_and_high = ", ".join(format(bound, spec) for bound in interval.ci or ())
    text = number(interval.value, spec) + (low_and_high and f" [{low_and_high}]")
    return Measured(text + ("" if problems is None else f", n={problems}"), interval.value, interval, problems)


def signed(difference: Interval) -> Measured:
    return bracketed(difference, "+.2f")


def metric_cell(metric: Metric | None, with_count: bool = True) -> str:
    if metric is None:
        return "-"
    value = metric["value"]
    if value is None:
        return with_unjudged(bracketed(Interval.read(metric)), metric)
    spec = {"share": ".2f", "difference": "+.2f", "count": ",.0f" if value >= 100 else ".2f"}[metric["unit"]]
    return with_unjudged(bracketed(Interval.read(metric), spec, metric["problems"] if with_count else None), metric)


def with_unjudged(shown: Measured, figure: Mapping[str, object]) -> Measured:
    """An accuracy, with the number of answers that it leaves out."""
    if not figure.get("unjudged"):
        return shown
    return Measured(f"{shown}, {figure['unjudged']} unjudged", shown.value, shown.interval, shown.problems)


def without_blank_remarks(rows: Rows) -> Rows:
    """Drops the last column, if it is empty."""
    return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]


def listed(names: Sequence[str], most: int = 4) -> str:
    names = [*names[:most], f"{len(names) - most} more"] if len(names) > most else names
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def counted(count: int, one: str, several: str = "") -> str:
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def model_name(name: str) -> str:
    """Its last part, or two where `train` saved it, since that calls every model's folder the same."""
    return re.sub(rf".*/(?!{MODEL}(?: \(|$))", "", name.rstrip("/"))


def signal_name(signal: str) -> str:
    return _SIGNAL_NAMES.get(signal, signal)


def placement(feature: StoredFeature) -> str:
    layer, pool = feature["layer"], feature["pool"]
    return ", ".join(
        filter(None, [None if layer is None else f"layer {layer}", pool and f"{pool} pool".replace("_", " ")])
    )


def feature_name(feature: StoredFeature) -> str:
    return ", ".join(filter(None, [signal_name(feature["signal"]), placement(feature)]))
