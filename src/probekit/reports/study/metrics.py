"""What a study measured: its metrics, its probes and its baselines, with their names."""

import re
from collections.abc import Mapping
from typing import Any

from probekit.core.stats.intervals import Interval
from probekit.core.vocabulary import PLAIN_TEXT
from probekit.probes.results import COMBINED, EMBEDDING, OTHER_MODEL, P_TRUE, SELF_CONSISTENCY, USER_SCORE
from probekit.probes.targets import TARGETS
from probekit.probes.targets.base import Metric, Target

Record = Mapping[str, Any]  # the results of a study, or a part of them
SINGLE, STACKED = "single probe", "stacked probe"
AUCS = TARGETS["binary"].metrics
_BASELINE_NAMES = {
    "length": "length",
    "logprob": "mean log-probability",
    "confidence": "token confidence",
    "text": "TF-IDF of the text",
    "question_only": "question alone",
    "shuffled": "shuffled labels",
    "entropy": "mean entropy",
    "min_logprob": "lowest log-probability",
    COMBINED: "probabilities and length combined",
    SELF_CONSISTENCY: "self-consistency",
    P_TRUE: "the model's own P(True)",
    EMBEDDING: "a sentence embedding",
    OTHER_MODEL: "another model's activations",
    "constant": "a constant guess",
    "surface": "surface facts",
    "cut_off": "being cut off",
    "no_answer": "giving no answer",
    "empty_answer": "an empty answer pool",
    "empty_think": "an empty think pool",
    "empty_first": "an empty first pool",
}
_LABEL_TERMS = {"right": "positive", "wrong": "negative", "Right": "Positive", "Wrong": "Negative"}
_LABEL_TERMS |= {"answer": "trace", "answers": "traces"}


def target_of(results: Record) -> type[Target]:
    return TARGETS[results.get("target", "binary")]


def metrics_of(results: Record) -> tuple[Metric, ...]:
    """The main one comes first. Within-problem AUC applies only if some problem has both outcomes."""
    target = target_of(results)
    if target.compares_samples and not any(each["mixed_problems"] for each in results["evaluations"]):
        return target.metrics[:1]
    return target.metrics


def deciding_metrics(results: Record) -> list[Metric]:
    return [metric for metric in metrics_of(results) if metric.chance is not None]


def chance_of(results: Record) -> float:
    """The main metric's value by chance."""
    return metrics_of(results)[0].chance or 0.0


def probes_of(evaluation: Record) -> dict[str, Record]:
    """What each kind of probe scored on a set. The last is the one to use."""
    return {SINGLE: evaluation, STACKED: evaluation["stacked"]} if "stacked" in evaluation else {"probe": evaluation}


def measured_baselines(results: Record) -> list[str]:
    """Those that some set has."""
    evaluations, main = results["evaluations"], metrics_of(results)[0]
    names = evaluations[0]["baselines"]
    return [name for name in names if any(each["baselines"][name][main.name] is not None for each in evaluations)]


def baseline_name(key: str) -> str:
    return _BASELINE_NAMES.get(key) or f"your {key.removeprefix(USER_SCORE)}"


def sets_with_roles(results: Record) -> list[tuple[str, str]]:
    """A lone training set is the in-distribution one, and is not repeated."""
    pooled, *tests = results["evaluations"]
    apart = results["training_sets"] if len(results.get("training_sets", ())) > 1 else []
    return [(each["name"], "train") for each in (pooled, *apart)] + [(each["name"], "test") for each in tests]


def cross_matrix(results: Record) -> tuple[list[str], list[list[Interval]]]:
    """The stores, and the main metric by [training store][test store]."""
    main = metrics_of(results)[0]
    cells = {(each["train"], each["test"]): main.of(each) for each in results["cross"]}
    names = list(dict.fromkeys(train for train, _ in cells))
    return names, [[cells[train, test] for test in names] for train in names]


def has_replies(results: Record) -> bool:
    """As opposed to plain texts, or questions alone."""
    stores = results["stores"].values()
    return any(each["response_tokens"] and {PLAIN_TEXT: True} not in each["sampling"] for each in stores)


def relabelled(results: Record, text: str) -> str:
    """One of our own sentences, in the terms of the user's label if there is one. Names in it stay."""
    if not results.get("label"):
        return text
    kept = "".join(f"{re.escape(name)}|" for name in results.get("stores", ()) if name not in _LABEL_TERMS)
    pattern = rf"\b(?:{kept}pool answer|answer pool|giving no answer|([Rr]ight|[Ww]rong|answers?))\b"
    return re.sub(pattern, lambda word: _LABEL_TERMS.get(word[1], word[0]), text)
