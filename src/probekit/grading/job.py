"""`grade`: traces to labelled traces."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path

from probekit.core.console import progress, say, warn
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.files import exclusive, read_if_current, replacing, write_json
from probekit.core.job import Job
from probekit.data.options import TraceOptions
from probekit.data.trace_files import read_traces, require_replaceable
from probekit.data.traces import Trace
from probekit.grading.grader import Grader
from probekit.grading.journal import GradeJournal
from probekit.grading.summary import LabelSummary


class GradeJob(Job[Path]):
    name = "grade"

    def __init__(self, source: TraceOptions, out: Path, grader: Grader) -> None:
        require_replaceable(source, out, self.name, "extracted_answer")
        _require_no_lost_scores(source, out)
        self._source, self.out, self._grader = source, out, grader

    def lock(self) -> AbstractContextManager[object]:
        return exclusive(self.out)

    def run(self) -> None:
        _grade_into(self.out, (), read_traces(self._source, announce=True), self._grader, self._source.name)


class IncrementalGradeJob(Job[Path]):
    """Grades only the traces that are new, so that a label which the user has corrected stays."""

    name = "grade"

    def __init__(self, traces: Path, out: Path, grader: Grader) -> None:
        self._traces, self.out, self._grader = traces, out, grader
        self._marker = out.with_name(f".{out.name}.grader")
        self._inputs = {"grader": grader.identity}

    def lock(self) -> AbstractContextManager[object]:
        return exclusive(self.out)

    def prepare(self) -> None:
        self._wanted, self._known = set(map(_content, read_traces(self._traces))), set[str]()
        if self.out.exists() and read_if_current(self._marker, **self._inputs):
            self._known = set(map(_content, read_traces(self.out)))
        elif self.out.exists() and self._marker.exists():
            warn(f"the grader has changed, so every label in {self.out} is made anew.")

    def finished(self) -> str | None:
        return "these labels" if self._known == self._wanted else None

    def run(self) -> None:
        kept = (trace for trace in (read_traces(self.out) if self._known else ()) if _content(trace) in self._wanted)
        new = (trace for trace in read_traces(self._traces) if _content(trace) not in self._known)
        _grade_into(self.out, kept, new, self._grader, self._traces)
        write_json(self._marker, self._inputs)


def _content(trace: Trace) -> str:
    return digest(trace.id, trace.response, trace.answer)


def _require_no_lost_scores(source: TraceOptions, out: Path) -> None:
    replaces = out.is_file() and out.stat().st_size and out not in source.traces
    if replaces and (scores := _scores(read_traces(out))) and scores - _scores(read_traces(source)):
        raise ProbekitError(f"{out} holds scored traces, whose scores would be lost. Give a new --out.")


def _scores(traces: Iterable[Trace]) -> set[tuple[str, str]]:
    return {(_content(each), str(each.extra["score"])) for each in traces if each.extra.get("score") is not None}


def _grade_into(out: Path, kept: Iterable[Trace], new: Iterable[Trace], grader: Grader, source: object) -> None:
    summary = LabelSummary()
    with GradeJournal(out, grader) as journal, replacing(out) as file, progress("grade", None, "trace") as bar:
        for trace in chain(kept, journal.graded(new)):
            file.write(trace.to_line())
            summary.add(trace)
            bar.update()
        if not summary.references and grader.needs_references:
            raise ProbekitError(
                f"{source} has no reference answers to grade against. "
                "Add an 'answer' column, or name one with --answer-column."
            )
    say(" ".join([f"{out}: {summary.counts()}", *grader.notes]))
    for warning in summary.warnings():
        warn(warning)
