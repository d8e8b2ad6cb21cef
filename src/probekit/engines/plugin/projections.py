"""An observer's projections on a model's modules. It needs torch alone.

The hooks only write into fixed buffers, so they can be compiled and captured in a CUDA graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from probekit.engines.plugin.messages import ProjectionHook

_COMPARED, _TOLERANCE = 16, 0.03  # so many of a term's values tell whether the ranks agree, but for rounding


class _Term(NamedTuple):
    """Of a hook's sum, for each token of the latest forward pass."""

    projected: Tensor
    compared: Tensor | None


class Projections:
    """A projection is linear, so that of a sum is the sum of its terms'.

    Under tensor parallelism, a term is either the same on every rank, or a partial sum that a later module reduces.
    That depends on the model, its kernels and the batch, so it is told from the values.
    """

    def __init__(self, tokens: int, device: torch.device, gather: Callable[[Tensor], Tensor] | None = None) -> None:
        """With several ranks, `gather` joins their tensors along the first axis."""
        self._tokens, self._gather, self._terms = tokens, gather, list[_Term]()
        self._offsets = torch.zeros(0, dtype=torch.float32, device=device)
        # For each of the terms' columns: the term that it is of, and the column of the total that it adds to.
        self._sources = self._targets = torch.zeros(0, dtype=torch.long, device=device)

    @property
    def buffers(self) -> list[Tensor]:
        """Each is [token, column]."""
        compared = (term.compared for term in self._terms if term.compared is not None)
        return [*(term.projected for term in self._terms), *compared]

    def attach(self, block: nn.Module, hook: ProjectionHook, centre: Tensor, matrix: Tensor) -> None:
        targets = len(self._offsets) + torch.arange(matrix.shape[1], device=matrix.device)
        self._offsets = torch.cat([self._offsets, -centre @ matrix])
        for path in hook.paths:
            # Most blocks return their output beside the stream, and leave it to the next one to add them.
            module, terms = block.get_submodule(path), [self._add_term(targets) for _ in range(1 if path else 2)]
            register = module.register_forward_pre_hook if hook.side == "input" else module.register_forward_hook
            register(partial(_write, matrix, terms))

    def total(self, lines: Tensor) -> Tensor:
        """The hooks' [token, column] projected values, from some lines of the buffers side by side."""
        width = len(self._targets)
        if self._gather and lines.numel():
            ranks = self._gather(lines[None].contiguous())
            compared = ranks[..., width:].unflatten(2, (-1, _COMPARED))
            is_whole = torch.isclose(compared, compared[:1], _TOLERANCE).all(0).sum(2) > _COMPARED // 2
            lines = torch.where(is_whole[:, self._sources], ranks[0, :, :width], ranks[..., :width].sum(0))
        return self._offsets.expand(len(lines), -1).index_add(1, self._targets, lines[:, :width])

    def _add_term(self, targets: Tensor) -> _Term:
        self._sources = torch.cat([self._sources, torch.full_like(targets, len(self._terms))])
        self._targets = torch.cat([self._targets, targets])
        compared = self._offsets.new_zeros(self._tokens, _COMPARED) if self._gather else None
        self._terms.append(_Term(self._offsets.new_zeros(self._tokens, len(targets)), compared))
        return self._terms[-1]


def _write(matrix: Tensor, terms: list[_Term], _: nn.Module, inputs: Any, *output: Any) -> None:
    values = output[0] if output else inputs[0]
    for part, term in zip(values if isinstance(values, tuple) else (values,), terms, strict=False):
        if part is not None:
            rows = part.flatten(0, -2).float()
            term.projected[: rows.shape[0]].copy_(rows @ matrix)
            if term.compared is not None:
                term.compared[: rows.shape[0]].copy_(rows[:, :_COMPARED])
