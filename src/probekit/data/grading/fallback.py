"""The rules first, and a second grader for what they are not sure of."""

from collections.abc import Sequence

from probekit.core.digests import digest
from probekit.data.grading.grader import MODEL_LABELLED, Grader, Verdict
from probekit.data.traces import Trace


class FallbackGrader(Grader):
    def __init__(self, first: Grader, judge: Grader) -> None:
        self._first, self._judge = first, judge
        self.name, self.batch_size, self.needs_references = first.name, judge.batch_size, first.needs_references

    @property
    def identity(self) -> str:  # type: ignore[override]
        return digest(self._first.identity, self._judge.identity)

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
