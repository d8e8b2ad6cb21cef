"""The `ig` signal: Integrated Gradients from input embeddings to the log-probability of chosen tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from captum.attr import IntegratedGradients
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from probekit.core.vocabulary import IG_BINS
from probekit.models.cache import KVCache
from probekit.models.devices import halve_on_out_of_memory
from probekit.models.model import Model
from probekit.models.packed import PackedRunner
from probekit.models.stock import StockRunner
from probekit.models.text import encode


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
    model: Model, prompt: np.ndarray, start: int, samples: Sequence[tuple[np.ndarray, np.ndarray]], steps: int
) -> list[Attribution]:
    """For each response to one prompt, and its target positions: attributions up to the last target.

    Tokens from `start` on are blanked in the baseline.
    """
    path = (_SharedPath if isinstance(model.runner, PackedRunner) else _Path)(model, prompt, start, samples)

    def attribute(budget: int) -> Tensor:
        length = path.tokens_read
        with _gradient_checkpointing(model, length > budget):
            return IntegratedGradients(partial(_PathFunction.apply, path)).attribute(
                path.inputs, path.baselines, n_steps=steps, internal_batch_size=len(samples) * max(1, budget // length)
            )

    attributions = halve_on_out_of_memory(attribute, model.backward_tokens).detach().sum(-1).cpu().numpy()
    ends = path.score(torch.cat([path.inputs, path.baselines]), None).view(2, -1).T.tolist()
    return [
        Attribution(np.pad(tokens, (path.fixed, 0))[: targets.max()], *values)
        for tokens, (_, targets), values in zip(attributions, samples, ends, strict=True)
    ]


class _Path:
    """The samples of one prompt, as a function of their [sample, token, width] embeddings from the first blank on."""

    def __init__(
        self, model: Model, prompt: np.ndarray, start: int, samples: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> None:
        self._model, self._own = model, len(prompt) - 1  # a sample's own part starts where its first token is drawn
        self._samples = [(targets, torch.from_numpy(response[targets - len(prompt)])) for response, targets in samples]
        rows = [np.concatenate([prompt, response])[: targets.max()] for response, targets in samples]
        longest = max(map(len, rows))
        ids = np.stack([np.pad(row, (0, longest - len(row))) for row in rows])
        blanked = np.stack([baseline_ids(model, row, start) for row in ids])
        self.fixed = min([*np.flatnonzero(ids[0] != blanked[0])[:1].tolist(), self._own])
        # The path is built in float32 whatever the model's dtype, and rounded only as it goes in.
        self._ids, embed = torch.from_numpy(ids).to(model.input_device), model.runner.parts.embed
        self.inputs, self.baselines = (
            embed(torch.from_numpy(each[:, self.fixed :])).float() for each in (ids, blanked)
        )
        self.tokens_read = longest  # at each point

    def score(self, embeddings: Tensor, gradients: Tensor | None) -> Tensor:
        """The targets' log-probability at [point * sample] rows. Fills in `gradients`, if given."""
        count, runner = len(self._samples), cast(StockRunner, self._model.runner)
        points, values = embeddings.detach().unflatten(0, (-1, count)), []
        prefix = runner.parts.embed(self._ids[:1, : self.fixed]).expand(len(points), -1, -1)
        with torch.set_grad_enabled(gradients is not None):
            for index, (targets, _) in enumerate(self._samples):
                end = int(targets.max())
                own = points[:, index, : end - self.fixed].requires_grad_(gradients is not None)
                whole = torch.cat([prefix, own.to(prefix.dtype)], dim=1)
                value = self._value(index, runner.run_embedded(self._ids[index, :end].expand(len(own), -1), whole), 0)
                if gradients is not None:
                    gradients[index::count, : own.shape[1]] = torch.autograd.grad(value.sum(), own)[0]
                values.append(value.detach())
        return torch.stack(values, dim=1).flatten().to(embeddings.device)

    def _value(self, sample: int, hidden: Tensor, first: int) -> Tensor:
        """From [point, token, hidden] states that begin at this position."""
        targets, chosen = self._samples[sample]
        logprobs = self._model.logits(hidden[:, torch.from_numpy(targets - 1 - first)]).log_softmax(-1)
        return logprobs[:, torch.arange(len(chosen)), chosen].sum(1)


class _SharedPath(_Path):
    """On the packed runner, the samples share work.

    Tokens before the first blank never move, so they are read once. The rest of the prompt is the same for
    every sample at each point of the path, so it is read once for each point. Only the backward pass through
    it has to be repeated for each sample.
    """

    def __init__(self, model: Model, *arguments: Any) -> None:
        super().__init__(model, *arguments)
        self.tokens_read = self.inputs.shape[1]
        self._prefix = self._read(0, model.runner.parts.embed(self._ids[:1, : self.fixed]), KVCache())[1]

    def score(self, embeddings: Tensor, gradients: Tensor | None) -> Tensor:
        count, split = len(self._samples), self._own - self.fixed
        points = embeddings.detach().unflatten(0, (-1, count))
        values = []
        with torch.set_grad_enabled(gradients is not None):
            shared = points[:, 0, :split].requires_grad_(gradients is not None)
            _, before = self._read(0, shared, self._prefix)
            for index, (targets, _) in enumerate(self._samples):
                end = int(targets.max()) - self.fixed
                own = points[:, index, split:end].requires_grad_(gradients is not None)
                value = self._value(index, self._read(index, own, before)[0], self._own)
                if gradients is not None:
                    found = torch.autograd.grad(value.sum(), [shared, own], retain_graph=True, materialize_grads=True)
                    gradients[index::count, :end] = torch.cat(found, dim=1)
                values.append(value.detach())
                del value  # it holds this sample's part of the graph
        return torch.stack(values, dim=1).flatten().to(embeddings.device)

    def _read(self, sample: int, embeddings: Tensor, before: KVCache) -> tuple[Tensor, KVCache]:
        """The final states of tokens that follow those in `before`, and a cache of them all."""
        if not embeddings.shape[1]:
            return embeddings, before
        cache, runner = before.fork(), self._model.runner
        ids = self._ids[sample, before.length :][: embeddings.shape[1]].expand(len(embeddings), -1)
        with runner.parts.embedded_as(embeddings):
            return runner.extend(cache, ids), cache


class _PathFunction(torch.autograd.Function):
    """Shows a path to captum as an ordinary function of independent rows."""

    @staticmethod
    def forward(ctx: Any, path: _Path, embeddings: Tensor) -> Tensor:
        ctx.gradients = torch.zeros_like(embeddings)
        return path.score(embeddings, ctx.gradients)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[None, Tensor]:
        return None, ctx.gradients * weights[:, None, None]


@contextmanager
def _gradient_checkpointing(model: Model, enabled: bool) -> Iterator[None]:
    """Keep only each block's input for the backward pass, so that a long trace fits in memory."""
    originals = [(block, block.forward) for block in model.runner.parts.blocks if enabled]
    try:
        for block, forward in originals:
            block.forward = partial(checkpoint, forward, use_reentrant=False)
        yield
    finally:
        for block, forward in originals:
            block.forward = forward
