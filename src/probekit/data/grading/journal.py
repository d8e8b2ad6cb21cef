"""What is kept beside a graded file: its labels, so that none is made twice, and the user's corrections to them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from probekit.core.cache import Cache, cache_key
from probekit.data.grading.grader import Grader, grade_traces
from probekit.data.problem_fields import reference_of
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

    def note_corrections(self, found: Trace) -> None:
        """Of a trace as it is in the file. A label or column that probekit has never written is the user's."""
        known = self.cache.get(_key(found))
        if known:
            label = [found.correct, found.grade_reason]
            columns = {name: cell for name, cell in found.extra.items() if name not in known["columns"]}
            self._update(found, known, user_label=None if label in known["labels"] else label, user_columns=columns)

    def corrected(self, graded: Trace) -> Trace:
        """A trace as the grader gave it, with the user's changes. They last as long as its response and reference."""
        known = self.cache.get(_key(graded)) or {"labels": [], "columns": [], "user_label": None, "user_columns": {}}
        label: list[Any] = [graded.correct, graded.grade_reason]
        labels = known["labels"] + [label] * (label not in known["labels"])
        self._update(graded, known, labels=labels, columns=sorted({*known["columns"], *graded.extra}))
        correct, reason = known["user_label"] or label
        columns = {name: cell for name, cell in known["user_columns"].items() if name not in graded.extra}
        return replace(graded, correct=correct, grade_reason=reason, extra=graded.extra | columns)

    def _update(self, trace: Trace, known: dict[str, Any], **changes: object) -> None:
        if known | changes != known:
            self.cache.put(_key(trace), known | changes)


def _key(trace: Trace) -> str:
    return cache_key(id=trace.id, question=trace.question, response=trace.response, reference=reference_of(trace))
