"""The `topk` signal: the head of each next-token distribution, and the confidence that follows from it."""

import torch
from torch import Tensor

from probekit.models.model import Model
from probekit.vocabulary import TOP_K

_BLOCK = 64


def slice_tokens(model: Model) -> int:
    return 256 if model.device.type == "cpu" else 1024


def topk_signal(model: Model, hidden: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """[token, 22] values and [token, 20] ids, from the [token, hidden] states that `chosen` were drawn from.

    The output head runs on a slice of tokens at a time, so no [token, vocab] tensor exists.
    """
    size = slice_tokens(model)
    slices = [
        summarise_logits(model.logits(states), ids)
        for states, ids in zip(hidden.split(size), chosen.split(size), strict=True)
    ]
    return torch.cat([values for values, _ in slices]), torch.cat([ids for _, ids in slices])


def summarise_logits(logits: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted top log-probabilities, the chosen token's and the entropy; and the top ids."""
    top, ids = _largest(logits)
    peak = top[:, :1]
    kept = torch.cat([top, logits.gather(1, chosen.to(logits.device)[:, None])], dim=1) - peak
    rows = max(1, 2**18 // logits.shape[1]) if logits.is_cpu else max(1, len(logits))  # stay in a CPU's cache
    sums = []
    for part, part_peak in zip(logits.split(rows), peak.split(rows), strict=True):
        shifted = part - part_peak
        weights = shifted.exp()
        sums.append(torch.stack([weights.sum(1), shifted.mul_(weights).sum(1)], dim=1))
    total, weighted = torch.cat(sums).split(1, dim=1)
    return torch.cat([kept - total.log(), total.log() - weighted / total], dim=1), ids


def _largest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """An exact top-k that sorts little: the k largest values lie in the k blocks with the largest maxima."""
    tokens, vocab = logits.shape
    blocks = vocab // _BLOCK
    if blocks <= TOP_K:
        return logits.topk(TOP_K)
    # A block is a strided set of ids, so that the maxima come from whole-row comparisons.
    best = logits[:, : blocks * _BLOCK].unflatten(1, (_BLOCK, blocks)).amax(1).topk(TOP_K, sorted=False).indices
    members = best[:, :, None] + blocks * torch.arange(_BLOCK, device=logits.device)
    remainder = torch.arange(blocks * _BLOCK, vocab, device=logits.device).expand(tokens, -1)
    candidates = torch.cat([members.flatten(1), remainder], dim=1)
    top, order = logits.gather(1, candidates).topk(TOP_K)
    return top, candidates.gather(1, order)
