"""A network in training whose weights FSDP may have shared out among the processes."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import torch
from accelerate import PartialState
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.distributed.tensor import DTensor

from probekit.core.errors import ProbekitError

_LAUNCH = "`accelerate launch --use_fsdp --fsdp_version 2 --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP`"


def is_on(variable: str) -> bool:
    """One that `accelerate launch` sets."""
    return os.environ.get(variable, "").lower() == "true"


def is_sharded() -> bool:
    return is_on("ACCELERATE_USE_FSDP")


def prepare_sharding() -> None:
    """Before any model loads. Otherwise every process but the first would load its sampler with no weights."""
    if is_on("ACCELERATE_USE_DEEPSPEED") or (is_sharded() and os.environ.get("FSDP_VERSION") != "2"):
        raise ProbekitError(f"DeepSpeed and the first FSDP are not supported. To shard the model, use {_LAUNCH}.")
    if is_sharded():
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"


def require_accelerators(device: torch.device) -> None:
    if is_sharded() and device.type == "cpu":
        raise ProbekitError("accelerate shards a model only over GPUs. Leave --use_fsdp out.")


def shard_file(checkpoint: str | Path) -> Path:
    """Where this process keeps its part of the weights and of the optimiser's state."""
    processes = PartialState()
    return Path(checkpoint, f"shard-{processes.process_index}-of-{processes.num_processes}.safetensors")


def require_same_shards(checkpoint: Path) -> None:
    saved = len(list(checkpoint.glob("shard-*")))
    if saved != is_sharded() * PartialState().num_processes:
        how = f"with FSDP in {saved} processes" if saved else "without FSDP"
        raise ProbekitError(f"{checkpoint} was saved {how}. Resume in the same way, or give a new --out.")


def local_shard(values: Tensor) -> Tensor:
    return values.to_local() if isinstance(values, DTensor) else values


def as_shard_of(weight: Tensor, part: Tensor) -> Tensor:
    """The inverse of `local_shard`, for values that go with this weight. A count of steps is not sharded."""
    if not (isinstance(weight, DTensor) and part.ndim):
        return part
    layout = {"shape": weight.shape, "stride": weight.stride()}
    return DTensor.from_local(part.to(weight.device), weight.device_mesh, weight.placements, **cast(Any, layout))


@torch.no_grad()
def trained_weights(trained: Any, names: Iterable[str]) -> Iterator[Tensor]:
    """Each whole and in float32, with any adapter added in. If they are sharded, every process must ask for each."""
    source = trained.get_base_model() if hasattr(trained, "peft_config") else trained
    for name in names:
        owner, _, leaf = name.rpartition(".")
        module, added = source.get_submodule(owner), 0
        while isinstance(module, LoraLayer):  # each of the experts' parameters has a wrapper of its own
            if getattr(module, "parameter_name", "weight") == leaf:
                added = added + _whole(cast(Any, module).get_delta_weight("default"))
            module = module.base_layer
        yield _whole(getattr(module, leaf)).float() + added


def _whole(values: Tensor) -> Any:
    return cast(DTensor, values.to(PartialState().device)).full_tensor() if isinstance(values, DTensor) else values
