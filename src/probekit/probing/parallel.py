"""Fitting a sweep's features side by side, on one thread each.

Threads that share a matrix product wait for one another at every step, and spin while they wait. On a machine that
other jobs use too, that can take many times as long as one thread alone.
"""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from threadpoolctl import threadpool_limits

from probekit.probing.crossfit import NestedCV
from probekit.probing.dataset import TraceSet
from probekit.probing.journal import Fitted, SweepJournal
from probekit.probing.learners import Learner
from probekit.probing.sweep import Candidate, fit_candidate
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

    def candidates(self, sets: Sequence[TraceSet], cv: NestedCV, learner: Learner) -> Generator[Candidate, None, None]:
        """In the order of the features. `sets` is the training set, then the test sets."""

        def fit(feature: Feature) -> Fitted:
            if self.journal and (fitted := self.journal.read(feature)):
                return fitted
            train, *tests = own = [replace(traces, non_finite={}) for traces in sets]
            fitted = Fitted(fit_candidate(feature, train, tests, cv, learner), [list(each.non_finite) for each in own])
            if self.journal:
                self.journal.write(fitted)
            return fitted

        with ThreadPoolExecutor(self.threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            try:
                for fitted in pool.map(fit, self.features):
                    for traces, broken in zip(sets, fitted.non_finite, strict=True):
                        for trace in broken:
                            traces.non_finite.setdefault(trace, fitted.candidate.feature)
                    yield fitted.candidate
            finally:
                pool.shutdown(cancel_futures=True)
