"""The fused kernels of attention that take no mask, and which of them suits a call."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from probekit.models.devices import cudnn_attention

_HOPPER = (9, 0)
_CUDNN_LEAST, _CUDNN_UNIT = 8192, 1024  # tokens


def has_flash(query: Tensor) -> bool:
    """Not in float32, before Ampere, or with heads wider than 256. No other lean kernel takes grouped heads."""
    return query.is_cuda and can_use_flash_attention(SDPAParams(query, query, query, None, 0.0, False, False))


def attend_causally(query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
    """On Hopper, cuDNN is the fastest, but builds a plan for each length. So long traces are padded to a few."""
    length, groups, is_flash = query.shape[2], query.shape[1] // key.shape[1], has_flash(query)
    if query.is_cuda and not is_flash:
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    is_long = is_flash and length >= _CUDNN_LEAST and torch.is_inference_mode_enabled()
    in_cudnn = is_long and torch.cuda.get_device_capability(query.device) == _HOPPER
    if in_cudnn and length % _CUDNN_UNIT:
        query, key, value = (
            F.pad(each.transpose(1, 2), (0, 0, 0, 0, 0, -length % _CUDNN_UNIT)).transpose(1, 2)
            for each in (query, key, value)
        )
    with cudnn_attention(in_cudnn):
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=groups > 1)
    return output[:, :, :length]


class KeySpans(NamedTuple):
    """Where the visible keys of each row's each key head are, in a [row, key_head, column, dim] tensor laid flat."""

    queries: Tensor
    starts: Tensor
    lengths: Tensor
    longest: int

    @classmethod
    def of(cls, first: Tensor, end: int, key_heads: int, columns: int) -> "KeySpans":
        """Each row sees the columns from its `first` up to `end`."""
        first = first.int()[:, None].expand(-1, key_heads).flatten()
        queries = torch.arange(len(first) + 1, dtype=torch.int32, device=first.device)
        return cls(queries, queries * columns + F.pad(first, (0, 1)), end - first, end)


def attend_to_spans(query: Tensor, key: Tensor, value: Tensor, spans: KeySpans, scaling: float) -> Tensor:
    """For one query in each row. Unlike the kernel that takes a mask, it spreads a long row over the whole GPU."""
    dim = query.shape[3]
    grouped, key, value = query.reshape(len(spans.lengths), -1, dim), key.view(-1, 1, dim), value.view(-1, 1, dim)
    layout = (spans.queries, spans.starts, 1, spans.longest)
    output, *_ = torch.ops.aten._flash_attention_forward(
        grouped, key, value, *layout, 0.0, False, False, scale=scaling, seqused_k=spans.lengths
    )
    return output.reshape(query.shape)
