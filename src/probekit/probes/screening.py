"""Keeping values that are not finite out of training. Nothing ever stands in for one."""

from collections.abc import Sequence

import numpy as np

from probekit.core.console import progress
from probekit.core.errors import ProbekitError
from probekit.probes.dataset import NOT_FINITE, TraceSet
from probekit.probes.stack import MAY_BE_EMPTY, TOPK_TOKENS
from probekit.store.layout import Feature

_MOST_BROKEN = 0.05  # of the traces, above which the feature is left out in their place
REMEDY = "To be rid of them, extract with --dtype float32."


def is_broken(traces: TraceSet, feature: Feature) -> np.ndarray:
    """Which traces hold a NaN or an infinity, other than for an empty span."""
    values = traces.stored_values(feature)
    return ~np.isfinite(values).all(1) & ~((feature.pool in MAY_BE_EMPTY) & np.isnan(values).all(1))


def screened(train: TraceSet, features: Sequence[Feature]) -> tuple[TraceSet, list[Feature]]:
    """The traces and the features that are left, among which every value is finite or an empty span."""
    broken, kept = np.zeros(len(train), bool), []
    if not train.why_missing(TOPK_TOKENS):
        broken |= np.isnan(train.statistics[:, 0])
    with progress("check", len(features), "feature") as bar:
        for feature in features:
            own = is_broken(train, feature)
            if own.mean() <= _MOST_BROKEN:
                broken |= own
                kept.append(feature)
            bar.update()
    if not kept or broken.all():
        raise ProbekitError(f"Too many values in {', '.join(train.stores)} are NaN or infinite to train on. {REMEDY}")
    return train.without(broken, NOT_FINITE) if broken.any() else train, kept
