"""The labels that have been made so far, kept beside the graded file so that none is made twice."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from probekit.core.cache import Cache, cache_key
from probekit.data.grading.grader import Grader, grade_traces
from probekit.data.traces import Trace


class GradeJournal:
    def __init__(self, out: Path, grader: Grader) -> None:
        self.cache, self._grader = Cache(out.with_name(f".{out.name}.labels")), grader

    def graded(self, traces: Iterable[Trace]) -> Iterator[Trace]:
        """A null label is not kept, since its cause may have passed: a timeout, or a judge's server that was down."""
        traces = iter(traces)
        while batch := list(islice(traces, self._grader.batch_size)):
            keys = [cache_key(grader=self._grader.identity, trace=trace.to_line()) for trace in batch]
            labels = list(map(self.cache.get, keys))
            missing = [trace for trace, label in zip(batch, labels, strict=True) if label is None]
            new = grade_traces(missing, grader=self._grader)
            for trace, key, label in zip(batch, keys, labels, strict=True):
                done = next(new) if label is None else replace(trace, **label)
                if label is None and done.correct is not None:
                    self.cache.put(key, {name: getattr(done, name) for name in ("correct", "grade_reason", "extra")})
                yield done
