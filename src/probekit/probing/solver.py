"""Standardised L2 logistic regression, for many training subsets and penalties of one matrix at once.

Each model minimises `sum(log loss) + |w|^2 / (2 C)` over its own rows, standardised by those rows alone, as
scikit-learn's StandardScaler and LogisticRegression would. All models advance together by preconditioned
conjugate gradients, so that an iteration is two matrix products. The preconditioner comes from the whole
matrix: it changes how fast each model gets to its optimum, never where that optimum is.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from probekit.console import warn

_RANK = 48
_TOLERANCE = 1e-6  # on the remaining decrease of the objective, relative to the penalty term
_MOST_ITERATIONS = 1000
_ROUNDING = 1e-6  # a column that varies less than this share of its mean is constant


@dataclass(frozen=True)
class LinearFits:
    """A model's log-odds are `(x - centre) @ weight + intercept`; the first term alone is its margin."""

    centres: np.ndarray  # [split, feature]
    weights: np.ndarray  # [split, penalty, feature]
    intercepts: np.ndarray  # [split, penalty]
    margins: np.ndarray  # [split, penalty, trace], for held-out rows too


@torch.inference_mode()
def fit_logistic(
    features: np.ndarray,
    labels: np.ndarray,
    training: np.ndarray,
    penalties: Sequence[float],
    device: torch.device,
) -> LinearFits:
    """Fit [trace, feature] to labels, [trace] or [split, trace], on each row of the [split, trace] mask."""
    x = torch.as_tensor(features, dtype=torch.float32, device=device)
    mask = torch.tensor(training, dtype=torch.float32, device=device)
    y = torch.tensor(labels, dtype=torch.float32, device=device).expand_as(mask)
    centre = x.mean(0)
    x = x - centre
    spread = x.square().mean(0).sqrt_()
    unit = torch.where(spread > _ROUNDING * centre.abs(), 1 / spread, 0)
    x *= unit

    rows = mask.sum(1, keepdim=True).clamp_(min=1)
    means = mask @ x / rows
    variances = mask @ x.square() / rows - means.square()
    right = (mask * y).sum(1, keepdim=True)
    learnable = (right > 0) & (right < rows)  # with one class, every margin stays 0
    scales = torch.where(learnable & (variances > 1e-5 * means.square() + 1e-12), variances.rsqrt(), 0)
    prior = torch.where(learnable, (right / rows).logit(), 0)

    def each(values: Tensor) -> Tensor:
        return values.repeat_interleave(len(penalties), dim=0)

    strengths = 1 / torch.tensor(penalties, dtype=torch.float32, device=device).repeat(len(mask))[:, None]
    models = _Models(each(mask * learnable), each(y), each(means), each(scales), strengths)
    weights, intercepts = _minimise(x, models, each(prior))
    weights *= models.scales
    margins = weights @ x.T - _dot(weights, models.means)
    shape = (len(mask), len(penalties), -1)
    return LinearFits(
        (centre + means * spread).cpu().numpy(),
        (weights * unit).view(shape).cpu().numpy(),
        intercepts.view(shape[:2]).cpu().numpy(),
        margins.view(shape).cpu().numpy(),
    )


@dataclass(frozen=True)
class _Models:
    mask: Tensor  # [model, trace]
    labels: Tensor  # [model, trace]
    means: Tensor  # [model, feature]
    scales: Tensor  # [model, feature]; 0 for a column that is constant in the model's rows
    strengths: Tensor  # [model, 1]: 1 / C

    def __getitem__(self, keep: Tensor) -> "_Models":
        return _Models(*(values[keep] for values in vars(self).values()))


