"""Signs, gathered as traces go by, that the stored values need a second look."""

from collections import Counter
from itertools import compress

import numpy as np

from probekit.core.console import say, warn
from probekit.core.vocabulary import CHOSEN_COLUMN, ENTROPY_COLUMN
from probekit.store.layout import Plan, TraceValues

_EXCESS_NATS = 1.0
ENOUGH_TOKENS = 512
_IG_ERROR = 0.1


class SanityChecks:
    def __init__(self, model: str, sampled: bool = True) -> None:
        """Texts that no model `sampled` may well surprise this one."""
        self._model, self._sampled = model, sampled
        self._tokens, self._excess = 0, 0.0
        self._empty = Counter[str]()
        self._ig_errors: list[float] = []

    def add(self, plan: Plan, record: TraceValues) -> None:
        if "topk.tokens" in record.sequences:
            self.add_tokens(record.sequences["topk.tokens"])
        empty = set()
        for signal, values in record.vectors.items():
            empty |= {pool or signal for pool in compress(plan[signal].vector_pools, np.isnan(values[:, 0, 0]))}
        self._empty.update(empty)
        if "ig" in plan and len(record.sequences["ig.tokens"]):
            self._ig_errors.append(record.sequences["ig.completeness"][0])

    def finish(self) -> None:
        if 0 < self._tokens < ENOUGH_TOKENS:
            self._check_plausibility()
        if self._empty:
            counts = ", ".join(f"{pool} in {count}" for pool, count in sorted(self._empty.items()))
            warn(f"some traces have an empty span, stored as NaN: {counts}.")
        if self._ig_errors:
            median, high = np.quantile(self._ig_errors, [0.5, 0.9])
            summary = f"IG's completeness error: median {median:.1%}, 90th percentile {high:.1%}."
            if median > _IG_ERROR:
                warn(f"{summary} Extract into a new store with more --ig-steps, or --dtype float32.")
            else:
                say(summary)

    def add_tokens(self, values: np.ndarray) -> None:
        if self._tokens >= ENOUGH_TOKENS or not self._sampled:
            return
        self._tokens += len(values)
        self._excess += float(-(values[:, CHOSEN_COLUMN] + values[:, ENTROPY_COLUMN]).sum())
        if self._tokens >= ENOUGH_TOKENS:
            self._check_plausibility()

    def _check_plausibility(self) -> None:
        """A model's own samples surprise it, on average, by no more than its entropy."""
        if (excess := self._excess / self._tokens) > _EXCESS_NATS:
            warn(
                f"{self._model} finds the replayed tokens implausible: they surprise it {excess:.1f} nats a "
                "token more than its own samples would. Check that this model and prompt produced them."
            )
