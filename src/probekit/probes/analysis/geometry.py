"""Whether right and wrong traces lie apart in a feature's own space, and a picture of a sample of them."""

import os
import warnings
from collections.abc import Iterator, Sequence
from unittest import mock

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.metrics import pairwise_distances
from sklearn.preprocessing import StandardScaler

from probekit.core.stats.auc import Outcomes
from probekit.core.stats.intervals import FEWEST_PROBLEMS
from probekit.probes.analysis.results import Geometry, Separability
from probekit.probes.dataset import TraceSet
from probekit.probes.results import as_feature
from probekit.store.layout import Feature

MOST_DRAWN = 2000
_NEIGHBOURS = 10
_PERMUTATIONS = 499
_COMPONENTS = 50


def analyse_geometry(
    train: TraceSet, features: Sequence[Feature], selected: Feature, seed: int
) -> tuple[list[Geometry], dict[str, np.ndarray]]:
    """The selected feature, then each signal at its last layer and first tokens: separability, and points to draw."""
    views = [selected]
    for signal in dict.fromkeys(feature.signal for feature in features):
        own = [feature for feature in features if feature.signal == signal]
        views.append(max(own, key=lambda f: (f.pool == "first", f.pool == "mean", f.layer or 0)))
    rows = _sample(train.problems, seed)
    geometry, arrays = list[Geometry](), dict[str, np.ndarray]()
    for index, feature in enumerate(views):
        values = train.features(feature)[rows]
        defined = ~np.isnan(values[:, 0])
        outcomes = Outcomes(train.labels[rows][defined], train.problems[rows][defined])
        measured, traces = Separability(), int(defined.sum())
        reason = outcomes.why_undefined or ("too few traces" if outcomes.count < 2 or traces < 8 else None)
        if not reason and not np.ptp(values[defined], axis=0).any():
            reason = "the feature is the same in every trace"
        if not reason:
            standard = StandardScaler().fit_transform(values[defined])
            measured = separability(standard, outcomes, seed)
            reduced = PCA(min(_COMPONENTS, *standard.shape), random_state=seed % 2**32).fit_transform(standard)
            arrays |= {f"geometry.{index}.points": reduced, f"geometry.{index}.correct": outcomes.labels}
        geometry.append(
            {**as_feature(*feature), "selected": index == 0, "traces": traces, **measured, "reason": reason}
        )
    return geometry, arrays


def separability(values: np.ndarray, outcomes: Outcomes, seed: int) -> Separability:
    """The AUC of a vote among each trace's nearest neighbours from other problems, against permuted labels."""
    distances = pairwise_distances(values)
    distances[outcomes.problems[:, None] == outcomes.problems] = np.inf
    count = min(_NEIGHBOURS, int(np.isfinite(distances).sum(1).min()))
    neighbours = np.argsort(distances, axis=1, kind="stable")[:, :count]

    def vote_auc(labels: np.ndarray) -> float:
        votes = labels[neighbours].sum(1)
        right, wrong = (np.bincount(votes[side], minlength=count + 1) for side in (labels, ~labels))
        return float(right @ (wrong.cumsum() - wrong / 2) / (right.sum() * wrong.sum()))

    within = outcomes.mixed.sum() >= FEWEST_PROBLEMS
    observed = vote_auc(outcomes.labels)
    null = np.array([vote_auc(labels) for labels in _permutations(outcomes, within, seed)])
    return {
        "neighbour_auc": observed,
        "null": "within problems" if within else "whole problems",
        "null_mean": float(null.mean()),
        "p_value": float((1 + (null >= observed).sum()) / (1 + len(null))),
    }


def _permutations(outcomes: Outcomes, within: bool, seed: int) -> Iterator[np.ndarray]:
    """Labels shuffled within each problem, or else swapped whole among problems with as many traces."""
    generator = np.random.default_rng(seed)
    problems = outcomes.problems
    sizes = (outcomes.right + outcomes.wrong)[problems]
    places = np.lexsort((problems, sizes))
    for _ in range(_PERMUTATIONS):
        order = problems if within else generator.permutation(outcomes.count)[problems]
        labels = np.empty_like(outcomes.labels)
        labels[places] = outcomes.labels[np.lexsort((generator.random(len(problems)), order, sizes))]
        yield labels


def _sample(problems: np.ndarray, seed: int) -> np.ndarray:
    """Whole problems, so that the null has something to permute, but no more than a twentieth from any one."""
    generator = np.random.default_rng(seed)
    if len(problems) <= MOST_DRAWN:
        return np.arange(len(problems))
    names, inverse = np.unique(problems, return_inverse=True)
    order = np.lexsort((generator.random(len(problems)), generator.permutation(len(names))[inverse]))
    first = np.unique(inverse[order], return_index=True)[1]
    rank = np.arange(len(order)) - first[inverse[order]]
    return np.sort(order[rank < MOST_DRAWN // 20][:MOST_DRAWN])


def embed(points: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """[trace, 2] t-SNE and UMAP coordinates, for the eye alone. Identical points, which upset both, share a place."""
    distinct, place = np.unique(points.round(3), axis=0, return_inverse=True)
    distinct = np.pad(distinct, ((0, 0), (0, max(0, 2 - distinct.shape[1]))))
    if len(distinct) < 5:
        return dict.fromkeys(("t-SNE", "UMAP"), distinct[place, :2])
    import torch

    with warnings.catch_warnings(action="ignore"), mock.patch.dict(os.environ):
        os.environ.pop("LOCAL_RANK", None)  # or, under torchrun, its import would wait for the other processes
        from torchdr import UMAP  # umap-learn would compile for over a minute

    seed %= 2**32
    tsne = TSNE(perplexity=min(30, (len(distinct) - 1) / 3), random_state=seed)
    umap = UMAP(min(15, len(distinct) - 3), max_iter=500, device="cpu", backend=None, distributed=False)
    with torch.random.fork_rng(devices=[]):  # its own `random_state` would seed every generator in the process
        torch.default_generator.manual_seed(seed)
        return {"t-SNE": tsne.fit_transform(distinct)[place], "UMAP": umap.fit_transform(distinct)[place]}
