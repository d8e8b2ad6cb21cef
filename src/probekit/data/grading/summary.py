"""What a user should know of a file's labels: their counts, and any pattern that would bias a study."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from probekit.data.grading.grader import NO_ANSWER
from probekit.data.traces import Trace

_EXAMPLES = 3
_MANY = 0.2  # of the traces, without a label or an answer
_NEARLY_ALL = 0.95
_BIAS = "Probes leave them out, which biases every AUC unless they are right as often as the rest."


class LabelSummary:
    def __init__(self) -> None:
        self.references = self._total = 0
        self._outcomes, self._kinds = Counter[str](), Counter[str]()
        self._examples: dict[str, list[str]] = defaultdict(list)

    def add(self, trace: Trace) -> None:
        self._total += 1
        self.references += bool(trace.answer)
        outcome = {True: "right", False: "wrong", None: str(trace.grade_reason)}[trace.correct]
        self._outcomes["ambiguous final answer" if outcome.startswith("ambiguous") else outcome] += 1
        kinds = ["cut off" if trace.cut_off else "null" if trace.correct is None else outcome]
        kinds += [NO_ANSWER] * (trace.grade_reason == NO_ANSWER)
        # In traces that probekit sampled, a column of that name came from the set.
        theirs = trace.extra.get("source_correct")
        if isinstance(theirs, bool) and "sampling" not in trace.extra:
            kinds += ["came labelled"] + ["differs"] * (trace.correct not in (None, theirs))
        for kind in kinds:
            self._kinds[kind] += 1
            if len(self._examples[kind]) < _EXAMPLES:
                self._examples[kind].append(_example(trace))

    def counts(self) -> str:
        text = "; ".join(f"{outcome}: {count}" for outcome, count in self._outcomes.most_common()) + "."
        agrees = self._kinds["came labelled"] and not self._kinds["differs"]
        return text + " No label contradicts the file's own." * bool(agrees)

    def warnings(self) -> Iterator[str]:
        kinds, total = self._kinds, self._total
        patterns = {
            "cut off": f"were cut off, and have no label. {_BIAS} Sample with more tokens",
            "null": f"could not be judged, and have no label. {_BIAS} Check the references, or try another --grader",
            NO_ANSWER: "have no final answer that could be found, and count as wrong. Check the response column",
        }
        for kind, what in patterns.items():
            if kinds[kind] >= max(_EXAMPLES, _MANY * total) or kinds[kind] > total / 2:
                yield f"{kinds[kind]} of {total} traces {what}. {self._shown(kind)}"
        labelled = kinds["right"] + kinds["wrong"]
        for kind, other, level in (("right", "wrong", "easy"), ("wrong", "right", "hard")):
            if kinds[kind] >= max(_EXAMPLES, _NEARLY_ALL * labelled):
                yield (
                    f"{kinds[kind]} of {labelled} answers are {kind}, so a probe has {kinds[other] or 'no'} {other} "
                    f"one(s) to go by. Either the problems are this {level} for the model, or the wrong column was "
                    f"read as the response or the reference. {self._shown(kind)}"
                )
        if kinds["differs"]:
            yield (
                f"{kinds['differs']} of the file's own {kinds['came labelled']} labels differ from these. Its own are "
                f"kept as `source_correct`. {self._shown('differs')}"
            )

    def _shown(self, kind: str) -> str:
        return "For example:" + "".join(f"\n  {example}" for example in self._examples[kind])


def _example(trace: Trace) -> str:
    ending = ("..." if len(trace.response) > 80 else "") + trace.response[-80:]
    reference = (trace.answer or "")[-40:]
    return f"{trace.id}: the response {ending!r}, against the reference {reference!r} ({trace.grade_reason!s:.80})"
