"""Drawing a token from logits, given a uniform random number for each row."""

import torch
from torch import Tensor

from probekit.engines.interface import Sampling

_BLOCK = 256
_LEAST_TOP_P = 1e-30  # a smaller one is 0 in float32, which would not even keep the likeliest token


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    """[row] token ids from [row, vocab] logits. Temperature applies first, then top-k, then top-p."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    probabilities = (logits if sampling.temperature == 1 else logits / sampling.temperature).softmax(-1)
    if sampling.top_k is None and sampling.top_p == 1:
        return _invert_in_blocks(probabilities, uniforms)
    if sampling.top_k is None:
        kept, ids = _largest_covering(probabilities, sampling.top_p)
    else:
        kept, ids = probabilities.topk(min(sampling.top_k, logits.shape[-1]))
        kept = kept / kept.sum(-1, keepdim=True)
    if sampling.top_p < 1:
        kept = kept * (kept.cumsum(-1) - kept < max(sampling.top_p, _LEAST_TOP_P))
    return ids.gather(1, _invert(kept, uniforms)[0])[:, 0]


def _largest_covering(probabilities: Tensor, mass: float) -> tuple[Tensor, Tensor]:
    """Sorted probabilities that reach `mass`. A CPU sorts only as many as that takes; a GPU must not wait."""
    vocab = probabilities.shape[-1]
    count = _BLOCK if probabilities.is_cpu else vocab
    while True:
        kept, ids = probabilities.topk(min(count, vocab))
        if count >= vocab or kept.sum(-1).min() >= mass:
            return kept, ids
        count *= 16


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """[row, 1] index at which the running sum passes each uniform's share, and [row] how far into it."""
    running = weights.double().cumsum(-1)
    target = uniforms[:, None].clamp(0, 1 - 1e-12) * running[:, -1:]
    index = torch.searchsorted(running, target, right=True).clamp_(max=weights.shape[-1] - 1)
    return index, (1 - (running.gather(1, index) - target) / weights.gather(1, index))[:, 0]


def _invert_in_blocks(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Choose a block, then a token in it: a running sum over the whole vocabulary is slow."""
    rows, vocab = probabilities.shape
    if vocab % _BLOCK:
        probabilities = torch.nn.functional.pad(probabilities, (0, -vocab % _BLOCK))
    blocks = probabilities.view(rows, -1, _BLOCK)
    block, rest = _invert(blocks.sum(-1), uniforms)
    within, _ = _invert(blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0], rest)
    return (block * _BLOCK + within)[:, 0].clamp_(max=vocab - 1)
