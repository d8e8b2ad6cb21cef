"""What can be known of a response without activations: statistics of its tokens' probabilities, and its length."""

import numpy as np

from probekit.core.vocabulary import CHOSEN_COLUMN, ENTROPY_COLUMN, TOP_K
from probekit.probes.heads.base import Projection
from probekit.store.layout import Feature

TOPK_TOKENS = Feature("topk", None, "tokens")
STATISTICS = ("logprob", "min_logprob", "surprisal", "entropy", "max_entropy", "confidence", "min_confidence")
MAY_BE_EMPTY = ("first", "answer", "think")  # pools. In any other, a missing value is a broken one


def _token_columns() -> np.ndarray:
    """[22, 3], from a token's values of the topk signal to its confidence, log-probability and entropy."""
    columns = np.eye(TOP_K + 2)
    return np.column_stack([-columns[:TOP_K].mean(0), columns[CHOSEN_COLUMN], columns[ENTROPY_COLUMN]])


def _statistics(tokens: np.ndarray) -> np.ndarray:
    """A response's `STATISTICS`. Its surprisal is on a log scale."""
    confidence, logprob, entropy = tokens.astype(np.float64).T
    surprisal = np.log(0.01 + np.abs(logprob.sum()))
    return np.array(
        [logprob.mean(), logprob.min(), surprisal, entropy.mean(), entropy.max(), confidence.mean(), confidence.min()]
    )


TOKEN_STATISTICS = Projection(TOPK_TOKENS, np.zeros(TOP_K + 2), _token_columns(), _statistics, of_whole=True)


def length_knots(lengths: np.ndarray, pieces: int) -> np.ndarray:
    return np.unique(np.quantile(np.log(lengths), np.linspace(0, 1, pieces + 1)))


def length_pieces(lengths: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """[trace, piece], each rising from 0 to 1 between two knots. A sum of them can bend, and is flat past the ends."""
    return ((np.log(lengths)[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1)
