"""What a study will cost."""

from collections.abc import Sequence

import torch

from probekit.core.resources import ResourceEstimate
from probekit.probing.dataset import TraceSet
from probekit.probing.ood import SKETCH_COLUMNS
from probekit.probing.partial import partial_bytes
from probekit.runtime.workers import device_capacity
from probekit.stats.intervals import RESAMPLES
from probekit.store.layout import Feature


def estimate_study(
    train: TraceSet, tests: Sequence[TraceSet], features: Sequence[Feature], device: torch.device
) -> ResourceEstimate:
    """One feature is in memory at a time, in a few copies, beside the solver's state for its 80 models."""
    store, traces = next(iter(train.stores.values())), len(train) + sum(map(len, tests))
    widths = [store.width(signal) for signal in {feature.signal for feature in features}]
    margins = 4 * len(features) * traces
    listed = len(features) * (200 + 290 * (1 + len(tests) + len(train.stores)))
    drawn = 4 * min(len(train), 2000) * sum(min(width, 50) for width in (*widths, max(widths)))
    solver = 4 * (3 * len(train) * max(widths) + 80 * 16 * (len(train) + max(widths)))
    if any(feature.pool == "steps" for feature in store.stored):
        solver = max(solver, partial_bytes(len(train), max(widths)))
    probes = 4 * (3 * (SKETCH_COLUMNS + 2) + 2 * min(len(features), 16)) * max(widths)
    return ResourceEstimate(
        device_capacity(device),
        disk=probes + margins + 310 * traces + listed + drawn + 25_000 * (1 + len(tests) + len(train.stores)),
        working=solver,
        least_working=solver,
        host=6 * margins + 4 * 3 * RESAMPLES * traces,
    )
