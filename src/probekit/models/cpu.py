"""Matrix products on a CPU: summed in float32, whatever the weights are held in, and on oneDNN.

On x86, torch sends float32 products to MKL, which is slow on AMD processors. oneDNN, which also ships inside
torch, picks its kernel by instruction set, and gives the same values up to rounding. Without
instructions for it, a product in half precision is several times slower than widening both sides. FBGEMM,
which torch ships too, widens float16 weights in its registers, and so reads half the bytes.
"""

import math
import os
from collections.abc import Callable
from functools import cached_property, partial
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
_EMULATED = (torch.float16,) if torch.cpu._is_avx512_bf16_supported() else (torch.float16, torch.bfloat16)
_HAS_FBGEMM = "fbgemm" in torch.backends.quantized.supported_engines
_USUAL_ROWS = 32  # what oneDNN lays out a packed matrix for; any number may then meet it
_PACKED_SLICE = 2**25  # weights; packing takes two float32 copies of them
_SLICE = 2**21  # weights that are widened at once, so that they are still in the cache when they are used
_SLICE_BY_ROW = 2**15  # with many rows, larger slices save reading those again


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _AVAILABLE:
        return nn.functional.linear(inputs, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """It has the dtype of the inputs."""
    if weight.dtype == torch.float32:
        return _product(inputs, weight, bias)
    rows, (outputs, width) = inputs.shape[:-1].numel(), weight.shape
    if rows == 1 and inputs.dtype == weight.dtype:  # torch's own kernel for a vector is quick
        return nn.functional.linear(inputs, weight, bias)
    size = max(_SLICE, min(rows * _SLICE_BY_ROW, 16 * _SLICE)) // width // 64 * 64 or 64
    wide, parts = inputs.float(), []
    for start in range(0, outputs, size):
        own = slice(start, start + size)
        parts.append(_product(wide, weight[own].float(), None if bias is None else bias[own].float()))
    return (torch.cat(parts, -1) if parts[1:] else parts[0]).to(inputs.dtype)


class _PackedLinear:
    """The product of a layer whose weights are held in 16 bits, from a copy that it packs on first use.

    The layer's own weights are mapped from their file, so they take no memory once nothing reads them.
    """

    def __init__(self, layer: nn.Linear) -> None:
        self._weight, self._bias = layer.weight, layer.bias  # a cycle through the layer would keep the copy alive

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad or not inputs.numel():
            return _FrozenLinear.apply(inputs, self._weight, self._bias)
        if inputs.dtype == self._weight.dtype and inputs.dtype not in _EMULATED:
            return _product(inputs, self._reordered, self._bias)
        rows, bias = inputs.reshape(-1, inputs.shape[-1]).float(), self._bias
        parts = [torch.ops.quantized.linear_dynamic_fp16(rows, packed).div_(scale) for packed, scale in self._slices]
        product = torch.cat(parts, -1) if parts[1:] else parts[0]
        return (product if bias is None else product.add_(bias)).to(inputs.dtype).view(*inputs.shape[:-1], -1)

    @cached_property
    def _reordered(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self._weight, _USUAL_ROWS)

    @cached_property
    def _slices(self) -> list[tuple[Any, float]]:
        """Scaled to the top of float16's range, which keeps each exactly unless it is under 2**-31 of the largest."""
        slices = []
        for weight in self._weight.split(max(1, _PACKED_SLICE // self._weight.shape[1])):
            largest = weight.abs().max().item()
            scale = 2.0 ** min(15 - math.frexp(largest)[1], 64)
            packed = torch.ops.quantized.linear_prepack_fp16(weight.float().mul_(scale), None)
            slices.append((packed, scale if math.isfinite(largest) else math.nan))  # packing would hide an infinity
        return slices


class _FrozenLinear(torch.autograd.Function):
    """The gradient of the input alone, which is all that Integrated Gradients asks for."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _linear(inputs, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _linear(gradient, ctx.weight.T, None), None, None


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    product = _FrozenLinear.apply if inputs.requires_grad else _linear
    return product(inputs, layer.weight, layer.bias)


def multiplier(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """`rows @ matrix`, for a matrix that many small batches of rows will meet."""
    if not _helps(matrix):
        return lambda rows: rows @ matrix
    packed = torch.ops.mkldnn._reorder_linear_weight(matrix.T, _USUAL_ROWS)
    return lambda rows: _product(rows, packed, None)


def _helps(weight: Tensor) -> bool:
    return _AVAILABLE and weight.is_cpu and weight.dtype == torch.float32


def use_onednn(network: nn.Module, in_float32: bool = False, packed: bool = False) -> None:
    """Switch the linear layers of a frozen network, where that helps, or all if it is to compute `in_float32`.

    Then, or if they are to be `packed`, 16-bit weights get a packed copy. So they should be mapped from their file.
    """
    for layer in (module for module in network.modules() if type(module) is nn.Linear):
        weight = layer.weight
        if (in_float32 or packed) and weight.dtype != torch.float32 and _AVAILABLE and _HAS_FBGEMM:
            layer.forward = _PackedLinear(layer)  # type: ignore[method-assign,assignment]
        elif in_float32 or _helps(weight) or (_AVAILABLE and weight.is_cpu and weight.dtype in _EMULATED):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
