"""CUDA's flash attention, which takes no mask."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention


def has_flash(query: Tensor) -> bool:
    """Not in float32, before Ampere, or with heads wider than 256. No other lean kernel takes grouped heads."""
    return query.is_cuda and can_use_flash_attention(SDPAParams(query, query, query, None, 0.0, False, False))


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
        return cls(queries, queries * columns + torch.nn.functional.pad(first, (0, 1)), end - first, end)


def attend_to_spans(query: Tensor, key: Tensor, value: Tensor, spans: KeySpans, scaling: float) -> Tensor:
    """For one query in each row. Unlike the kernel that takes a mask, it spreads a long row over the whole GPU."""
    dim = query.shape[3]
    grouped, key, value = query.reshape(len(spans.lengths), -1, dim), key.view(-1, 1, dim), value.view(-1, 1, dim)
    layout = (spans.queries, spans.starts, 1, spans.longest)
    output, *_ = torch.ops.aten._flash_attention_forward(
        grouped, key, value, *layout, 0.0, False, False, scale=scaling, seqused_k=spans.lengths
    )
    return output.reshape(query.shape)
