"""The grader that goes by rules: find the answer, compare it, and give no label where that is not sure."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.metadata import version

from probekit.core.cache import code_digest
from probekit.core.digests import digest
from probekit.data.grading.answers import Answer, answer_lead, find_answer
from probekit.data.grading.equality import Comparison, canonical
from probekit.data.grading.grader import GRADED_WITH, NO_ANSWER, Grader, Verdict
from probekit.data.grading.letters import options_named
from probekit.data.grading.matching import Matcher
from probekit.data.grading.options import GRADERS
from probekit.data.grading.questions import read_question
from probekit.data.grading.values import Date, Words, is_words, parse
from probekit.data.grading.verifier import Undecided
from probekit.data.traces import Trace


@dataclass(frozen=True)
class RuleGrader(Grader):
    name: str = "auto"  # one of GRADERS
    tolerance: float | None = None

    @property
    def identity(self) -> str:  # type: ignore[override]
        return digest(self.name, self.tolerance, _source_digest())

    @property
    def record(self) -> dict[str, object]:
        return {} if self == RuleGrader() else {"rules": self.name, "tolerance": self.tolerance}

    def answer(self, trace: Trace) -> str | None:
        return read_answer(trace, self.name)

    def same(self, one: str, other: str) -> bool:
        """Whether two answers may share a label."""
        if self.name == "exact":
            return one.casefold().split() == other.casefold().split()
        return equivalent_answers(one, other)

    def verdicts(self, finished: Sequence[Trace]) -> list[Verdict]:
        return [self._verdict(trace) for trace in finished]

    def _verdict(self, trace: Trace) -> Verdict:
        found = _found(trace)
        shown = found.text if found else None
        try:
            matcher = Matcher(trace, self.name, self.tolerance)
            correct = matcher.is_right(found) if found else matcher.is_right_whole(trace.reply or "")
        except Undecided as undecided:
            return Verdict(None, str(undecided), shown)
        is_remark = found and not found.is_marked and matcher.wants_a_number and is_words(found.text)
        if not correct and (found is None or is_remark):
            return Verdict(False, NO_ANSWER, shown)
        return Verdict(correct, f"{'matches' if correct else 'differs from'} the reference", shown)


def rules_of(trace: Trace) -> RuleGrader | None:
    """Those that it was graded with, or `auto`. None after another grader, or if they would not give its label."""
    match trace.extra.get(GRADED_WITH) if trace.grade_reason else None:
        case None:
            rules = RuleGrader()
        case {"rules": name, "tolerance": None | int() | float() as tolerance} if name in GRADERS:
            rules = RuleGrader(name, tolerance)
        case _:
            return None
    if trace.correct is None or trace.cut_off:
        return rules
    (verdict,) = rules.verdicts([trace])
    return rules if verdict.correct == trace.correct and trace.grade_reason in (None, verdict.reason) else None


@cache
def _source_digest() -> str:
    """Of the code that decides a label, so that no change to it can leave old labels standing."""
    return digest(code_digest("data"), *map(version, ("math-verify", "sympy", "pint")))


def _found(trace: Trace) -> Answer | None:
    reply = answer_lead(trace.prefill) + (trace.reply or "")
    return None if trace.cut_off else find_answer(reply, choices=trace.choices, question=trace.question)


def read_answer(trace: Trace, grader: str = "auto") -> str | None:
    """The answer that is graded, as it is shown and voted on: a choice is named by its letter."""
    found, question = _found(trace), read_question(trace.question, tuple(trace.choices))
    if found is None or not question.options or grader in ("math", "exact"):
        return found.text if found else None
    try:
        letters = options_named(found.text, Comparison(question))
    except Undecided:
        return found.text
    return (" or " if " or " in found.text else ", ").join(letters) or found.text


@lru_cache(2**16)
def equivalent_answers(one: str, other: str) -> bool:
    """Whether two answers mean the same. Those that cannot be compared do not."""
    same = Comparison(rounds=False).same
    try:
        if any(isinstance(parse(each), Words | Date) for each in (one, other)):
            return canonical(one) == canonical(other)
        return one == other or same(one, other)
    except Undecided:
        return False


def answer_key(trace: Trace) -> str:
    """The same for samples that give the same answer, and empty for one that gives none."""
    answer = read_answer(trace) or trace.extra.get("extracted_answer")
    return digest(canonical(answer)) if isinstance(answer, str) and answer else ""
