"""What a study will cost."""

from collections.abc import Sequence

import numpy as np
import torch

from probekit.core.memory import host_memory
from probekit.core.resources import ResourceEstimate
from probekit.core.stats.auc import ROWS_AT_ONCE
from probekit.core.stats.intervals import RESAMPLES
from probekit.core.vocabulary import TOP_K
from probekit.models.runtime.workers import device_capacity
from probekit.probes.attending import BATCH_TOKENS
from probekit.probes.dataset import TraceSet
from probekit.probes.distance import RANDOM_COLUMNS
from probekit.probes.learners import Learner
from probekit.probes.partial import partial_bytes
from probekit.probes.tokens import HELD_BYTES, Tokens
from probekit.store.index import SLICE_BYTES
from probekit.store.layout import Feature
from probekit.store.writer import part_traces

_MOST_THREADS = 16
_DISTINCT_WORDS = 4000  # in one trace, at most; real ones of 16k tokens have about half as many


def sweep_threads(train: TraceSet, features: Sequence[Feature], learner: Learner) -> int:
    """As many as torch would use, if half of the free memory holds that many fits. A user's classifier runs alone."""
    if learner.classifier is not None or learner.device.type != "cpu":
        return 1
    fitting = host_memory().free // (2 * _fit_bytes(train, features))
    return max(1, min(torch.get_num_threads(), _MOST_THREADS, len(features), fitting))


def _widths(train: TraceSet, features: Sequence[Feature]) -> list[int]:
    """Of each signal's last feature, which is its widest."""
    by_signal = {feature.signal: feature for feature in features}
    return [Tokens(train, each).width if each.pool == "tokens" else train.width(each) for each in by_signal.values()]


def _fit_bytes(train: TraceSet, features: Sequence[Feature]) -> int:
    """A few copies of one feature, beside the solver's state for its 80 models."""
    width, train = max(_widths(train, features)), train.sample
    classes = len(train.classes)  # each keeps copies of its 96 models' outputs
    solver = 4 * (4 * len(train) * width + (80 * 16 + 96 * 8 * classes) * (len(train) + width))
    if features[0].pool != "tokens":
        return solver
    longest, held = max(int(train.lengths.max()), BATCH_TOKENS), min(HELD_BYTES, 4 * width * int(train.lengths.sum()))
    return solver + held + longest * (16 * width + 120 * 4 * 64)  # the shuffled baseline has 120 models


def _text_bytes(sets: Sequence[TraceSet]) -> int:
    """Reading tokens and texts a slice or a part at a time, and a few sparse copies of the word counts."""
    lengths = np.concatenate([traces.lengths for traces in sets])
    tokens = 4 * (TOP_K + 2) * int(lengths.sum())
    texts = 20 * int(lengths.mean()) * min(len(lengths), part_traces(len(lengths)))
    return min(8 * SLICE_BYTES, 3 * tokens) + texts + 6 * 12 * int(np.minimum(lengths / 2, _DISTINCT_WORDS).sum())


def estimate_study(
    train: TraceSet, tests: Sequence[TraceSet], features: Sequence[Feature], device: torch.device, threads: int
) -> ResourceEstimate:
    store, traces = next(iter(train.stores.values())), len(train) + sum(map(len, tests))
    widths = _widths(train, features)
    margins = 4 * len(features) * traces
    listed = len(features) * (200 + 290 * (1 + len(tests) + len(train.stores)))
    drawn = 4 * min(len(train), 2000) * sum(min(width, 50) for width in (*widths, max(widths)))
    solver = _fit_bytes(train, features)
    of_traces = train.unit == "trace"  # only those have their texts read, and a running score
    if of_traces and any(feature.pool == "steps" for feature in store.stored):
        solver = max(solver, partial_bytes(len(train), max(widths)))
    probes = 4 * (3 * (RANDOM_COLUMNS + 2) + 2 * min(len(features), 16)) * max(widths)
    resampled = 4 * 3 * RESAMPLES * min(traces, ROWS_AT_ONCE)
    return ResourceEstimate(
        device_capacity(device),
        disk=probes + margins + 310 * traces + listed + drawn + 25_000 * (1 + len(tests) + len(train.stores)),
        scratch=len(features) * (32 * len(train) + 8 * max(widths)) + 32 * margins * (traces - len(train)) // traces,
        working=max(solver, threads * _fit_bytes(train, features)),
        least_working=solver,
        host=6 * margins + resampled + (_text_bytes([train, *tests]) if of_traces else 2000 * traces),
    )
