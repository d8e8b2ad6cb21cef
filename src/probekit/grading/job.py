"""`grade`: traces to labelled traces."""

from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path

from probekit.core import VERSION
from probekit.core.console import progress, say, warn
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.files import exclusive, read_if_current, replacing, write_json
from probekit.core.job import Job
from probekit.data.thinking import format_of
from probekit.data.traces import Trace, read_traces, require_replaceable
from probekit.grading.journal import GradeJournal
from probekit.grading.options import GradeOptions


class GradeJob(Job[Path]):
    name = "grade"

    def __init__(self, options: GradeOptions) -> None:
        require_replaceable(options.source, options.out, self.name, "extracted_answer")
        _require_no_lost_scores(options)
        self._options, self.out = options, options.out

    def lock(self) -> AbstractContextManager[object]:
        return exclusive(self.out)

    def run(self) -> None:
        source = self._options.source
        _grade_into(self.out, (), read_traces(source), self._options.grader, source.traces)


class IncrementalGradeJob(Job[Path]):
    """Grades only the traces that are new, so that a label which the user has corrected stays."""

    name = "grade"

    def __init__(self, traces: Path, out: Path, grader: str) -> None:
        self._traces, self.out, self._grader = traces, out, grader
        self._marker, self._inputs = out.with_name(f".{out.name}.grader"), {"grader": grader, "probekit": VERSION}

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


def _require_no_lost_scores(options: GradeOptions) -> None:
    replaces = options.out.is_file() and options.out.stat().st_size and options.out != options.source.traces
    if replaces and (scores := _scores(read_traces(options.out))) and scores - _scores(read_traces(options.source)):
        raise ProbekitError(f"{options.out} holds scored traces, whose scores would be lost. Give a new --out.")


def _scores(traces: Iterable[Trace]) -> set[tuple[str, str]]:
    return {(_content(each), str(each.extra["score"])) for each in traces if each.extra.get("score") is not None}


def _grade_into(out: Path, kept: Iterable[Trace], new: Iterable[Trace], grader: str, source: object) -> None:
    with GradeJournal(out, grader) as journal:
        _write(chain(kept, journal.graded(new)), source, out)


def _write(traces: Iterable[Trace], source: object, out: Path) -> None:
    outcomes = Counter[str]()
    references = closed_only = untagged = 0
    with replacing(out) as file, progress("grade", None, "trace") as bar:
        for trace in traces:
            file.write(trace.to_line())
            outcomes[{True: "right", False: "wrong", None: str(trace.grade_reason)}[trace.correct]] += 1
            references += bool(trace.answer)
            marks = format_of("", trace.response, trace.thinking_tags)
            if not (trace.prompt or trace.reasoning or trace.cut_off or (marks.sign or marks.open) in trace.response):
                closed_only += marks.close in trace.response
                untagged += marks.close not in trace.response
            bar.update()
        if not references:
            raise ProbekitError(
                f"{source} has no reference answers to grade against. "
                "Add an 'answer' column, or name one with --answer-column."
            )
    say(f"{out}: " + "; ".join(f"{outcome}: {count}" for outcome, count in outcomes.most_common()) + ".")
    if closed_only and untagged:
        warn(
            f"{closed_only} responses close a thinking span that their prompt must have opened, and {untagged} do "
            "not, so those may be cut off. They were graded as finished: add `prompt` or `finish_reason` to say."
        )
