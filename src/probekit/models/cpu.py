"""Float32 matrix products on oneDNN.

On x86, torch sends float32 products to MKL, which is slow on AMD processors. oneDNN, which also ships inside
torch, picks its kernel by instruction set, and gives the same values up to rounding.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# torch and oneDNN each keep a kernel for the last 1,024 shapes, and nearly every packed batch is a new shape. That
# comes to some 250 MB. Both read their limit at the first product.
for _cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "64")

_AVAILABLE = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and all(
    hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight")
)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    """The gradient of the input alone, which is all that Integrated Gradients asks for."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _product(inputs, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient, ctx.weight.T, None), None, None


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    product = _FrozenLinear.apply if inputs.requires_grad else _product
    return product(inputs, layer.weight, layer.bias)


def multiplier(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """`rows @ matrix`, for a matrix that many small batches of rows will meet."""
    if not _helps(matrix):
        return lambda rows: rows @ matrix
    packed = torch.ops.mkldnn._reorder_linear_weight(matrix.T, 32)
    return lambda rows: _product(rows, packed, None)


def _helps(weight: Tensor) -> bool:
    return _AVAILABLE and weight.is_cpu and weight.dtype == torch.float32


def use_onednn(network: nn.Module) -> None:
    """Switch the linear layers of a frozen network, where that helps."""
    for layer in network.modules():
        if type(layer) is nn.Linear and _helps(layer.weight):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
