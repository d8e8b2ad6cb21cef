"""`grade`: traces to labelled traces."""

import filecmp
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from probekit.core.cache import cache_key
from probekit.core.console import progress, say, warn
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.files import exclusive, replacing
from probekit.core.job import Job
from probekit.data.grading.grader import Grader, Verdict, labelled
from probekit.data.grading.journal import GradeJournal
from probekit.data.grading.summary import LabelSummary
from probekit.data.options import TraceOptions
from probekit.data.thinking import format_of
from probekit.data.trace_files import read_traces, require_replaceable
from probekit.data.traces import Trace

_STATE = cache_key(of="the graded file")
_STRAY = 0.1  # of the responses; a model that does not think may write a closing tag now and then


class GradeJob(Job[Path]):
    name = "grade"

    def __init__(self, source: TraceOptions, out: Path, grader: Grader) -> None:
        require_replaceable(source, out, self.name, "extracted_answer")
        _require_no_lost_scores(source, out)
        self._source, self.out, self._grader = source, out, grader

    def lock(self) -> AbstractContextManager[object]:
        return exclusive(self.out)

    def run(self) -> None:
        unclosed = _unclosed_ids(read_traces(self._source, announce=True))
        journal = GradeJournal(self.out, self._grader)
        cut_off = Verdict(None, "cut off while thinking", None)
        graded = journal.graded(read_traces(self._source))
        labels = (labelled(trace, cut_off) if trace.id in unclosed else trace for trace in graded)
        _write_labels(self.out, labels, self._grader, self._source.name)
        journal.cache.clear()  # it outlasts an error, so that mending one bad line repeats no work


class IncrementalGradeJob(Job[Path]):
    """Grades only the traces that are new or changed, and keeps what the user has corrected."""

    name = "grade"

    def __init__(self, traces: Path, out: Path, grader: Grader) -> None:
        self._traces, self.out, self._grader = traces, out, grader

    def lock(self) -> AbstractContextManager[object]:
        return exclusive(self.out)

    def run(self) -> None:
        out, journal = self.out, GradeJournal(self.out, self._grader)
        state = journal.cache.get(_STATE)
        if state is None and out.exists():  # without the journal, a correction cannot be told from an older label
            earlier = out.replace(out.with_name(f".{out.stem}.earlier{out.suffix}"))
            warn(f"every label in {out} is made anew, by today's grader. The earlier ones are in {earlier}.")
        if state is None or (state == "written" and not out.exists()):  # deleting the file drops its corrections
            journal.cache.clear()
            journal.cache.put(_STATE, "started")
        for trace in read_traces(out) if out.exists() else ():
            journal.note_corrections(trace)
        labels = map(journal.corrected, journal.graded(read_traces(self._traces)))
        _write_labels(out, labels, self._grader, self._traces)
        if journal.cache.get(_STATE) != "written":
            journal.cache.put(_STATE, "written")


def _unclosed_ids(traces: Iterable[Trace]) -> set[str]:
    """Where responses close a span that they did not open, the prompts opened it, and one with no tag is unfinished."""
    closing, untagged = 0, set()
    for trace in traces:
        marks = format_of("", trace.response, trace.thinking_tags)
        if trace.prompt or trace.reasoning or trace.cut_off or (marks.sign or marks.open) in trace.response:
            continue
        if marks.close in trace.response:
            closing += 1
        elif not trace.finish_reason:
            untagged.add(trace.id)
    return untagged if closing > _STRAY * (closing + len(untagged)) else set()


def _require_no_lost_scores(source: TraceOptions, out: Path) -> None:
    replaces = out.is_file() and out.stat().st_size and out not in source.traces
    scores = _scores(read_traces(out)) if replaces else set()
    if scores and scores - _scores(read_traces(source)):
        raise ProbekitError(f"{out} holds scored traces, whose scores would be lost. Give a new --out.")


def _scores(traces: Iterable[Trace]) -> set[str]:
    scored = (each for each in traces if each.extra.get("score") is not None)
    return {digest(each.id, each.response, each.answer, str(each.extra["score"])) for each in scored}


def _replace_if_changed(new: Path, out: Path) -> None:
    if not (out.exists() and filecmp.cmp(new, out, shallow=False)):
        new.replace(out)


def _write_labels(out: Path, graded: Iterable[Trace], grader: Grader, source: object) -> None:
    summary = LabelSummary()
    with replacing(out, _replace_if_changed) as file, progress("grade", None, "trace") as bar:
        for trace in graded:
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
