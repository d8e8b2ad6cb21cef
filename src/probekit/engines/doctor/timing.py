"""How fast a model is on this hardware, and how much memory it then takes."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import numpy as np
import psutil
import torch

from probekit.core.errors import ProbekitError
from probekit.engines.doctor.results import Timing
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.models.extraction.capture import Capture
from probekit.models.extraction.features import wanted_features
from probekit.models.model import Model
from probekit.models.signals.options import SignalOptions
from probekit.models.signals.spans import Spans
from probekit.store.layout import grids_for

ROWS = 8


def measure(model: Model, ids: np.ndarray) -> Timing:
    """Extraction of one trace with the default pools and every layer, and sampling 8 responses that end as long."""
    (grids,) = grids_for(wanted_features(model, SignalOptions.of({})))
    trace = Spans(model.tokenizer, ids[:8], ids[8:], 16)
    try:
        with _peak_memory(model) as peak:
            started = time.perf_counter()
            Capture(model, grids, [trace]).launch().collect()
            extracted = len(ids) / (time.perf_counter() - started)
            sampled = _sampling_rate(model, ids)
    except (torch.OutOfMemoryError, ProbekitError):  # the checks have passed, so only a lack of memory is left
        return Timing(
            tokens=len(ids), extract_tokens_per_second=None, sample_tokens_per_second=None, peak_memory_bytes=None
        )
    return Timing(
        tokens=len(ids), extract_tokens_per_second=extracted, sample_tokens_per_second=sampled, peak_memory_bytes=peak()
    )


def _sampling_rate(model: Model, ids: np.ndarray) -> float | None:
    """From the first tokens drawn, so that reading the prompt does not count."""
    count = min(len(ids) - 1, 32 if model.asynchronous else 8)
    requests = {str(seed): Request(tuple(ids[:-count].tolist()), seed) for seed in range(ROWS)}
    steps = [(time.perf_counter(), step.drawn) for step in LocalEngine(model).generate(requests, Sampling(count))]
    return sum(drawn for _, drawn in steps[1:]) / (steps[-1][0] - steps[0][0]) if len(steps) > 1 else None


@contextmanager
def _peak_memory(model: Model) -> Iterator[Callable[[], int]]:
    if model.device.type == "cuda":
        for device in model.devices:
            torch.cuda.reset_peak_memory_stats(device)
        yield lambda: sum(map(torch.cuda.max_memory_allocated, model.devices))
        return
    process, done = psutil.Process(), Event()

    def watch() -> int:
        peak = process.memory_info().rss
        while not done.wait(0.005):
            peak = max(peak, process.memory_info().rss)
        return peak

    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(watch).result
        finally:
            done.set()
