"""The model's own forward pass with plain attention, on one trace, with nothing of a runner in it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probekit.models.backends import Hook, run_hooked
from probekit.models.runner import Parts


@contextmanager
def _eager(parts: Parts) -> Iterator[None]:
    own = parts.decoder.config._attn_implementation
    parts.use_attention("eager")
    try:
        yield
    finally:
        parts.use_attention(own)


def plain_logprobs(parts: Parts, ids: np.ndarray, positions: np.ndarray, **options: Any) -> Tensor:
    """[position, vocab], of the token after each."""
    with _eager(parts):
        logits = parts.network(
            input_ids=torch.tensor(ids, device=parts.device)[None], use_cache=False, **options
        ).logits
    return logits[0, torch.from_numpy(positions)].float().log_softmax(-1)


@torch.no_grad()
def plain_values(parts: Parts, ids: np.ndarray, positions: np.ndarray, queries: np.ndarray) -> dict[str, np.ndarray]:
    """Each signal at these positions as [layer, position, column], and attention as [layer, query, head * key]."""
    sites, kept = parts.structure.sites, dict[str, list[Tensor]]()

    def keep(signal: str, values: Tensor) -> None:
        kept.setdefault(signal, []).append(values[torch.from_numpy(positions)].float().cpu())

    def keep_rows(_: object, __: object, output: Sequence[Any]) -> None:
        for matrix in (each for each in output[1:] if isinstance(each, Tensor) and each.ndim == 4):
            rows = matrix[0, :, torch.from_numpy(queries)].transpose(0, 1).flatten(1)
            kept.setdefault("attention", []).append(rows.float().cpu())

    def forward() -> None:
        logprobs = plain_logprobs(parts, ids, positions - 1, **asked)
        kept["topk"] = [logprobs[np.arange(len(positions)), ids[positions], None].cpu()]

    # Asked for their weights, newer models would hold every layer's until the pass ends.
    asked = {"output_attentions": True} if parts.returns_weights_on_request else {}
    hooks = [Hook(layer, name, partial(keep, name)) for name in sites.keys() - {"attention"} for layer in sites[name]]
    modules = [parts.network.get_submodule(parts.structure.attention_path(layer)) for layer in sites["attention"]]
    handles = [module.register_forward_hook(keep_rows) for module in modules]
    try:
        run_hooked(parts.network, parts.structure, forward, hooks)
    finally:
        for handle in handles:
            handle.remove()
    return {signal: torch.stack(layers).numpy() for signal, layers in kept.items()}


def plain_attributions(parts: Parts, ids: np.ndarray, blank: np.ndarray, targets: np.ndarray, steps: int) -> np.ndarray:
    """Gauss-Legendre quadrature, one point at a time."""
    end, start = (parts.embed(torch.from_numpy(each[:-1])[None]).float() for each in (ids, blank))
    total = torch.zeros_like(end)
    for node, weight in zip(*np.polynomial.legendre.leggauss(steps), strict=True):
        point = torch.lerp(start, end, float(node + 1) / 2).requires_grad_()
        with parts.embedded_as(point):
            value = plain_logprobs(parts, ids[:-1], targets - 1)[np.arange(len(targets)), ids[targets]].sum()
        total += weight / 2 * torch.autograd.grad(value, point)[0]
    return (total * (end - start))[0].sum(-1).cpu().numpy()
