"""Integrated Gradients from input embeddings to the log-probability of chosen tokens."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from probekit.core.vocabulary import IG_BINS
from probekit.models.devices import halve_on_out_of_memory
from probekit.models.model import Model
from probekit.models.runners.cache import Continuation, KVCache
from probekit.models.runners.packed import PackedRunner
from probekit.models.runners.stock import StockRunner
from probekit.models.text import encode

_Sample = tuple[np.ndarray, np.ndarray]  # a response, and the positions of its targets


@dataclass(frozen=True)
class Attribution:
    tokens: np.ndarray  # [token], for every position before the last target; 0 where the baseline is the input
    at_input: float  # the summed log-probability of the targets
    at_baseline: float

    @property
    def error(self) -> float:
        """How far the attributions are from completeness, as a share of the change that they explain."""
        change = self.at_input - self.at_baseline
        return abs(self.tokens.sum() - change) / abs(change) if change else 0.0

    def features(self) -> np.ndarray:
        """[32]: signed sums in equal bins of position, then absolute sums."""
        bins = np.arange(len(self.tokens)) * IG_BINS // len(self.tokens)
        return np.concatenate([np.bincount(bins, values, IG_BINS) for values in (self.tokens, abs(self.tokens))])


def baseline_ids(model: Model, ids: np.ndarray, start: int) -> np.ndarray:
    """The ids with each ordinary token from `start` on blanked to a newline.

    The template before the question, the first token and all special tokens stay as they are. They are
    attention sinks, and a path that moves them is too rough to integrate.
    """
    blank = (encode(model.tokenizer, "\n") or [min(model.stop_ids, default=0)])[-1]
    baseline = np.where(np.isin(ids, list(model.tokenizer.added_tokens_decoder)), ids, blank)
    baseline[: max(start, 1)] = ids[: max(start, 1)]
    return baseline


def integrated_gradients(
    model: Model, prompt: np.ndarray, start: int, samples: Sequence[_Sample], steps: int
) -> list[Attribution]:
    """For each response to one prompt: attributions up to its last target, by the Gauss-Legendre rule.

    Tokens from `start` on are blanked in the baseline.
    """
    path = (_SharedPath if isinstance(model.runner, PackedRunner) else _Path)(model, prompt, start, samples)
    nodes, weights = (torch.tensor(each).float() for each in np.polynomial.legendre.leggauss(steps))
    ends = torch.tensor([1.0, 0.0])

    def attribute(budget: int) -> tuple[Tensor, Tensor]:
        points = max(1, budget // path.tokens_read)
        with _recomputing(model, path.tokens_read if path.tokens_read > budget else 0):
            slopes = torch.cat([path.score((part + 1) / 2, True)[1] for part in nodes.split(points)])
        values = torch.cat([path.score(part, False)[0] for part in ends.split(points)])
        model.backward_tokens = budget  # or every prompt would run out of memory again
        return slopes, values

    slopes, values = halve_on_out_of_memory(attribute, model.backward_tokens)
    attributions = torch.tensordot(weights / 2, slopes.cpu(), dims=1).numpy()
    return [
        Attribution(np.pad(tokens, (path.fixed, 0))[: targets.max()], *both)
        for tokens, (_, targets), both in zip(attributions, samples, values.T.tolist(), strict=True)
    ]


def input_bytes(model: Model, tokens: int) -> int:
    """What a pass keeps if its blocks are recomputed: the input of each."""
    return tokens * model.layers * model.sizes.hidden * model.dtype.itemsize


def offloads(model: Model, tokens: int) -> bool:
    """Whether those inputs wait on the host, since they would take much of what the weights leave of a GPU."""
    return model.asynchronous and input_bytes(model, tokens) > model.spare_bytes / 4


class _Path:
    """The straight line from the baseline to the input, for the samples of one prompt and from the first blank on."""

    def __init__(self, model: Model, prompt: np.ndarray, start: int, samples: Sequence[_Sample]) -> None:
        self._model = model
        self._fork = len(prompt) - 1  # the samples part where their first tokens are drawn
        self._samples = [(targets, torch.from_numpy(response[targets - len(prompt)])) for response, targets in samples]
        rows = [np.concatenate([prompt, response])[: targets.max()] for response, targets in samples]
        self.tokens_read = longest = max(map(len, rows))  # at each point
        ids = np.stack([np.pad(row, (0, longest - len(row))) for row in rows])
        blanked = np.stack([baseline_ids(model, row, start) for row in ids])
        self.fixed = min([*np.flatnonzero(ids[0] != blanked[0])[:1].tolist(), self._fork])
        self._ids, self._blanked = (torch.from_numpy(each).to(model.input_device) for each in (ids, blanked))

    def score(self, points: Tensor, differentiate: bool) -> tuple[Tensor, Tensor]:
        """The targets' [point, sample] log-probability, and each token's [point, sample, token] share of its slope."""
        points, device = points.to(self._ids.device), self._ids.device
        values = torch.empty(len(points), len(self._samples), device=device)
        slopes = torch.zeros(*values.shape, self._ids.shape[1] - self.fixed, device=device)
        with torch.set_grad_enabled(differentiate), ExitStack() as held:
            shared = self._begin(points, held)
            for sample, (targets, _) in enumerate(self._samples):
                values[:, sample], gradients = self._differentiate(sample, points, shared)
                if differentiate:
                    start, end = self._ends(sample, slice(self.fixed, int(targets.max())))
                    slopes[:, sample, : len(end)] = (torch.cat([*gradients], dim=1) * (end - start)).sum(-1)
        return values, slopes

    def _begin(self, points: Tensor, held: ExitStack) -> Any:
        """The work that the samples share."""
        return self._model.runner.parts.embed(self._ids[:1, : self.fixed]).expand(len(points), -1, -1)

    def _differentiate(self, sample: int, points: Tensor, shared: Any) -> tuple[Tensor, Sequence[Tensor]]:
        end, runner = int(self._samples[sample][0].max()), cast(StockRunner, self._model.runner)
        moving = self._embedded(sample, points, slice(self.fixed, end))
        hidden = runner.run_embedded(
            self._ids[sample, :end].expand(len(moving), -1), torch.cat([shared, moving], dim=1)
        )
        return self._value(sample, hidden, 0, [moving])

    def _ends(self, sample: int, span: slice) -> Iterator[Tensor]:
        """[token, width] embeddings of the baseline and the input."""
        return (self._model.runner.parts.embed(ids[sample, span]).float() for ids in (self._blanked, self._ids))

    def _embedded(self, sample: int, points: Tensor, span: slice) -> Tensor:
        """[point, token, width]. The path is built in float32 whatever the model's dtype, and rounded as it goes in."""
        start, end = self._ends(sample, span)
        along = start + points[:, None, None] * (end - start)
        return along.to(self._model.dtype).requires_grad_(torch.is_grad_enabled())

    def _value(self, sample: int, hidden: Tensor, first: int, inputs: list[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        """With its gradients, from [point, token, hidden] states that begin at the position `first`."""
        targets, chosen = self._samples[sample]
        logprobs = self._model.logits(hidden[:, torch.from_numpy(targets - 1 - first)]).log_softmax(-1)
        value = logprobs[:, torch.arange(len(chosen)), chosen].sum(1)
        if not torch.is_grad_enabled():
            return value, ()
        again = len(inputs) > 1 and sample + 1 < len(self._samples)  # the shared part of the graph
        return value.detach(), torch.autograd.grad(value.sum(), inputs, retain_graph=again)


class _SharedPath(_Path):
    """On the packed runner, the samples share work.

    Tokens before the first blank never move, so they are read once. The rest of the prompt is the same for
    every sample at each point of the path, so it is read once for each point. Only the backward pass through
    it has to be repeated for each sample.
    """

    def __init__(self, model: Model, prompt: np.ndarray, start: int, samples: Sequence[_Sample]) -> None:
        super().__init__(model, prompt, start, samples)
        self.tokens_read -= self.fixed
        self._prefix = KVCache(max_new_tokens=self.fixed)
        for ids in self._ids[:1, : self.fixed].split(model.batch_tokens, dim=1) if self.fixed else ():
            model.runner.extend(self._prefix, ids)
        if len(samples) == 1 or 8 * (self._fork - self.fixed) < self.tokens_read:  # too little to be worth sharing
            self._fork = self.fixed

    def _begin(self, points: Tensor, held: ExitStack) -> tuple[KVCache, list[Tensor]]:
        if self._fork == self.fixed:
            return self._prefix, []
        cache, span = Continuation(self._prefix), slice(self.fixed, self._fork)
        held.enter_context(cache.kept())
        prompt = self._embedded(0, points, span)
        self._read(0, span, prompt, cache)
        return cache, [prompt]

    def _differentiate(self, sample: int, points: Tensor, shared: Any) -> tuple[Tensor, Sequence[Tensor]]:
        (before, inputs), span = shared, slice(self._fork, int(self._samples[sample][0].max()))
        moving = self._embedded(sample, points, span)
        return self._value(
            sample, self._read(sample, span, moving, Continuation(before)), self._fork, [*inputs, moving]
        )

    def _read(self, sample: int, span: slice, embeddings: Tensor, cache: KVCache) -> Tensor:
        with self._model.runner.parts.embedded_as(embeddings):
            return self._model.runner.extend(cache, self._ids[sample, span].expand(len(embeddings), -1))


@contextmanager
def _recomputing(model: Model, tokens: int) -> Iterator[None]:
    """Keep only each block's input for the backward pass, so that this many tokens fit in memory. 0 keeps all."""
    with ExitStack() as undo:
        for block in model.runner.parts.blocks if tokens else ():
            undo.enter_context(patch.object(block, "forward", partial(checkpoint, block.forward, use_reentrant=False)))
        if offloads(model, tokens):
            undo.enter_context(torch.autograd.graph.save_on_cpu(pin_memory=True))
        yield
