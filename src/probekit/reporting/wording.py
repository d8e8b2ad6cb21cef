"""Results in plain words, for the page and the terminal alike."""

from collections.abc import Sequence

from probekit.core.display import Table
from probekit.probing.results import StoredFeature
from probekit.stats.intervals import Interval

Rows = list[Sequence[object]]  # the first is the header
Parts = list[str | Table]

_SIGNAL_NAMES = {
    "topk": "Top-k probabilities",
    "mlp": "MLP activations",
    "attention": "Attention scores",
    "ig": "Integrated Gradients",
    "residual": "Residual stream",
    "neurons": "MLP neurons",
}


def number(value: float | None, spec: str = ".2f") -> str:
    return "undefined" if value is None else format(value, spec)


def bracketed(interval: Interval, spec: str = ".2f") -> str:
    low_and_high = ", ".join(format(bound, spec) for bound in interval.ci or ())
    return number(interval.value, spec) + (low_and_high and f" [{low_and_high}]")


def signed(difference: Interval) -> str:
    return bracketed(difference, "+.2f")


def signal_name(signal: str) -> str:
    return _SIGNAL_NAMES.get(signal, signal)


def placement(feature: StoredFeature) -> str:
    layer, pool = feature["layer"], feature["pool"]
    return ", ".join(filter(None, [None if layer is None else f"layer {layer}", pool and f"{pool} pool"]))


def feature_name(feature: StoredFeature) -> str:
    return ", ".join(filter(None, [signal_name(feature["signal"]), placement(feature)]))
