"""Signs, gathered as traces go by, that the stored values need a second look."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress

import numpy as np

from probekit.core.console import warn
from probekit.core.vocabulary import CHOSEN_COLUMN, ENTROPY_COLUMN, IMPLAUSIBLE_NATS
from probekit.models.signals.registry import signal_named
from probekit.store.layout import Grids, TraceValues

ENOUGH_TOKENS = 512


class SanityChecks:
    def __init__(self, model: str, sampled: bool = True) -> None:
        """Texts that no model `sampled` may well surprise this one."""
        self._model, self._sampled = model, sampled
        self._tokens, self._excess = 0, 0.0
        self._empty = Counter[str]()
        self._errors: dict[str, list[float]] = defaultdict(list)  # by signal

    def add(self, grids: Grids, records: Sequence[TraceValues]) -> None:
        for record in records:
            if "topk.tokens" in record.sequences:
                self.add_tokens(record.sequences["topk.tokens"])
            empty = set()
            for name, values in record.vectors.items():
                empty |= {pool or name for pool in compress(grids[name].vector_pools, np.isnan(values[:, 0, 0]))}
            self._empty.update(empty)
        for signal in map(signal_named, grids):
            errors = (signal.error(record.sequences) for record in records)
            self._errors[signal.name] += [error for error in errors if error is not None]

    def finish(self) -> None:
        if 0 < self._tokens < ENOUGH_TOKENS:
            self._check_plausibility()
        if self._empty:
            counts = ", ".join(f"{count} for `{pool}`" for pool, count in sorted(self._empty.items()))
            warn(
                f"some traces lack the tokens that a pool averages, as when a response has no final answer: {counts}. "
                "Their values there are NaN, so a probe of that pool alone cannot score them."
            )
        for name, errors in self._errors.items():
            if errors:
                signal_named(name).report_errors(errors)

    def add_tokens(self, values: np.ndarray) -> None:
        if self._tokens >= ENOUGH_TOKENS or not self._sampled:
            return
        self._tokens += len(values)
        self._excess += float(-(values[:, CHOSEN_COLUMN] + values[:, ENTROPY_COLUMN]).sum())
        if self._tokens >= ENOUGH_TOKENS:
            self._check_plausibility()

    def _check_plausibility(self) -> None:
        """A model's own samples surprise it, on average, by no more than its entropy."""
        excess = self._excess / self._tokens
        if excess > IMPLAUSIBLE_NATS:
            warn(
                f"{self._model} finds the replayed tokens implausible: they surprise it {excess:.1f} nats a "
                "token more than its own samples would. Check that this model and prompt produced them."
            )
