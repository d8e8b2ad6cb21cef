"""The labels that a `grade` has made so far, kept beside its output so that a killed one resumes."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from probekit.core.digests import digest
from probekit.data.traces import Trace
from probekit.grading.grader import Grader, Verdict, grade_traces, labelled


class GradeJournal:
    def __init__(self, out: Path, grader: Grader) -> None:
        self._path, self._grader = out.with_name(f".{out.name}.labels"), grader

    def graded(self, traces: Iterable[Trace]) -> Iterator[Trace]:
        if self._grader.batch_size > 1:  # a judge keeps its own replies
            yield from grade_traces(traces, grader=self._grader)
            return
        with self._path.open("a+", buffering=1) as file:
            file.seek(0)
            known = dict(_entries(file.readlines()))
            file.write("\n" * bool(file.tell()))  # a kill may have cut the last line short
            for trace in traces:
                if label := known.get(key := digest(self._grader.identity, trace.to_line().decode())):
                    yield labelled(trace, Verdict(*label))
                    continue
                (done,) = grade_traces([trace], grader=self._grader)
                interrupted = str(done.grade_reason).startswith("grader error")  # a signal may have ended the verifier
                if (trace.answer is not None or not self._grader.needs_references) and not interrupted:
                    file.write(
                        json.dumps([key, [done.correct, done.grade_reason, done.extra["extracted_answer"]]]) + "\n"
                    )
                yield done

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """Its labels outlast an error, so that mending one bad line repeats no work."""
        if self._path.exists() and not (error and self._path.stat().st_size):
            self._path.unlink()


def _entries(lines: Iterable[str]) -> Iterator[tuple[str, tuple[bool, str, str | None]]]:
    for line in lines:
        with suppress(ValueError):
            yield json.loads(line)
