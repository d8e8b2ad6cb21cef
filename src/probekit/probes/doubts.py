"""What a store says against trusting it. `extract` only warns, so a study repeats it beside its figures."""

from collections.abc import Iterable, Iterator

import numpy as np

from probekit.core.vocabulary import CHOSEN_COLUMN, ENTROPY_COLUMN, IG_LARGE_ERROR, IMPLAUSIBLE_NATS, PLAIN_TEXT
from probekit.store.layout import Feature
from probekit.store.reader import Store
from probekit.store.settings import changed_settings


def doubts(name: str, store: Store, probed: Iterable[Feature]) -> Iterator[str]:
    if store.too_long:
        yield (
            f"{name} lacks {store.too_long} of {store.too_long + len(store.traces)} traces, which are too long for the "
            "model's context. Its figures hold for the shorter ones."
        )
    if any(each.get("weights") and changed_settings(each, store.settings, ["weights"]) for each in store.sampling):
        yield f"{name} has traces that other weights wrote, so its signals are a reader's and not the writer's."
    elif Feature("topk", None, "mean") in store.stored and not any(PLAIN_TEXT in each for each in store.sampling):
        means = store.features("topk", None, "mean").astype(float)
        excess = _median(-means[:, CHOSEN_COLUMN] - means[:, ENTROPY_COLUMN])
        if excess > IMPLAUSIBLE_NATS:
            yield (
                f"{name}'s tokens surprise the model {excess:.1f} nats more than its own samples would, so another "
                "model or prompt may have produced them."
            )
    if any(feature.signal == "ig" and feature in store.stored for feature in probed):
        completeness = store.sequences("ig.completeness", ordered=False)
        error = _median(np.array([values[0] for _, values in completeness]))
        if error > IG_LARGE_ERROR:
            yield f"In {name}, IG's median completeness error is {error:.0%}. Extract it with more --ig-steps."


def _median(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return float(np.median(finite)) if len(finite) else np.nan
