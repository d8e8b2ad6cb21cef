"""Labelling traces right, wrong, or neither. `grade`, votes, evals and rewards share one extraction and judgement."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from string import ascii_uppercase
from typing import NamedTuple

from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.data.problems import Problem
from probekit.data.references import final_reference
from probekit.data.traces import Trace
from probekit.grading.answers import answer_lead, find_answer, sentences, without_end_tokens
from probekit.grading.equality import canonical, is_words, same_answer
from probekit.grading.options import GRADERS
from probekit.grading.verifier import Undecided

_YES_OR_NO = re.compile(r"\W*(yes|no)\b", re.I)
_YES_OR_NO_QUESTION = re.compile(
    r"(?:^|[.?!:,\n])\s*(?:is|are|was|were|do|does|did|can|could|will|would|should|has|have)\b[^.?!]*\?|yes or no", re.I
)


class _Form(NamedTuple):
    """All that extraction learns of the reference, so that its value cannot sway a vote."""

    grader: str
    words: bool  # a name or a phrase, and not mathematics


def grade_traces(traces: Iterable[Trace], *, grader: str = "auto") -> Iterator[Trace]:
    """Set `correct`, `grade_reason` and `extra["extracted_answer"]`, one trace at a time and in order."""
    if grader not in GRADERS:
        raise ProbekitError(f"There is no grader {grader!r}. Choose one of: {', '.join(GRADERS)}.")
    return (_grade(trace, grader) for trace in traces)


def is_right(problem: Problem | Trace, reply: Trace | None, grader: str) -> bool | None:
    """The reply's label, except that a reply that is cut off or gives no answer is a failure."""
    if not problem.answer:
        return None
    graded = reply and _grade(reply, grader)
    return graded.correct if graded and graded.extra["extracted_answer"] is not None else False


def read_answer(trace: Trace, grader: str = "auto") -> str | None:
    """The answer that is graded, as it is shown and voted on: a choice is named by its letter."""
    if trace.cut_off:
        return None
    form, reply = _form(trace, grader), trace.reply or ""
    answer = _extract(trace, form)[0]
    if form.grader == "choice":
        return answer and (_letter(answer) or _option(trace, answer) or answer)
    # With no reference to give the answer's form, the question may.
    yes_or_no = not trace.answer and "\\boxed" not in reply and _YES_OR_NO_QUESTION.search(trace.question[-300:])
    if yes_or_no and (opening := _YES_OR_NO.match(reply)):
        return opening[1]
    # A few words may stand where a number was expected. A whole sentence must not win a vote.
    words = answer or _extract(trace, form._replace(words=True))[0]
    return words if answer or (words and len(words.split()) <= 4) else None


@lru_cache(2**16)
def equivalent_answers(one: str, other: str) -> bool:
    """Whether two answers mean the same. Those that cannot be compared do not."""
    try:
        return one == other or same_answer(one, other)
    except Undecided:
        return False


def answer_key(trace: Trace) -> str:
    """The same for samples that give the same answer, and empty for one that gives none."""
    answer = read_answer(trace) or trace.extra.get("extracted_answer")
    return digest(canonical(answer)) if isinstance(answer, str) and answer else ""


def _grade(trace: Trace, grader: str) -> Trace:
    form = _form(trace, grader)
    answer, alternative = (None, None) if trace.cut_off else _extract(trace, form)
    try:
        correct: bool | None = _judge(trace, answer, form.grader)
        if alternative and _judge(trace, alternative, form.grader) != correct:
            raise Undecided(f"ambiguous final answer: {answer} or {alternative}")
        reason = "no final answer" if answer is None else f"{'matches' if correct else 'differs from'} the reference"
    except Undecided as undecided:
        correct, reason = None, str(undecided)
    return replace(trace, correct=correct, grade_reason=reason, extra=trace.extra | {"extracted_answer": answer})


def _form(trace: Trace, grader: str) -> _Form:
    reference = final_reference(trace.answer or "")
    if grader == "auto":
        grader = "choice" if trace.choices or re.fullmatch("[A-E]", reference) else "math"
    return _Form(grader, is_words(reference))


def _extract(trace: Trace, form: _Form) -> tuple[str | None, str | None]:
    """The answer, and another if the reply can be read in two ways."""
    reply = without_end_tokens(trace.reply or "")
    choices = (trace.choices or tuple(ascii_uppercase[:10])) if form.grader == "choice" else ()
    found = find_answer(answer_lead(trace.prefill) + reply, choices=choices)
    # An answer in words has no number to find it by.
    if (form.words or form.grader != "math") and (found is None or (form.words and found.text[0].isdigit())):
        if opening := _YES_OR_NO.match(reply):
            return opening[1], None
        for start, end in sentences(reply)[-1:]:
            sentence = reply[start:end].strip("*.! ")
            if form.grader != "choice" or sentence.casefold() in map(str.casefold, trace.choices):
                return sentence, None
    return (found.text, found.alternative) if found else (None, None)


def _judge(trace: Trace, answer: str | None, grader: str) -> bool:
    reference = final_reference(trace.answer or "")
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


def _option(trace: Trace, answer: str) -> str | None:
    options = zip(ascii_uppercase, trace.choices, strict=False)
    return next((letter for letter, choice in options if equivalent_answers(choice, answer)), None)


def _letter(text: str) -> str | None:
    bare = re.sub(r"\\(?:text|math)[a-z]*|[{}$*]", "", text).strip()
    match = re.match(r"(?:option |choice )?\(?([A-Z])(?:$|\)|[.:](?:\s|$))", bare, re.I)
    return match[1].upper() if match else None
