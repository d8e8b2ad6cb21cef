"""The stock runner's attention: the model's own kernel and mask, on a block of queries at a time."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from probekit.models.devices import has_flash, without_cudnn_attention
from probekit.models.runners.attention import AttentionRows
from probekit.models.runners.masks import LazyMask

IMPLEMENTATION = "probekit_stock"
HANDLER = "probekit_attention"  # the attribute through which an attention module reaches its runner


@dataclass(frozen=True)
class StockCall(AttentionRows):
    """What a layer gave to its attention function. Its rows come from the model's own plain attention."""

    value: Tensor
    module: Any
    options: dict[str, Any]
    allowed: Callable[[Tensor, int], Tensor]  # as `LazyMask.rows`
    least_queries = 64  # each call copies the keys for every head, which costs about as much as this many rows

    def weights(self, columns: Tensor, keys: int) -> Tensor:
        query = self.query.take_along_dim(columns[:, None, :, None], dim=2).float()
        key, value = self.key[:, :, :keys].float(), self.value[:, :, :keys, :1].float()  # the output is not needed
        return _eager(self.module, query, key, value, self.allowed(columns, keys), **self.options)[1].float()


@dataclass(frozen=True)
class WholeMatrix(AttentionRows):
    """A layer that computed all its weights. `query` is that [row, head, query, key] matrix, and `key` its `mT`."""

    def weights(self, columns: Tensor, keys: int) -> Tensor:
        return self.query[..., :keys].take_along_dim(columns[:, None, :, None], dim=2).float()


def eager_function(module: Any) -> Callable[..., Any]:
    return sys.modules[type(module).__module__].eager_attention_forward


def attend_in_blocks(call: StockCall, mask: LazyMask, supports_sdpa: bool, block: int | None = None) -> Tensor:
    """[row, query, head, dim], where the queries are the last of the keys' tokens."""
    query, key, value, options = call.query, call.key, call.value, call.options
    rows, heads, queries, keys = call.shape
    fused = supports_sdpa and options.get("softcap") is None and options.get("s_aux") is None
    # For these, torch has no fused kernel, and would build the whole matrix.
    lean = fused and query.shape[3] == value.shape[3] and (not query.is_cuda or has_flash(query))
    if lean and mask.is_plainly_causal and not block:
        options = {**options, "is_causal": True}
        return sdpa_attention_forward(call.module, query, key, value, None, **options)[0]
    block = block or (512 if lean else min(512, max(16, (2**24 if query.is_cpu else 2**28) // (rows * heads * keys))))
    kernel = sdpa_attention_forward if fused else _eager

    @without_cudnn_attention()
    def attend(start: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        own = slice(start, min(start + block, queries))
        seen = slice(mask.first_key(keys - queries + start), keys - queries + own.stop)
        allowed = mask.block(own, seen).to(query.device)
        return kernel(call.module, query[:, :, own], key[:, :, seen], value[:, :, seen], allowed, **options)[0]

    # A backward pass would otherwise keep the mask and the weights of every block.
    run = partial(checkpoint, attend, use_reentrant=False) if query.requires_grad and queries > block else attend
    return torch.cat([run(start, query, key, value) for start in range(0, queries, block)], dim=1)


def _eager(module: Any, query: Tensor, key: Tensor, value: Tensor, allowed: Tensor, **options: Any) -> Any:
    mask = torch.where(allowed.to(query.device), query.new_zeros(()), torch.finfo(query.dtype).min)
    return eager_function(module)(module, query, key, value, mask, **options)


@without_cudnn_attention()
def _dispatch(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    return getattr(module, HANDLER)(module, query, key, value, attention_mask, options), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
AttentionMaskInterface.register(IMPLEMENTATION, lambda **arguments: LazyMask(arguments))
