"""The `ig` signal: Integrated Gradients from input embeddings to the log-probability of chosen tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from captum.attr import IntegratedGradients
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from probekit.models.attention import Attend, AttentionCall, causal_attention
from probekit.models.devices import halve_on_out_of_memory
from probekit.models.model import Model
from probekit.models.text import encode
from probekit.vocabulary import IG_BINS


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


def token_budget(model: Model) -> int:
    """Tokens in one backward pass, which keeps the activations of every layer."""
    return model.batch_tokens // 4


def baseline_ids(model: Model, ids: np.ndarray, start: int) -> np.ndarray:
    """The ids with each ordinary token from `start` on blanked to a newline.

    The template before the question, the first token and all special tokens stay as they are. Models park
    attention on those, and a path that moves them is too rough to integrate.
    """
    baseline = np.where(np.isin(ids, list(model.tokenizer.added_tokens_decoder)), ids, _blank(model))
    baseline[: max(start, 1)] = ids[: max(start, 1)]
    return baseline


def _blank(model: Model) -> int:
    return (encode(model.tokenizer, "\n") or [min(model.stop_ids, default=0)])[-1]


def integrated_gradients(model: Model, ids: np.ndarray, start: int, targets: np.ndarray, steps: int) -> Attribution:
    """Attribute the log-probability of `ids[targets]` to the tokens from `start` up to the last target."""
    inputs = ids[: targets.max()]
    baseline = baseline_ids(model, inputs, start)
    # Tokens before the first blank never move, so they are read once and need no gradient.
    fixed = min([*np.flatnonzero(inputs != baseline)[:1].tolist(), int(targets.min()) - 1])
    with torch.no_grad():
        attend = _after_prefix(model, inputs[:fixed])
        ends = model.embed(torch.from_numpy(np.stack([inputs[fixed:], baseline[fixed:]]))).float()
    positions = torch.arange(fixed, len(inputs))[None]
    drawn_at, chosen = torch.from_numpy(targets - 1 - fixed), torch.from_numpy(ids[targets])

    def log_probability(embeddings: Tensor) -> Tensor:
        # The path is built in float32 whatever the model's dtype, and rounded only here.
        hidden = model.hidden(embeddings.to(model.dtype), positions, attend)
        logprobs = model.logits(hidden[:, drawn_at]).log_softmax(-1)
        return logprobs[:, torch.arange(len(chosen)), chosen].sum(1).to(embeddings.device)

    def attribute(budget: int) -> Tensor:
        length = ends.shape[1]
        with _recomputing(model, length > budget):
            method = IntegratedGradients(log_probability)
            return method.attribute(ends[:1], ends[1:], n_steps=steps, internal_batch_size=max(1, budget // length))

    attributions = halve_on_out_of_memory(attribute, token_budget(model))
    with torch.no_grad():
        at_input, at_baseline = log_probability(ends).tolist()
    return Attribution(np.pad(attributions[0].sum(-1).detach().cpu().numpy(), (fixed, 0)), at_input, at_baseline)


def _after_prefix(model: Model, prefix: np.ndarray) -> Attend:
    """Attention for rows that all continue this prefix."""
    if not len(prefix):
        return causal_attention
    seen: dict[int, AttentionCall] = {}

    def remember(call: AttentionCall) -> Tensor:
        seen[call.layer] = call
        return causal_attention(call)

    def attend(call: AttentionCall) -> Tensor:
        key, value = (
            torch.cat([before.expand(len(now), -1, -1, -1), now], dim=2)
            for before, now in ((seen[call.layer].key, call.key), (seen[call.layer].value, call.value))
        )
        return causal_attention(replace(call, key=key, value=value))

    model.hidden(model.embed(torch.from_numpy(prefix)[None]), torch.arange(len(prefix))[None], remember)
    return attend


@contextmanager
def _recomputing(model: Model, enabled: bool) -> Iterator[None]:
    """Keep only each block's input for the backward pass, so that a long trace fits in memory."""
    originals = [(block, block.forward) for block in model.blocks if enabled]
    try:
        for block, forward in originals:
            block.forward = partial(checkpoint, forward, use_reentrant=False)
        yield
    finally:
        for block, forward in originals:
            block.forward = forward
