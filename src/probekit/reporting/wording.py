"""Results in plain words, for the page and the terminal alike."""

import re
from collections.abc import Sequence

from probekit.analysis.results import ComparisonResults, ProbeResults
from probekit.core.display import Table
from probekit.probing.results import StoredFeature
from probekit.stats.intervals import Interval

Rows = list[Sequence[object]]  # the first is the header
Parts = list[str | Table]

AUC_NAMES = ("Pooled AUC", "Within-problem AUC")  # in the order of an `AucPair`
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


def relabelled(results: ProbeResults | ComparisonResults, text: str) -> str:
    """One of our own sentences, in the terms of the user's label if there is one."""
    if not results.get("label"):
        return text
    return re.sub(r"\b([Rr]ight|[Ww]rong|answers?)\b", lambda word: _LABEL_TERMS[word[0]], text)
