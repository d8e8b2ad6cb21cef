"""What every grader has. `grade`, votes, evals and rewards all label replies through it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from types import MappingProxyType
from typing import NamedTuple

from probekit.core.digests import digest
from probekit.data.traces import Trace

NO_ANSWER = "no final answer"
MODEL_LABELLED = "model-labelled by "  # begins the `grade_reason` of a judge's label
GRADED_WITH = "graded_with"  # a trace's field, which has its grader's `record`


class Verdict(NamedTuple):
    correct: bool | None  # None where the grader is not sure
    reason: str
    answer: str | None  # as it was found in the reply
    fields: Mapping[str, object] = MappingProxyType({})  # for the trace


class Grader:
    name: str  # for messages and results
    identity: str  # labels are reused only while this stays the same
    batch_size = 1
    needs_references = True

    def answer(self, trace: Trace) -> str | None:
        """The answer that is graded, as it is shown and voted on: a choice is named by its letter."""
        raise NotImplementedError

    def verdicts(self, finished: Sequence[Trace]) -> list[Verdict]:
        """Of traces that were not cut off."""
        raise NotImplementedError

    @property
    def record(self) -> dict[str, object]:
        """What its traces say of it, so that other answers to their questions are never graded by other rules."""
        return {"name": self.name}

    @property
    def notes(self) -> list[str]:
        """What a reader of any result should know."""
        return []

    def weight_bytes(self) -> int:
        return 0

    def unload(self) -> None:
        """Free any memory, until it is next asked."""


class FallbackGrader(Grader):
    """The rules first, and a second grader for what they are not sure of."""

    def __init__(self, first: Grader, judge: Grader) -> None:
        self._first, self._judge = first, judge
        self.name, self.batch_size, self.needs_references = first.name, judge.batch_size, first.needs_references

    @property
    def identity(self) -> str:  # type: ignore[override]
        return digest(self._first.identity, self._judge.identity)

    @property
    def record(self) -> dict[str, object]:
        return self._first.record

    @property
    def notes(self) -> list[str]:
        return [*self._first.notes, f"Answers that were left undecided are {MODEL_LABELLED}{self._judge.name}."]

    def answer(self, trace: Trace) -> str | None:
        return self._first.answer(trace)

    def verdicts(self, finished: Sequence[Trace]) -> list[Verdict]:
        verdicts = self._first.verdicts(finished)
        undecided = [index for index, verdict in enumerate(verdicts) if verdict.correct is None]
        for index, judged in zip(undecided, self._judge.verdicts([finished[i] for i in undecided]), strict=True):
            verdicts[index] = judged._replace(answer=verdicts[index].answer)
        return verdicts

    def weight_bytes(self) -> int:
        return self._judge.weight_bytes()

    def unload(self) -> None:
        self._judge.unload()


def grade_traces(traces: Iterable[Trace], grader: Grader) -> Iterator[Trace]:
    """Set `correct`, `grade_reason`, `extracted_answer` and `GRADED_WITH`, as they come and in order."""
    traces, record = iter(traces), {GRADED_WITH: grader.record} if grader.record else {}
    while batch := list(islice(traces, grader.batch_size)):
        verdicts = iter(grader.verdicts([trace for trace in batch if not trace.cut_off]))
        for trace in batch:
            why, extra = trace.why_cut_off, {name: cell for name, cell in trace.extra.items() if name != GRADED_WITH}
            yield labelled(replace(trace, extra=extra | record), Verdict(None, why, None) if why else next(verdicts))


def labelled(trace: Trace, verdict: Verdict) -> Trace:
    """A label that came with the trace is kept as `source_correct`."""
    extra = dict(trace.extra)
    if trace.grade_reason is None and trace.correct is not None:
        extra["source_correct"] = trace.correct
        if "labelled_by" in extra:
            extra["source_labelled_by"] = extra["labelled_by"]
    if trace.correct is not None or trace.grade_reason is not None:
        stale = ("labelled_by", "judge_reply", "judge_probability")
        extra = {name: value for name, value in extra.items() if name not in stale}
    extra |= {"extracted_answer": verdict.answer, **verdict.fields}
    return replace(trace, correct=verdict.correct, grade_reason=verdict.reason, extra=extra)
