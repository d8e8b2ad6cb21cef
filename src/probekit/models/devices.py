"""Which device and dtype a model gets, and living within that device's memory."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from probekit.core.errors import ProbekitError
from probekit.core.memory import host_memory

Item = TypeVar("Item")
Result = TypeVar("Result")

_WEIGHT_SHARE = 0.7  # of one GPU; past this, too little is left for long traces


def choose_device(device: str) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise ProbekitError(f"--device {device} is not a device. Use auto, cpu, cuda or cuda:N.") from None
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator and accelerator.type == chosen.type else 0
    if chosen.type != "cpu" and (chosen.index or 0) >= count:
        raise ProbekitError(
            f"--device {device} is not available: torch sees {count} such devices. "
            "Use --device auto, or check the driver and the build of torch."
        )
    return chosen


def choose_dtype(dtype: str, device: torch.device) -> torch.dtype:
    if dtype != "auto":
        return getattr(torch, dtype)
    # Before Ampere there is no bfloat16, and float16 overflows in some models.
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def with_float64(device: torch.device) -> torch.device:
    """Where to compute in float64, which Apple's GPUs lack."""
    return torch.device("cpu") if device.type == "mps" else device


def choose_device_map(device: torch.device, weight_bytes: int, spread: bool = False) -> str | torch.device:
    """One device if the model fits well and is not to be spread, or else all GPUs. `cuda:N` is that GPU alone."""
    may_spread = device.type == "cuda" and device.index is None and torch.cuda.device_count() > 1
    return "balanced" if may_spread and (spread or weight_bytes > _WEIGHT_SHARE * total_memory(device)) else device


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_memory().total


def free_memory(device: torch.device) -> int:
    """What a new tensor could have, including what torch has cached."""
    if device.type != "cuda":
        return host_memory().free
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Recent GPUs prefer that kernel. It builds a plan for each new length, and its masked backward can give NaN.

    Unlike `sdpa_kernel`, this leaves the user's choice of the other kernels alone.
    """
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


def has_flash(query: torch.Tensor) -> bool:
    """Not in float32, before Ampere, or with heads wider than 256. No other lean CUDA kernel takes grouped heads."""
    return query.is_cuda and can_use_flash_attention(SDPAParams(query, query, query, None, 0.0, False, False))


def raise_if_from_device(error: Exception) -> None:
    """Such an error says nothing of the model. CUDA's libraries and the CPU's allocator raise a plain RuntimeError."""
    from_library = re.search(r"CUDA (\w+ )?error|cuDNN|CUDNN_|cutlass|out of memory|allocate memory", str(error))
    if from_library or isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
        raise error


def halve_on_out_of_memory(work: Callable[[int], Result], size: int) -> Result:
    """Try the work at this size, then at half of it, for as long as memory runs out."""
    while True:
        try:
            return work(size)
        except torch.OutOfMemoryError as error:
            require_divisible(size, error)
        # Only here, past the handler, has the traceback let go of the failed attempt's tensors.
        torch.cuda.empty_cache()
        size //= 2


def require_divisible(size: int, error: torch.OutOfMemoryError) -> None:
    if size == 1:
        raise ProbekitError(
            "One trace alone does not fit in the device's memory. Finished work is kept: "
            "run the command again with more GPUs, or with shorter traces."
        ) from error


def split_on_out_of_memory(work: Callable[[Sequence[Item]], Result], batch: Sequence[Item]) -> list[Result]:
    """The results of the work on as few pieces of the batch as memory allows."""

    def on_first(size: int) -> tuple[int, Result]:
        return size, work(batch[:size])

    results, size = [], len(batch)
    while batch:
        size, result = halve_on_out_of_memory(on_first, min(size, len(batch)))
        results.append(result)
        batch = batch[size:]
    return results


class PerDeviceTensor:
    """An index array that is copied once to each device that holds layers, without making the host wait."""

    def __init__(self, values: np.ndarray) -> None:
        self._host = torch.from_numpy(np.ascontiguousarray(values))
        self._copies = {self._host.device: self._host}

    def on(self, device: torch.device) -> torch.Tensor:
        if device not in self._copies:
            source = self._host.pin_memory() if device.type == "cuda" else self._host
            self._copies[device] = source.to(device, non_blocking=True)
        return self._copies[device]
