"""The words of questions and responses, for the baselines that read nothing else."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.preprocessing import StandardScaler

from probekit.probing.dataset import TraceSet

TEXT_C_GRID = (0.1, 1.0, 10.0, 100.0)


def word_counts(traces: TraceSet) -> tuple[sparse.csr_matrix, sparse.csr_matrix]:
    """[trace, hashed word] counts for questions and for responses. Numbers and symbols count as words."""
    counter = HashingVectorizer(token_pattern=r"\w+|[^\w\s]", alternate_sign=False, norm=None)
    if not len(traces):
        return (sparse.csr_matrix((0, counter.n_features)),) * 2
    rows: list[int] = []

    def texts() -> Iterator[str]:  # streamed: the text of a large store does not fit in memory
        for row, question_and_response in traces.each("text"):
            rows.append(row)
            yield from question_and_response

    counts = counter.transform(texts())
    order = 2 * np.argsort(rows)
    return counts[order], counts[order + 1]


def weighting(train: sparse.csr_matrix, with_length: bool) -> Callable[[sparse.csr_matrix], sparse.csr_matrix]:
    """From word counts to TF-IDF, as fitted to these rows. Its normalisation hides a text's length."""
    words = np.unique(train.indices)
    tfidf = TfidfTransformer(sublinear_tf=True).fit(train[:, words])
    scaler = StandardScaler().fit(_log_length(train))

    def transform(counts: sparse.csr_matrix) -> sparse.csr_matrix:
        weighted = tfidf.transform(counts[:, words])
        return sparse.hstack([weighted, scaler.transform(_log_length(counts))], "csr") if with_length else weighted

    return transform


def _log_length(counts: sparse.csr_matrix) -> np.ndarray:
    return np.log1p(np.asarray(counts.sum(1)))