def _minimise(x: Tensor, models: _Models, prior: Tensor) -> tuple[Tensor, Tensor]:
    """[model, feature] standardised weights and [model, 1] intercepts. The intercept rides in the last column."""
    basis, spectrum, floor = _leading_directions(x)
    solution = torch.cat([torch.zeros_like(models.means), prior], dim=1)
    state, logits = solution.clone(), prior.expand_as(models.mask).clone()
    direction, last_gradient = torch.zeros_like(state), torch.zeros_like(state)
    last_decrease = torch.ones_like(prior)
    active = torch.arange(len(state), device=x.device)
    for _ in range(_MOST_ITERATIONS):
        weights = state[:, :-1]
        chance = logits.sigmoid()
        residual, curvature = (chance - models.labels) * models.mask, chance * (1 - chance) * models.mask
        total, stiffness = residual.sum(1, keepdim=True), curvature.sum(1, keepdim=True) + 1e-6
        slope = (residual @ x - total * models.means) * models.scales + models.strengths * weights
        gradient = torch.cat([slope, total], dim=1)

        elsewhere = 1 / (stiffness * floor + models.strengths)
        along = (slope @ basis) * (1 / (stiffness * spectrum + models.strengths) - elsewhere)
        step = torch.cat([(slope * elsewhere + along @ basis.T) * (models.scales > 0), total / stiffness], dim=1)
        decrease = _dot(gradient, step)
        momentum = ((decrease - _dot(last_gradient, step)) / last_decrease).clamp_(min=0)
        direction = momentum * direction - step
        last_gradient, last_decrease = gradient, decrease

        going = (decrease > _TOLERANCE * models.strengths * _dot(weights, weights) + 1e-9)[:, 0]
        if not going.all():
            solution[active] = state
            if not going.any():
                break
            models, active = models[going], active[going]
            state, logits, direction, last_gradient, last_decrease, curvature = (
                values[going] for values in (state, logits, direction, last_gradient, last_decrease, curvature)
            )
        scaled = direction[:, :-1] * models.scales
        change = scaled @ x.T + (direction[:, -1:] - _dot(scaled, models.means))
        length = _line_search(
            models,
            logits,
            change,
            state[:, :-1],
            direction[:, :-1],
            _dot(last_gradient, direction),
            curvature,
        )
        state, logits = state.addcmul_(length, direction), logits.addcmul_(length, change)
    else:
        solution[active] = state
        warn(f"{len(active)} logistic regression(s) had not converged after {_MOST_ITERATIONS} iterations.")
    return solution[:, :-1], solution[:, -1:]


def _line_search(
    models: _Models,
    logits: Tensor,
    change: Tensor,
    weights: Tensor,
    direction: Tensor,
    slope: Tensor,
    curvature: Tensor,
) -> Tensor:
    """Newton steps along the direction, kept within a bracket, until the slope has nearly vanished."""
    squared = change.square()
    penalty_slope, penalty_bend = (models.strengths * _dot(each, direction) for each in (weights, direction))
    first = slope.abs()
    length = -slope / (_dot(curvature, squared) + penalty_bend + 1e-30)
    low = torch.where(slope < 0, 0, -torch.inf)
    high = torch.where(slope < 0, torch.inf, 0)
    for _ in range(12):
        chance = logits.addcmul(length, change).sigmoid_()
        slope = _dot((chance - models.labels) * models.mask, change) + penalty_slope + length * penalty_bend
        bend = _dot(chance * (1 - chance) * models.mask, squared) + penalty_bend
        low, high = torch.where(slope < 0, length, low), torch.where(slope > 0, length, high)
        newton = length - slope / (bend + 1e-30)
        length = torch.where((newton >= low) & (newton <= high), newton, (low + high) / 2)
        if (slope.abs() <= 0.2 * first).all():
            break
    return length


def _leading_directions(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The correlation matrix's [feature, rank] top eigenvectors, their eigenvalues, and a value for the rest."""
    rank = min(_RANK, *x.shape)
    probe = torch.randn(len(x), rank, generator=torch.Generator().manual_seed(0)).to(x.device)
    basis = torch.linalg.qr(x.T @ probe).Q
    basis = torch.linalg.qr(x.T @ (x @ basis)).Q
    projected = x @ basis
    spectrum, rotation = torch.linalg.eigh((projected.T @ projected).double() / len(x))
    spectrum = spectrum.float().clamp_(min=0)
    return basis @ rotation.float(), spectrum, spectrum[0]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)
