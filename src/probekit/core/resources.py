"""The disk and memory that a job will need, and refusing one that cannot fit."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from probekit.core.console import say
from probekit.core.errors import ProbekitError
from probekit.core.memory import host_memory


@dataclass(frozen=True)
class Capacity:
    """The device that a worker computes on."""

    on_gpu: bool
    free: int
    weights_loaded: bool = False


@dataclass(frozen=True)
class ResourceEstimate:
    """In bytes, beyond what Python and its libraries take."""

    device: Capacity
    disk: int = 0
    working: int = 0  # on the device, with full batches
    least_working: int = 0  # on the device, however far batches are split
    weights: int = 0
    host: int = 0
    disk_is_a_limit: bool = False  # it assumes that every response runs to its token limit
    scratch: int = 0  # on disk until the job ends
    workers: int = 1  # the memory is for each
    advice: str = ""  # on how to need less


def check_resources(job: str, estimate: ResourceEstimate, out: object) -> dict[str, int]:
    """Print the estimate, and return it unless the job cannot fit."""
    device, on_gpu, workers = estimate.device, estimate.device.on_gpu, estimate.workers
    on_device = estimate.weights + estimate.working
    needs = {
        "disk_bytes": estimate.disk,
        "memory_bytes": estimate.host + (0 if on_gpu else on_device),
        "gpu_memory_bytes": on_device if on_gpu else 0,
    }
    say(
        f"{job} needs {'at most' if estimate.disk_is_a_limit else 'about'} {_size(estimate.disk)} of disk, and about "
        f"{_size(needs['memory_bytes'])} of memory"
        + (f" and {_size(on_device)} on the GPU" if on_gpu else "")
        + (f" for each of its {workers} workers" if workers > 1 else "")
        + ", besides what Python and its libraries take."
    )
    least = estimate.least_working + (0 if device.weights_loaded else estimate.weights)
    smaller = "Use a larger machine, a smaller model or dtype, or shorter or fewer traces."
    limits = [
        ("GPU memory" if on_gpu else "memory", least + (0 if on_gpu else estimate.host), device.free, smaller),
        ("memory", estimate.host, host_memory().free, smaller),
    ]
    if isinstance(out, Path) and not estimate.disk_is_a_limit:  # a bucket has no size to ask for
        folder = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
        advice = "Free some space, choose another --out, or ask for fewer traces, signals, layers or pools."
        limits.append((f"disk in {folder}", estimate.disk + estimate.scratch, shutil.disk_usage(folder).free, advice))
    for what, needed, free, advice in limits:
        if needed > free:
            cause = f"{job} needs {_size(needed)} of {what}, and only {_size(free)} is free."
            raise ProbekitError(f"{cause} {advice} {estimate.advice}".strip())
    return needs


def _size(count: int) -> str:
    number = tqdm.format_sizeof(count)
    return f"{number[:-1]} {number[-1]}B" if number[-1].isalpha() else f"{count} bytes"
