"""Standardised L2 logistic regression, for many training subsets and penalties of one matrix at once.

Each model minimises `sum(log loss) + |w|^2 / (2 C)` over its own rows, standardised by those rows alone, as
scikit-learn's StandardScaler and LogisticRegression would. All models advance together by preconditioned
conjugate gradients, so that an iteration is two matrix products. The preconditioner comes from the whole
matrix: it changes how fast each model gets to its optimum, never where that optimum is.

For labels that are numbers, half the squared error takes the place of the log loss. That is ridge regression.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch import Tensor

from probekit.models.cpu import multiplier
from probekit.models.devices import with_float64
from probekit.probes.linear import LinearFits

_TOLERANCE = 1e-5  # on the remaining decrease of the objective, relative to the penalty term
_LOOSE = 3e-3
_MOST_ITERATIONS = 1000
_ROUNDING = 1e-6  # a column that varies less than this share of its mean is constant


@torch.inference_mode()
def fit_logistic(
    features: np.ndarray,
    labels: np.ndarray,
    training: np.ndarray,
    penalties: Sequence[float],
    device: torch.device,
    enough: Callable[[np.ndarray], bool] | None = None,
    squared: bool = False,
) -> LinearFits:
    """Fit [trace, feature] to labels, [trace] or [split, trace], on each row of the [split, trace] mask or weights.

    With `enough`, the penalties are fitted in turn and less exactly, until it accepts the margins so far.
    """
    device = with_float64(device)
    x = torch.as_tensor(features, dtype=torch.float32, device=device)
    mask = torch.tensor(training, dtype=torch.float32, device=device)
    y = torch.tensor(labels, dtype=torch.float32, device=device).expand_as(mask)
    centre = x.mean(0)
    x = x - centre
    rows = mask.sum(1, keepdim=True).clamp_(min=1)
    squares = torch.cat([mask / rows, mask.new_full((1, len(x)), 1 / len(x))]) @ x.square()
    spread = squares[-1].sqrt()
    unit = torch.where(spread > _ROUNDING * centre.abs(), 1 / spread, 0)
    data = _Data(x.mul_(unit))
    means = data.backward(mask) / rows
    variances = squares[:-1] * unit.square() - means.square()
    right = (mask * y).sum(1, keepdim=True)
    learnable = ((right > 0) & (right < rows)) | squared  # with one class, every margin stays 0
    scales = torch.where(learnable & (variances > 1e-5 * means.square() + 1e-12), variances.rsqrt(), 0)
    prior = right / rows if squared else torch.where(learnable, (right / rows).logit(), 0)

    columns = (mask * learnable, y * mask * learnable, means, scales, scales.sign())
    strengths = 1 / torch.tensor(penalties, dtype=torch.float32, device=device)
    found: list[tuple[Tensor, Tensor, Tensor]] = []
    start = _Solution(torch.zeros_like(means), prior, prior.expand_as(mask))
    for group in strengths.split(1 if enough else len(penalties)):
        each = partial(torch.repeat_interleave, repeats=len(group), dim=0)
        models = _Models(squared, *[*map(each, columns), group.repeat(len(mask))[:, None]])
        weights, intercepts = _minimise(data, models, _Solution(*map(each, start)), _LOOSE if enough else _TOLERANCE)
        scaled = weights * models.scales
        margins = data.forward(scaled) - _dot(scaled, models.means)
        start = _Solution(weights, intercepts, margins + intercepts)
        shape = (len(mask), len(group), -1)
        found.append(((scaled * unit).view(shape), intercepts.view(shape[:2]), margins.view(shape)))
        fitted = [torch.cat(parts, dim=1).cpu().numpy() for parts in zip(*found, strict=True)]
        if enough and enough(fitted[-1]):
            break
    return LinearFits((centre + means * spread).cpu().numpy(), *fitted)


class _Solution(NamedTuple):
    weights: Tensor  # [model, feature], standardised
    intercepts: Tensor  # [model, 1]
    logits: Tensor  # [model, trace]


class _Data:
    """The [trace, feature] matrix, standardised over all rows, and its correlation matrix's leading directions."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.forward, self.backward = multiplier(x.T), multiplier(x)  # weights to traces, and back
        rank = min(*x.shape, max(32, min(len(x) // 16, 128)))
        start = torch.randn(rank, len(x), generator=torch.Generator().manual_seed(0))
        directions = self.backward(start.to(x.device))
        # One power iteration, and then a Rayleigh-Ritz step. Any basis is correct, so it need not be exact.
        directions = _orthonormal(self.backward(self.forward(_orthonormal(directions))))
        projected = self.forward(directions)
        spectrum, rotation = torch.linalg.eigh((projected @ projected.T).double() / len(x))
        # Rising. The smallest stands in for all the rest, and is kept within what float32 can subtract.
        self.spectrum = spectrum.clamp(min=1e-4 * spectrum[-1]).float()
        basis = rotation.T.float() @ directions
        self.onto_basis, self.from_basis = multiplier(basis.T), multiplier(basis)


def _orthonormal(rows: Tensor) -> Tensor:
    """Rows that span the same space, with zeros for any that rounding alone set apart."""
    exact = rows.double()
    values, vectors = torch.linalg.eigh(exact @ exact.T)
    return ((vectors * torch.where(values > 1e-9 * values[-1], values.rsqrt(), 0)).T @ exact).float()


@dataclass(frozen=True)
class _Models:
    squared: bool
    mask: Tensor  # [model, trace]
    labels: Tensor  # [model, trace]; 0 for held-out rows
    means: Tensor  # [model, feature]
    scales: Tensor  # [model, feature]; 0 for a column that is constant in the model's rows
    free: Tensor  # [model, feature]; 0 for those columns, and 1 for the rest
    strengths: Tensor  # [model, 1]: 1 / C

    def __getitem__(self, keep: Tensor) -> "_Models":
        tensors: dict[str, Any] = {name: each[keep] for name, each in vars(self).items() if isinstance(each, Tensor)}
        return replace(self, **tensors)


def _minimise(data: _Data, models: _Models, start: _Solution, tolerance: float) -> tuple[Tensor, Tensor]:
    """[model, feature] standardised weights and [model, 1] intercepts."""
    solution = start.weights.clone(), start.intercepts.clone()
    (weights, intercepts, logits), prior = (each.clone() for each in start), start.intercepts
    direction, last_step = torch.zeros_like(weights), torch.zeros_like(weights)
    shift, last_shift, last_decrease = torch.zeros_like(prior), torch.zeros_like(prior), torch.ones_like(prior)
    active = torch.arange(len(weights), device=weights.device)
    for _ in range(_MOST_ITERATIONS):
        residual, curvature = _derivatives(models, logits)
        total, stiffness = residual.sum(1, keepdim=True), curvature.sum(1, keepdim=True) + 1e-6
        gradient = data.backward(residual).addcmul_(total, models.means, value=-1).mul_(models.scales)
        gradient.addcmul_(models.strengths, weights)

        inverses = torch.addcmul(models.strengths, stiffness, data.spectrum).reciprocal_()
        step = data.from_basis(data.onto_basis(gradient) * (inverses - inverses[:, :1]))
        step.addcmul_(gradient, inverses[:, :1]).mul_(models.free)
        step_shift = total / stiffness
        decrease = _dot(gradient, step).addcmul_(total, step_shift)
        overlap = _dot(gradient, last_step).addcmul_(total, last_shift)
        momentum = ((decrease - overlap) / last_decrease).clamp_(min=0)  # Polak-Ribiere
        direction, shift = direction.mul_(momentum).sub_(step), momentum * shift - step_shift
        last_step, last_shift, last_decrease = step, step_shift, decrease
        slope = _dot(gradient, direction).addcmul_(total, shift)

        going = (decrease > tolerance * models.strengths * _dot(weights, weights) + 1e-9)[:, 0]
        if not going.all():
            solution[0][active], solution[1][active] = weights, intercepts
            keep = going.nonzero()[:, 0]
            if not len(keep):
                return solution
            models = models[keep]
            active, weights, intercepts, logits = (each[keep] for each in (active, weights, intercepts, logits))
            direction, shift, last_step, last_shift, last_decrease, slope, curvature = (
                each[keep] for each in (direction, shift, last_step, last_shift, last_decrease, slope, curvature)
            )
        scaled = direction * models.scales
        change = data.forward(scaled).add_(shift - _dot(scaled, models.means))
        length = _line_search(models, logits, change, weights, direction, slope, curvature)
        for values, update in ((weights, direction), (intercepts, shift), (logits, change)):
            values.addcmul_(length, update)
    for place, model in enumerate(active.tolist()):  # float32 can stall short of the optimum
        solution[0][model], solution[1][model] = _solve_alone(data, models, place)
    return solution


def _solve_alone(data: _Data, models: _Models, place: int) -> tuple[Tensor, float]:
    """One model's standardised weights and intercept, by Newton's method in float64."""
    rows, strength = models.mask[place] > 0, float(models.strengths[place])
    x = ((data.x[rows].double() - models.means[place]) * models.scales[place]).cpu().numpy()
    shares, weighted = (each[place, rows].double().cpu().numpy() for each in (models.mask, models.labels))
    if models.squared:
        model = Ridge(strength).fit(x, weighted / shares, shares)
    else:
        model = LogisticRegression(C=1 / strength, solver="newton-cholesky", tol=1e-8).fit(x, weighted > 0, shares)
    return torch.tensor(model.coef_.ravel()).to(data.x), float(np.ravel(model.intercept_)[0])


def _derivatives(models: _Models, logits: Tensor) -> tuple[Tensor, Tensor]:
    """[model, trace] first and second derivatives of the loss, 0 for held-out rows."""
    if models.squared:
        return logits * models.mask - models.labels, models.mask
    chance = logits.sigmoid()
    weighted = chance * models.mask
    return weighted - models.labels, torch.addcmul(weighted, weighted, chance, value=-1, out=chance)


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
        residual, curvature = _derivatives(models, logits.addcmul(length, change))
        slope = _dot(residual, change) + penalty_slope + length * penalty_bend
        bend = _dot(curvature, squared) + penalty_bend
        low, high = torch.where(slope < 0, length, low), torch.where(slope > 0, length, high)
        newton = length - slope / (bend + 1e-30)
        length = torch.where((newton >= low) & (newton <= high), newton, (low + high) / 2)
        if (slope.abs() <= 0.2 * first).all():
            break
    return length


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)
