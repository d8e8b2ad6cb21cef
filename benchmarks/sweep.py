"""The probe sweep against a scikit-learn loop: 28 layers, 5 folds and 5 penalties."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks.harness import DEVICE, at_best, once, race, verdict
from probekit.probes.crossfit import C_GRID, BinaryCV, assign_folds
from probekit.probes.learners import Learner
from probekit.probes.parallel import single_threaded
from probekit.probes.solver import fit_logistic

LAYERS, FOLDS = 28, 5


def make_layer(labels: np.ndarray, width: int, depth: float, generator: np.random.Generator) -> np.ndarray:
    """Like activations: variance falls as 1/rank, scales differ by column, and the signal grows with depth."""
    rank = min(len(labels), width)
    hidden = generator.standard_normal((len(labels), rank), dtype=np.float32)
    hidden[:, :64] += np.outer(labels, generator.normal(0, 0.25 * depth, min(rank, 64)))
    mixing = generator.standard_normal((rank, width), dtype=np.float32) / np.sqrt(np.arange(1, rank + 1))[:, None]
    return (hidden @ mixing.astype(np.float32) + 1) * generator.lognormal(0, 1, width).astype(np.float32)


def make_layers(traces: int, width: int) -> tuple[list[np.ndarray], np.ndarray]:
    generator = np.random.default_rng(0)
    labels = generator.random(traces) < 0.4
    return [make_layer(labels, width, layer / LAYERS, generator) for layer in range(LAYERS)], labels


def ours(layers: Sequence[np.ndarray], labels: np.ndarray, training: np.ndarray) -> np.ndarray:
    return np.stack([fit_logistic(x, labels, training, C_GRID, DEVICE).margins for x in layers])


def scikit_learn(
    layers: Sequence[np.ndarray], labels: np.ndarray, training: np.ndarray, threads: int, converge: bool = False
) -> np.ndarray:
    """At its quickest: float32, its default tolerance, one scaling for each fold, and warm starts."""
    margins = np.empty((len(layers), FOLDS, len(C_GRID), len(labels)))
    with threadpool_limits(threads):
        for (layer, x), (fold, rows) in product(enumerate(layers), enumerate(training)):
            scaled = StandardScaler().fit(x[rows]).transform(x.astype(float) if converge else x)
            model = LogisticRegression(warm_start=True, max_iter=10_000, tol=1e-8 if converge else 1e-4)
            train = scaled[rows]
            for index, c in enumerate(C_GRID):
                margins[layer, fold, index] = model.set_params(C=c).fit(train, labels[rows]).decision_function(scaled)
    return margins


def aucs(margins: np.ndarray, labels: np.ndarray, training: np.ndarray) -> np.ndarray:
    fits = ((margins[at], ~training[at[1]]) for at in np.ndindex(margins.shape[:3]))
    return np.array([roc_auc_score(labels[held_out], scores[held_out]) for scores, held_out in fits])


def sweep() -> None:
    for traces, width in ((2000, 1024), (500, 5120)):
        print(f"  {traces} traces, {width} features")
        layers, labels = make_layers(traces, width)
        training = np.arange(traces) % FOLDS != np.arange(FOLDS)[:, None]
        # Its BLAS and OpenMP pools can fight over the cores, so that fewer threads are many times faster.
        trial = partial(scikit_learn, layers[:1], labels, training)
        threads = at_best("scikit-learn, in threads", trial, sorted({1, torch.get_num_threads()})).args[-1]
        checked = layers[::13]
        converged, cost = once(partial(scikit_learn, checked, labels, training, threads, converge=True))
        quick = once(partial(scikit_learn, checked, labels, training, threads))[0]
        exact, mine, theirs = (
            aucs(each, labels, training) for each in (converged, ours(checked, labels, training), quick)
        )
        verdict(
            f"largest gap in AUC from a converged fit, over {len(exact)} fits", abs(mine - exact).max(), at_most=0.002
        )
        verdict("the same for scikit-learn, as it is timed here", abs(theirs - exact).max())
        print(f"  scikit-learn took {cost.seconds / len(checked):.1f} s a layer to converge")
        costs = race(
            {
                "probekit": partial(ours, layers, labels, training),
                "scikit-learn": partial(scikit_learn, layers, labels, training, threads),
            }
        )
        verdict("speed over scikit-learn", costs["scikit-learn"].seconds / costs["probekit"].seconds, at_least=10)


class LargeSweep(NamedTuple):
    """Summed over the layers. The gap is the largest in any one's held-out AUC."""

    seconds: float
    seconds_for_every_penalty: float
    auc_gap: float


def large_sweep(traces: int, width: int, layers: int) -> LargeSweep:
    """One layer's whole nested cross-validation, as a large sweep does it and as a small one does."""
    generator, problems, learner = np.random.default_rng(0), np.arange(traces) // 8, Learner(DEVICE)
    labels = generator.random(traces) < 0.4
    cv, seconds, gaps = BinaryCV(labels, problems, assign_folds(problems, 0), within=False), np.zeros(2), []

    def auc(values: np.ndarray, is_large: bool) -> float:
        fits = learner.fit(values, labels, cv.training, C_GRID, partial(cv.is_past_peak, False) if is_large else None)
        return roc_auc_score(labels, cv.cross_fit(fits.margins, first_peak=is_large).held_out)

    for layer in range(layers):
        values = make_layer(labels, width, (layer + 0.5) / layers, generator)
        (quick, cost), (whole, whole_cost) = (once(partial(auc, values, each)) for each in (True, False))
        print(
            f"  AUC {quick:.4f} in {cost.seconds:.1f} s; with every penalty, {whole:.4f} in {whole_cost.seconds:.1f} s"
        )
        seconds += cost.seconds, whole_cost.seconds
        gaps.append(abs(quick - whole))
    return LargeSweep(*seconds.tolist(), float(max(gaps)))


def large() -> None:
    with single_threaded():
        found = large_sweep(50_000, 5120, layers := 3)
    print(f"  64 such layers would take {64 * found.seconds / layers / 3600:.2f} CPU-hours")
    verdict("speed over fitting every penalty in full", found.seconds_for_every_penalty / found.seconds, at_least=5)
    verdict("largest gap in AUC", found.auc_gap, at_most=0.005)
