"""Labelling traces right, wrong, or neither."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from string import ascii_uppercase

from probekit.core.errors import ProbekitError
from probekit.data.problems import Problem
from probekit.data.references import final_reference
from probekit.data.traces import Trace
from probekit.grading.answers import find_answer, sentences, without_end_tokens
from probekit.grading.equality import is_words, same_answer
from probekit.grading.verifier import Undecided

GRADERS = ("auto", "math", "choice", "exact")
_YES_OR_NO = re.compile(
    r"(?:^|[.?!:,\n])\s*(?:is|are|was|were|do|does|did|can|could|will|would|should|has|have)\b[^.?!]*\?|yes or no", re.I
)


def grade_traces(traces: Iterable[Trace], *, grader: str = "auto") -> Iterator[Trace]:
    """Set `correct`, `grade_reason` and `extra["extracted_answer"]`, one trace at a time and in order."""
    if grader not in GRADERS:
        raise ProbekitError(f"There is no grader {grader!r}. Choose one of: {', '.join(GRADERS)}.")
    return (_grade(trace, grader) for trace in traces)


def read_answer(trace: Trace, grader: str = "auto") -> str | None:
    """The answer that a user would be given. The reference has no say in it."""
    if trace.cut_off:
        return None
    if not trace.choices and grader != "choice":
        reply = trace.reply or ""
        opening = re.match(r"\W*(yes|no)\b", reply, re.I)
        if opening and "\\boxed" not in reply and _YES_OR_NO.search(trace.question[-300:]):
            return opening[1]
        sentence = _extract(trace, "", "exact")[0]
        return sentence if grader == "exact" else _extract(trace, "", "math")[0] or _short(sentence)
    answer = _extract(trace, "", "choice")[0]
    if answer is None or (letter := _letter(answer)):
        return answer and letter
    options = zip(ascii_uppercase, trace.choices, strict=False)
    return next((letter for letter, choice in options if equivalent_answers(choice, answer)), answer)


@lru_cache(2**16)
def equivalent_answers(one: str, other: str) -> bool:
    """Whether two answers mean the same. Those that cannot be compared do not."""
    try:
        return one == other or same_answer(one, other)
    except Undecided:
        return False


def judge_answer(trace: Trace, answer: str, grader: str) -> bool | None:
    """Whether an answer that `read_answer` gave matches the trace's reference, if that can be told."""
    reference = final_reference(trace.answer or "")
    try:
        return _judge(trace, reference, answer, _grader(trace, reference, grader))
    except Undecided:
        return None


def _short(sentence: str | None) -> str | None:
    """A few words may be an answer. A whole sentence without one must not win a vote."""
    return sentence if sentence and len(sentence.split()) <= 4 else None


def _grader(trace: Trace, reference: str, grader: str) -> str:
    if grader != "auto":
        return grader
    return "choice" if trace.choices or re.fullmatch("[A-E]", reference) else "math"


def _grade(trace: Trace, grader: str) -> Trace:
    reference = final_reference(trace.answer or "")
    grader = _grader(trace, reference, grader)
    answer, rival = (None, None) if trace.cut_off else _extract(trace, reference, grader)
    try:
        correct: bool | None = _judge(trace, reference, answer, grader)
        if rival and _judge(trace, reference, rival, grader) != correct:
            raise Undecided(f"ambiguous final answer: {answer} or {rival}")
        reason = "no final answer" if answer is None else f"{'matches' if correct else 'differs from'} the reference"
    except Undecided as undecided:
        correct, reason = None, str(undecided)
    return replace(trace, correct=correct, grade_reason=reason, extra=trace.extra | {"extracted_answer": answer})


def _extract(trace: Trace, reference: str, grader: str) -> tuple[str | None, str | None]:
    """The answer, and its rival if the reply can be read in two ways."""
    reply = without_end_tokens(trace.reply or "")
    choices = (trace.choices or tuple(ascii_uppercase[:10])) if grader == "choice" else ()
    found = find_answer(reply, choices=choices)
    wordy = grader != "math" or is_words(reference)
    if wordy and (found is None or (is_words(reference) and found.text[0].isdigit())):
        # An answer in words has no number to find it by.
        if opening := re.match(r"\W*(yes|no)\b", reply, re.I):
            return opening[1], None
        for start, end in sentences(reply)[-1:]:
            sentence = reply[start:end].strip("*.! ")
            if grader != "choice" or sentence.casefold() in map(str.casefold, trace.choices):
                return sentence, None
    return (found.text, found.rival) if found else (None, None)


def _judge(trace: Trace, reference: str, answer: str | None, grader: str) -> bool:
    if trace.cut_off:
        raise Undecided("cut off while thinking" if trace.reply is None else "cut off at the token limit")
    if not reference:
        raise Undecided("no reference answer")
    if grader == "choice" and _letter(reference) is None:
        raise Undecided("unparsable reference: not a choice's letter")
    if answer is None:
        return False
    if grader == "exact":
        return answer.casefold().split() == reference.casefold().removesuffix(".").split()
    if grader == "math":
        return same_answer(reference, answer)
    if letter := _letter(answer):
        return letter == _letter(reference)
    # The reply gave a choice's content instead of its letter.
    options = dict(zip(ascii_uppercase, trace.choices, strict=False))
    return (right := options.get(_letter(reference) or "")) is not None and same_answer(right, answer)


def _letter(text: str) -> str | None:
    bare = re.sub(r"\\(?:text|math)[a-z]*|[{}$*]", "", text).strip()
    match = re.match(r"(?:option |choice )?\(?([A-Z])(?:$|\)|[.:](?:\s|$))", bare, re.I)
    return match[1].upper() if match else None


def is_right(problem: Problem, reply: Trace | None, grader: str) -> bool | None:
    """A reply that is cut off or gives no answer is a failure. None if there is no reference, or no telling."""
    if not problem.answer:
        return None
    answer = reply and read_answer(reply, grader)
    return judge_answer(reply, answer, grader) if reply and answer else False
