"""What the public functions take and give. Only type checkers import this."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, TypeAlias

from pandas import DataFrame, Series
from torch.nn import Module
from upath import UPath

from probekit.probes.saved import Probe
from probekit.store.reader import Store

PathArg: TypeAlias = str | PathLike[str]  # results stand for their folder
StoreArg: TypeAlias = PathArg | UPath | Store
ProbeArg: TypeAlias = PathArg | Probe
ModelArg: TypeAlias = PathArg | Module | Callable[..., Any]  # the last for nnsight's wrapper
TableArg: TypeAlias = PathArg | DataFrame | Sequence[Mapping[str, Any]]
LabelsArg: TypeAlias = TableArg | Series | Iterable[bool | int | str | None]
GraderArg: TypeAlias = str | Callable[[dict[str, Any]], bool | None]
Needs: TypeAlias = dict[str, int]  # a dry run's disk_bytes, memory_bytes and gpu_memory_bytes
