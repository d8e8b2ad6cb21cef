"""The stacked probe's model: a sum over several linear probes, the tokens' probabilities and the length.

Stores and the live monitor both score through `Stack.log_odds`, which is why they agree.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import CHOSEN_COLUMN, ENTROPY_COLUMN, TOP_K
from probekit.probes.heads.stacked import Member
from probekit.store.layout import Feature
from probekit.store.reader import Store

TOPK_TOKENS = Feature("topk", None, "tokens")
STATISTICS = ("logprob", "min_logprob", "surprisal", "entropy", "max_entropy", "confidence", "min_confidence")
MAY_BE_EMPTY = ("first", "answer", "think")  # pools. In any other, a missing value is a broken one
_MOST_MARGIN = 8  # standard deviations; beyond that, a margin says more about an outlier than about the answer


def token_values(topk: np.ndarray) -> np.ndarray:
    """[token, 3] confidence, log-probability and entropy, from [token, 22] values of the topk signal."""
    return np.column_stack([-topk[:, :TOP_K].mean(1), topk[:, CHOSEN_COLUMN], topk[:, ENTROPY_COLUMN]])


def token_statistics(values: np.ndarray) -> np.ndarray:
    """A response's `STATISTICS`, from its `token_values`. Its surprisal is on a log scale."""
    confidence, logprob, entropy = values.astype(np.float64).T
    surprisal = np.log(0.01 + np.abs(logprob.sum()))
    return np.array(
        [logprob.mean(), logprob.min(), surprisal, entropy.mean(), entropy.max(), confidence.mean(), confidence.min()]
    )


def length_knots(lengths: np.ndarray, pieces: int) -> np.ndarray:
    return np.unique(np.quantile(np.log(lengths), np.linspace(0, 1, pieces + 1)))


def length_pieces(lengths: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """[trace, piece], each rising from 0 to 1 between two knots. A sum of them can bend, and is flat past the ends."""
    return ((np.log(lengths)[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1)


def margins_of(values: np.ndarray, centre: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """From [trace, feature] values. NaN for a row with a value that is not finite."""
    with np.errstate(invalid="ignore", over="ignore"):
        margins = ((values - centre) @ weight).astype(np.float64)
    return np.where(np.isfinite(margins), margins, np.nan)


def bounded(margins: np.ndarray) -> np.ndarray:
    """A member has no say where its span is empty."""
    return np.nan_to_num(margins).clip(-_MOST_MARGIN, _MOST_MARGIN)


@dataclass(frozen=True, eq=False)
class Stack:
    members: tuple[Member, ...]
    reads_tokens: bool  # false if the topk signal was not stored
    knots: np.ndarray
    coefficients: np.ndarray  # of the statistics if it reads them, the length's pieces, and the members' margins
    intercept: float

    def log_odds(
        self, statistics: np.ndarray, lengths: np.ndarray, margins: np.ndarray, empty: np.ndarray
    ) -> np.ndarray:
        """From [trace, statistic] values, [trace] lengths, and [trace, member] margins and whether each span is empty.

        NaN where a value is not finite, or a span is empty that never was in training.
        """
        cheap = np.column_stack([*[statistics] * self.reads_tokens, length_pieces(lengths, self.knots)])
        first = cheap.shape[1]
        absent = np.array([each.absent if each.feature.pool in MAY_BE_EMPTY else None for each in self.members], float)
        terms = np.where(np.isfinite(margins), bounded(margins) * self.coefficients[first:], np.nan)
        total = margins_of(cheap, np.zeros(first), self.coefficients[:first])
        return total + np.where(empty, absent, terms).sum(1) + self.intercept

    def on_store(self, store: Store) -> np.ndarray:
        """Log-odds, with rows as in `store.traces`: NaN for an empty response too."""
        lengths, rows = store.traces["response_tokens"].to_numpy(float), pd.Index(store.traces["id"])
        statistics, margins = np.zeros((len(rows), len(STATISTICS))), np.zeros((len(rows), len(self.members)))
        for trace, tokens in store.sequences("topk.tokens") if self.reads_tokens else ():
            if len(tokens):
                statistics[rows.get_loc(trace)] = token_statistics(token_values(tokens))
        empty = np.zeros(margins.shape, bool)
        for index, member in enumerate(self.members):
            if (values := store.features(*member.feature)).shape[1] != len(member.weight):
                raise ProbekitError(f"{member.feature} has another width in {store.path} than in the probe's stores.")
            margins[:, index], empty[:, index] = (
                margins_of(values, member.centre, member.weight),
                np.isnan(values).all(1),
            )
        has_text = (lengths > 0) | (not (store.has_responses or self.reads_tokens))
        return np.where(has_text, self.log_odds(statistics, lengths.clip(min=1), margins, empty), np.nan)
