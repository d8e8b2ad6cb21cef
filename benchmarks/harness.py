"""Timing contenders in turn, and reading their peak memory."""

import ctypes
import gc
import io
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
DTYPE = torch.bfloat16 if CUDA else torch.float32
TOLERANCE = 5e-2 if CUDA else 1e-3  # relative, between outputs that should be equal
RUNS = 3


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mb: float  # above what was in use before the call, so above the weights
    spread: float = 0.0  # slowest over fastest run, minus 1


def once(work: Callable[[], Any]) -> tuple[Any, Cost]:
    before = _reset_peak()
    with redirect_stderr(io.StringIO()):  # progress bars
        start = time.perf_counter()
        result = work()
        if CUDA:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_allocated() if CUDA else _status("VmHWM")
    return result, Cost(seconds, (peak - before) / 1e6)


def race(contenders: Mapping[str, Callable[[], Any]]) -> dict[str, Cost]:
    """Medians over interleaved runs. A contender that runs out of GPU memory is left out, and named."""
    costs: dict[str, list[Cost]] = {name: [] for name in contenders}
    for _ in range(RUNS):
        for name in list(costs):
            try:
                costs[name].append(once(contenders[name])[1])
            except torch.OutOfMemoryError:
                print(f"  {name}: out of memory")
                del costs[name]
    medians = {}
    for name, runs in costs.items():
        seconds = [run.seconds for run in runs]
        cost = Cost(
            statistics.median(seconds), statistics.median(run.peak_mb for run in runs), max(seconds) / min(seconds) - 1
        )
        print(f"  {name:<44} {cost.seconds:8.2f} s (spread {cost.spread:3.0%}) {cost.peak_mb:9,.0f} MB", flush=True)
        medians[name] = cost
    return medians


def at_best(name: str, work: Callable[[int], Any], sizes: Iterable[int]) -> partial[Any]:
    """The work at whichever batch size was fastest in one trial of each."""
    trials = {}
    for size in sizes:
        with suppress(torch.OutOfMemoryError):
            trials[size] = once(partial(work, size))[1].seconds
    best = min(trials, key=trials.__getitem__)
    print(f"  {name}: best at {best}, from", {size: round(seconds, 1) for size, seconds in trials.items()}, flush=True)
    return partial(work, best)


def require_equal(name: str, found: Any, expected: Any, tolerance: float = TOLERANCE) -> None:
    found, expected = (torch.as_tensor(each).double().cpu() for each in (found, expected))
    error = float((found - expected).norm() / expected.norm()) if found.shape == expected.shape else float("inf")
    if not error <= tolerance:
        raise SystemExit(f"{name} differs from probekit by {error:.1e} of its norm, so their times mean nothing.")


def verdict(what: str, ratio: float, *, at_most: float | None = None, at_least: float | None = None) -> None:
    target = ""
    if at_most is not None:
        target = f" (target at most {at_most}: {'met' if ratio <= at_most else 'MISSED'})"
    if at_least is not None:
        target = f" (target at least {at_least}: {'met' if ratio >= at_least else 'MISSED'})"
    print(f"=> {what}: {ratio:.3g}{target}", flush=True)


def _reset_peak() -> int:
    gc.collect()
    if CUDA:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that an earlier contender freed would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def _status(key: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0])
