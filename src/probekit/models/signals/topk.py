"""The `topk` signal: the head of each next-token distribution, and the confidence that follows from it."""

import torch
from torch import Tensor

from probekit.models.logits import summarise_logits
from probekit.models.model import Model


def topk_signal(model: Model, hidden: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """[token, 22] values and [token, 20] ids, from the [token, hidden] states that `chosen` were drawn from.

    The output head runs on a slice of tokens at a time, so no [token, vocab] tensor exists.
    """
    slices = zip(hidden.split(model.head_tokens), chosen.split(model.head_tokens), strict=True)
    values, top_ids = zip(*(summarise_logits(model.logits(states), ids) for states, ids in slices), strict=True)
    return torch.cat(values), torch.cat(top_ids)
