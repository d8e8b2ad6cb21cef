"""The probe sweep against a scikit-learn loop: 28 layers, 5 folds and 5 penalties."""

from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks.harness import DEVICE, at_best, once, race, verdict
from probekit.probing.solver import fit_logistic
from probekit.probing.sweep import C_GRID

LAYERS, FOLDS = 28, 5


def make_layers(traces: int, width: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Like activations: variance falls as 1/rank, scales differ by column, and the signal grows with depth."""
    generator = np.random.default_rng(0)
    labels, rank = generator.random(traces) < 0.4, min(traces, width)
    layers = []
    for layer in range(LAYERS):
        hidden = generator.standard_normal((traces, rank), dtype=np.float32)
        hidden[:, :64] += np.outer(labels, generator.normal(0, 0.25 * layer / LAYERS, 64))
        mixing = generator.standard_normal((rank, width), dtype=np.float32) / np.sqrt(np.arange(1, rank + 1))[:, None]
        layers.append(((hidden @ mixing.astype(np.float32) + 1) * generator.lognormal(0, 1, width)).astype(np.float32))
    return layers, labels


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
