"""t-SNE and UMAP coordinates. They are for the eye alone: no metric is computed from them."""

import numpy as np
from sklearn.manifold import TSNE


def embed(points: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """[trace, 2] coordinates by each method. Identical points, which upset both, share one place."""
    distinct, place = np.unique(points.round(3), axis=0, return_inverse=True)
    distinct = np.pad(distinct, ((0, 0), (0, max(0, 2 - distinct.shape[1]))))
    if len(distinct) < 5:
        return dict.fromkeys(("t-SNE", "UMAP"), distinct[place, :2])
    from umap import UMAP  # its import alone takes seconds

    seed %= 2**32
    tsne = TSNE(perplexity=min(30, (len(distinct) - 1) / 3), random_state=seed)
    umap = UMAP(n_neighbors=min(15, len(distinct) - 1), random_state=seed, n_jobs=1, compatibility_layout=True)
    return {"t-SNE": tsne.fit_transform(distinct)[place], "UMAP": umap.fit_transform(distinct)[place]}
