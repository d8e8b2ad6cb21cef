"""The memory that this process may use. In a container or a Slurm job, that is less than the machine has."""

import ctypes
import gc
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_GROUPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For versions 2 and 1 of Linux's control groups: the files of the limit and the usage, and the counters' prefix.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class Memory(NamedTuple):
    total: int
    free: int


def host_memory() -> Memory:
    machine = psutil.virtual_memory()
    limits = [Memory(machine.total, machine.available), *_control_groups(), *_slurm()]
    return Memory(min(each.total for each in limits), max(0, min(each.free for each in limits)))


def release_memory() -> None:
    """A network's modules refer to one another, so only a collection frees them. glibc then keeps the pages."""
    gc.collect()
    with suppress(AttributeError, OSError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def _control_groups() -> Iterator[Memory]:
    """Any ancestor may hold the limit. Cached files count as used, but the system gives them up when it must."""
    for line in _GROUPS.read_text().splitlines() if _GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        for controller in _FILES.keys() & controllers.split(","):
            (limit, usage, lead), own = _FILES[controller], Path(path.lstrip("/"))
            for folder in (_MOUNT / controller / each for each in (own, *own.parents)):
                with suppress(OSError, ValueError):  # the group is not visible here, or its limit is "max"
                    total, used = (int((folder / name).read_text()) for name in (limit, usage))
                    counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    cached = sum(int(counters.get(f"{lead}{kind}_file", 0)) for kind in ("active", "inactive"))
                    yield Memory(total, total - used + cached)


def _slurm() -> Iterator[Memory]:
    """Some clusters enforce a job's memory by polling it, with no control group. 0 stands for all of the node's."""
    node, each, cpus = (
        os.environ.get(f"SLURM_{name}", "0") for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    with suppress(ValueError):
        if total := 2**20 * (int(node) or int(each) * int(cpus)):
            yield Memory(total, total - psutil.Process().memory_info().rss)
