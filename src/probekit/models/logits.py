"""The head of a next-token distribution. It needs torch alone, so that it also runs inside vLLM."""

import torch
from torch import Tensor

from probekit.core.vocabulary import TOP_K

_BLOCK = 64


def summarise_logits(logits: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted top log-probabilities, the chosen token's and the entropy; and the top ids."""
    vocab = logits.shape[1]
    blocks = vocab // _BLOCK
    rows = max(2, 2**19 // vocab) if logits.is_cpu else max(1, len(logits))  # a few rows stay in a CPU's cache
    found = []
    for part in logits.split(rows):
        # A block is a strided set of ids, so that its maximum comes from whole-row comparisons.
        maxima = part[:, : blocks * _BLOCK].unflatten(1, (_BLOCK, blocks)).amax(1)
        weights = part.softmax(1)
        total = weights.sum(1, keepdim=True)  # 1 only roughly, and large logits would magnify the difference
        likeliest = weights.amax(1, keepdim=True)
        found.append((maxima, total, likeliest, weights.mul_(part).nansum(1, keepdim=True)))  # 0 * -inf counts as 0
    maxima, total, likeliest, weighted = (torch.cat(each) for each in zip(*found, strict=True))
    top, ids = _largest(logits, maxima)
    normaliser = top[:, :1] - (likeliest / total).log()
    own = logits.gather(1, chosen.to(logits.device)[:, None])
    return torch.cat([top - normaliser, own - normaliser, (normaliser - weighted / total).clamp_(min=0)], dim=1), ids


def _largest(logits: Tensor, maxima: Tensor) -> tuple[Tensor, Tensor]:
    """An exact top-k that sorts little: the k largest values lie in the k blocks with the largest maxima."""
    (tokens, vocab), blocks = logits.shape, maxima.shape[1]
    best = maxima.topk(min(TOP_K, blocks), sorted=False).indices
    members = best[:, :, None] + blocks * torch.arange(_BLOCK, device=logits.device)
    remainder = torch.arange(blocks * _BLOCK, vocab, device=logits.device).expand(tokens, -1)
    candidates = torch.cat([members.flatten(1), remainder], dim=1)
    top, order = logits.gather(1, candidates).topk(TOP_K)
    return top, candidates.gather(1, order)
