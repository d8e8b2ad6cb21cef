"""The model's own forward pass with plain attention, on one trace, with nothing of a runner in it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probekit.models.backends import Hook, run_hooked
from probekit.models.model import Model
from probekit.models.parts import Parts
from probekit.models.signals.spans import Spans


class PlainPass:
    """What signals are checked against. It holds the values at the response's tokens."""

    @torch.no_grad()
    def __init__(self, model: Model, trace: Spans) -> None:
        self.model, self.trace, self.ids = model, trace, np.concatenate([trace.prompt, trace.response])
        parts, structure, positions = model.runner.parts, model.structure, trace.positions("tokens")
        kept: dict[str, list[Tensor]] = defaultdict(list)

        def keep(point: str, values: Tensor) -> None:
            kept[point].append(values[torch.from_numpy(positions)].float().cpu())

        def keep_rows(_: object, __: object, output: Sequence[Any]) -> None:
            for matrix in (each for each in output[1:] if isinstance(each, Tensor) and each.ndim == 4):
                kept["attention"].append(matrix[0, :, torch.from_numpy(trace.queries("rows"))].float().cpu())

        def forward() -> None:
            # Asked for their weights, newer models would hold every layer's until the pass ends.
            asked = {"output_attentions": True} if parts.returns_weights_on_request else {}
            self.logprobs = plain_logprobs(parts, self.ids, positions - 1, **asked).cpu().numpy()  # [token, vocab]

        points = structure.hook_points.keys() - {"attention"}
        hooks = [Hook(layer, point, partial(keep, point)) for point in points for layer in structure.layers_with(point)]
        with ExitStack() as handles:
            for layer in structure.layers_with("attention"):
                module = parts.network.get_submodule(structure.attention_path(layer))
                handles.enter_context(module.register_forward_hook(keep_rows))
            run_hooked(parts.network, structure, forward, hooks)
        # Each is [layer, token, width].
        self.activations = {point: torch.stack(layers).numpy() for point, layers in kept.items()}
        self.attention = self.activations.pop("attention", np.empty(0))  # [layer, head, query, key]


def plain_logprobs(parts: Parts, ids: np.ndarray, positions: np.ndarray, **options: Any) -> Tensor:
    """[position, vocab], of the token after each."""
    with _eager(parts):
        output = parts.network(input_ids=torch.tensor(ids, device=parts.device)[None], use_cache=False, **options)
    return output.logits[0, torch.from_numpy(positions)].float().log_softmax(-1)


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


@contextmanager
def _eager(parts: Parts) -> Iterator[None]:
    before = parts.decoder.config._attn_implementation
    parts.use_attention("eager")
    try:
        yield
    finally:
        parts.use_attention(before)
