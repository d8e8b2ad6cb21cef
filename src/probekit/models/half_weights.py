"""A large model in float32 on a CPU, with its matrices held in the 16 bits that they were saved in.

Widening them is exact, so the values are those of float32 weights, in half the memory.
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import Tensor, nn

from probekit.models.architectures import DESCRIBED
from probekit.models.checkpoints import Checkpoint
from probekit.models.devices import total_memory

_CPU = torch.device("cpu")
_MEMORY_SHARE = 1 / 3  # smaller weights are widened once, since doing it for every token slows a lone response
_SAVED_AS = {torch.bfloat16: "BF16", torch.float16: "F16"}


def should_stay_half(checkpoint: Checkpoint, dtype: torch.dtype, weight_bytes: int) -> bool:
    """Whether to pack its matrices from their file, to compute in `dtype`, in which they would take `weight_bytes`.

    Only for types that are tested so. Another's code may round its values to the dtype of a weight.
    """
    is_plain = type(checkpoint) is Checkpoint and not checkpoint.is_adapter  # merging an adapter would round
    is_known = checkpoint.config.get_text_config().model_type in DESCRIBED and checkpoint.config.dtype in _SAVED_AS
    is_large = weight_bytes * 4 // dtype.itemsize > _MEMORY_SHARE * total_memory(_CPU)
    return is_plain and is_known and is_large and dtype in (torch.float32, checkpoint.config.dtype)


def half_weight_bytes(skeleton: Any) -> int:
    return 2 * skeleton.num_parameters() + 2 * sum(weight.numel() for weight in _widened(skeleton))


def is_saved_as_declared(checkpoint: Checkpoint) -> bool:
    """Whether its files hold nothing but the 16-bit dtype of its config."""
    return set(_saved_dtypes(checkpoint)) == {_SAVED_AS[checkpoint.config.dtype]}


def load_half_weights(checkpoint: Checkpoint) -> Any:
    """Its linear layers still need `use_onednn`."""
    if not is_saved_as_declared(checkpoint):  # loading would round the others
        return checkpoint.load_weights(torch.float32, _CPU)
    network = checkpoint.load_weights(checkpoint.config.dtype, _CPU)
    for weight in _widened(network):
        weight.data = weight.data.float()
    with init_empty_weights(include_buffers=False):  # buffers are computed, and some were rounded as they were made
        exact = checkpoint.loader.from_config(copy.deepcopy(checkpoint.config), dtype=torch.float32)
    for name, buffer in exact.named_buffers():
        network.get_buffer(name).data = buffer
    for table in (module for module in network.modules() if type(module) is nn.Embedding):
        table.forward = partial(_look_up, table)  # type: ignore[method-assign]
    return network


def _widened(network: nn.Module) -> set[nn.Parameter]:
    """All weights but the matrices that only plain linear layers and tables use."""
    return {
        weight
        for module in network.modules()
        for name, weight in module.named_parameters(recurse=False)
        if name != "weight" or type(module) not in (nn.Linear, nn.Embedding)
    }


def _saved_dtypes(checkpoint: Checkpoint) -> Iterator[str]:
    for file in checkpoint.weight_files:
        with safe_open(file, "pt") as tensors:
            yield from (tensors.get_slice(name).get_dtype() for name in tensors.keys())  # noqa: SIM118


def _look_up(table: nn.Embedding, ids: Tensor) -> Tensor:
    return table.weight[ids].float()
