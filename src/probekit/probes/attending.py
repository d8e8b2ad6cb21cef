"""Training attention probes, for many training subsets and penalties in the same passes over the tokens.

As in the solver, each model lowers `sum(log loss) + |w|^2 / (2 C)` on its own rows, standardised by those alone. That
is not convex here, so Adam takes a set number of steps. Its updates are element by element, so no model sways another.
The highest window is found through a soft maximum, which starts near the mean, and hardens.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from probekit.models.devices import with_float64
from probekit.probes.heads.attention import COLUMNS, LOGITS, MOST_LOGIT, VALUES
from probekit.probes.tokens import AttentionModel, Tokens

BATCH_TOKENS = 2048  # whose gradient is taken at once, unless one trace has more
_STEP_TRACES, _STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 32, 200, 3, 30
_RATE, _BIAS_RATE = 0.2, 0.1  # the first is over the root of the width
_HARDEST = 8.0  # the soft maximum's inverse temperature at the end


@dataclass(frozen=True)
class AttentionFits:
    """As `LinearFits`."""

    models: list[list[AttentionModel]]  # by split and penalty
    margins: np.ndarray  # [split, penalty, trace]

    def model(self, split: int, penalty: int = 0, spread: float = 1.0) -> AttentionModel:
        return self.models[split][penalty].scaled(1 / spread)


def fit_attention(
    tokens: Tokens,
    labels: np.ndarray,
    training: np.ndarray,
    penalties: Sequence[float],
    window: int,
    device: torch.device,
    seed: int,
) -> AttentionFits:
    """`labels` is [trace] or [split, trace], and `training` [split, trace]."""
    labels, shares = np.broadcast_to(labels, training.shape), training / training.sum(1, keepdims=True).clip(min=1)
    centres, scales = _standardisation(tokens, shares)
    scales *= ((training & labels).any(1) & (training & ~labels).any(1))[:, None]  # one class leaves every margin 0

    def tensor(values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=with_float64(device))

    origin = centres.mean(0)  # it cancels, and only saves digits
    y, share, shift, scale = map(tensor, (labels, shares, centres - origin, scales))
    strengths = tensor(1 / np.outer(training.sum(1).clip(min=1), penalties))
    weights = tensor(np.zeros((COLUMNS, *strengths.shape, tokens.width))).requires_grad_()
    biases = (share * y).sum(1).logit(1e-3)[:, None, None].repeat(1, len(penalties), 1).requires_grad_()
    groups = [{"params": [weights], "lr": _RATE / math.sqrt(tokens.width)}, {"params": [biases], "lr": _BIAS_RATE}]
    optimiser, generator = torch.optim.Adam(groups, betas=(0.9, 0.99)), np.random.default_rng(seed)
    per_epoch = math.ceil(len(tokens) / _STEP_TRACES)
    epochs = min(max(math.ceil(_STEPS / per_epoch), _FEWEST_EPOCHS), _MOST_EPOCHS)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, epochs * per_epoch)

    for _ in range(epochs):
        order = generator.permutation(len(tokens))
        traces = tokens.in_order(order)
        for step in np.array_split(order, per_epoch):
            hardness = _HARDEST ** (schedule.last_epoch / schedule.total_iters)
            weights.grad, biases.grad = strengths[..., None] * weights.detach(), None
            for rows, values in _batches(next(traces) for _ in step):
                with torch.enable_grad():
                    scaled, x = weights * scale[:, None], tensor(np.concatenate(values) - origin)
                    projected = scaled @ x.T - (scaled * shift[:, None]).sum(-1, keepdim=True)
                    log_odds = soft_margins(projected, list(map(len, values)), window, hardness) + biases
                    own = y[:, None, rows].expand_as(log_odds), per_epoch * share[:, None, rows]
                    binary_cross_entropy_with_logits(log_odds, *own, reduction="sum").backward()
            optimiser.step()
            schedule.step()

    found = (weights.detach() * scale[:, None]).permute(1, 2, 0, 3).cpu().numpy()
    models = [
        [AttentionModel(centre, weight.copy(), np.zeros(1), window) for weight in own]
        for centre, own in zip(centres.astype(np.float32), found, strict=True)
    ]
    margins = tokens.outputs([each for own in models for each in own]).reshape(*strengths.shape, -1)
    means = margins @ shares[..., None]  # centred on the training rows, as a linear model's are
    centred = [
        [each.scaled(1, -float(mean)) for each, mean in zip(own, row, strict=True)]
        for own, row in zip(models, means[..., 0], strict=True)
    ]
    return AttentionFits(centred, margins - means)


def soft_margins(projected: Tensor, lengths: Sequence[int], window: int, hardness: float) -> Tensor:
    """[..., trace], from [4, ..., token] of traces laid end to end. They near `RollingAttention`'s as it hardens."""
    counts = torch.tensor(lengths, device=projected.device)
    owners, ends = torch.repeat_interleave(counts), counts.cumsum(0)
    attention = projected[LOGITS].clamp(-MOST_LOGIT, MOST_LOGIT).exp()
    terms = torch.cat([attention, attention * projected[VALUES]])
    sums = pad(terms.cumsum(-1, dtype=torch.float64), (1, 0))
    last = torch.arange(1, len(owners) + 1, device=owners.device) if window else ends
    first = torch.maximum(last - window, (ends - counts)[owners]) if window else ends - counts
    within = (sums[..., last] - sums[..., first]).float()
    sides = within[VALUES] / within[LOGITS]
    if window:
        each = (hardness * sides).split(list(lengths), -1)
        sides = (torch.stack([own.logsumexp(-1) for own in each], -1) - counts.log()) / hardness
    return sides[0] - sides[1]


def _standardisation(tokens: Tokens, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each split's [column] mean, and the inverse of its spread, or 0. Each of its traces counts alike."""
    moments = np.zeros((2, len(shares), tokens.width))
    for row, values in tokens.in_order(np.arange(len(tokens))):
        own = np.stack([values.mean(0, dtype=float), np.square(values, dtype=float).mean(0)])
        moments += shares[:, row, None] * own[:, None]
    centres, variances = moments[0], moments[1] - moments[0] ** 2
    return centres, (variances > 1e-10 * centres**2) / np.sqrt(variances.clip(min=1e-30))


def _batches(traces: Iterable[tuple[int, np.ndarray]]) -> Iterator[tuple[list[int], list[np.ndarray]]]:
    rows, values = list[int](), list[np.ndarray]()
    for row, own in traces:
        if rows and sum(map(len, values)) + len(own) > BATCH_TOKENS:
            yield rows, values
            rows, values = [], []
        rows.append(row)
        values.append(own)
    yield rows, values
