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
    if logits.device != uniforms.device:  # they are float64, which some devices lack
        return draw(logits.to(uniforms.device), uniforms, sampling).to(logits.device)
    probabilities = (logits if sampling.temperature == 1 else logits / sampling.temperature).softmax(-1)
    if sampling.top_k is None and sampling.top_p == 1:
        return _invert_in_blocks(probabilities, uniforms)
    if sampling.top_k is None:
        return _draw_from_nucleus(probabilities, uniforms, sampling.top_p, _BLOCK)
    kept, ids = probabilities.topk(min(sampling.top_k, logits.shape[-1]))
    return _draw_from_sorted(kept / kept.sum(-1, keepdim=True), ids, uniforms, sampling.top_p)


def _draw_from_nucleus(probabilities: Tensor, uniforms: Tensor, top_p: float, count: int) -> Tensor:
    """It sorts the `count` likeliest tokens, and more only in the rows where those fall short of `top_p`."""
    vocab = probabilities.shape[-1]
    kept, ids = probabilities.topk(min(count, vocab))
    chosen = _draw_from_sorted(kept, ids, uniforms, top_p)
    if count < vocab:
        short = (kept.sum(-1) < top_p).nonzero()[:, 0]
        if len(short):
            chosen[short] = _draw_from_nucleus(probabilities[short], uniforms[short], top_p, 32 * count)
    return chosen


def _draw_from_sorted(kept: Tensor, ids: Tensor, uniforms: Tensor, top_p: float) -> Tensor:
    if top_p < 1:
        kept = kept * (kept.cumsum(-1) - kept < max(top_p, _LEAST_TOP_P))
    return ids.gather(1, _invert(kept, uniforms)[0])[:, 0]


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
