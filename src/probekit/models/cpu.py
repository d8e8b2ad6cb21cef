"""Float32 linear layers on oneDNN.

On x86, torch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which also
ships inside torch, picks its kernel by instruction set, and gives the same values up to rounding.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    """The gradient of the input alone, which is all that Integrated Gradients asks for."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient, ctx.weight.T, None), None, None


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    product = _FrozenLinear.apply if inputs.requires_grad else _product
    return product(inputs, layer.weight, layer.bias)


def use_onednn(network: nn.Module) -> None:
    """Switch the linear layers of a frozen network, where that helps."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return
    for layer in network.modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
