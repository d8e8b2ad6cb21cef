"""Fitting a sweep's features side by side, on one thread each.

Threads that share a matrix product wait for one another at every step, and spin while they wait. On a machine that
other jobs use too, that can take many times as long as one thread alone.
"""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from threadpoolctl import threadpool_limits

from probekit.probes.dataset import TraceSet
from probekit.probes.journal import SweepJournal
from probekit.probes.sweep import Candidate, fit_candidate
from probekit.probes.targets.base import Target
from probekit.store.layout import Feature


@contextmanager
def single_threaded() -> Iterator[None]:
    threads = torch.get_num_threads()
    with threadpool_limits(1):
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


@dataclass(frozen=True)
class Sweep:
    features: Sequence[Feature]
    threads: int = 1
    journal: SweepJournal | None = None
    measured_only: tuple[str, ...] = ()  # signals that no saved probe may read

    def candidates(self, sets: Sequence[TraceSet], target: Target) -> Generator[Candidate, None, None]:
        """In the order of the features. `sets` is the training set, then the test sets."""

        def fit(feature: Feature) -> Candidate:
            candidate = self.journal.read(feature) if self.journal else None
            if candidate is None:
                candidate = fit_candidate(feature, sets, target)
                if self.journal:
                    self.journal.write(candidate)
            return candidate

        with ThreadPoolExecutor(self.threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            try:
                yield from pool.map(fit, self.features)
            finally:
                pool.shutdown(cancel_futures=True)
