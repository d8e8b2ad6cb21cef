"""The grader that goes by rules."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

from probekit.core.digests import digest
from probekit.data.choices import options_in
from probekit.data.references import MAX_PROSE, final_reference, is_missing
from probekit.data.rows import fold
from probekit.data.traces import Trace
from probekit.grading.answers import (
    answer_lead,
    cleaned_reply,
    find_answer,
    marked_text,
    own_turn,
)
from probekit.grading.claims import asks_a_fact, claim, counted, name_in
from probekit.grading.equality import canonical, is_phrase, plain_text, same_answer
from probekit.grading.grader import NO_ANSWER, Grader, Verdict
from probekit.grading.languages import ascii_marks, is_foreign, number_readings
from probekit.grading.letters import letter_of, mentions_options, opening_letter, options_named, stated_letter
from probekit.grading.phrases import gives
from probekit.grading.verifier import Undecided
from probekit.grading.words import YEAR, without_initials

_TRUTH = {"yes": True, "true": True, "no": False, "false": False}
_YES_OR_NO = re.compile(r"\W*(yes|no|(?:true|false)(?=\s*(?:[^\w\s]|$)))\b", re.I)
_YES_OR_NO_QUESTION = re.compile(
    r"(?:^|[.?!:,\n])\s*(?:is|are|was|were|do|does|did|can|could|will|would|should|has|have)\b[^.?!]*\?|yes or no", re.I
)
_ASKS_HOW_MANY = re.compile(r"\bhow (?:many|much|long|far|high|tall)\b", re.I)
_ASKS_WHEN = re.compile(r"^\W*(?:\w+: )?when (?:did|was|were|is|does|do|will)\b|\b(?:what|which) year", re.I)


class _Form(NamedTuple):
    """All that extraction learns of the reference, so that its value cannot sway a vote."""

    grader: str
    words: bool  # a name, a date or a phrase, and not mathematics
    yes_or_no: bool


class _Reading(NamedTuple):
    answer: str | None
    sentence: str = ""  # that an answer in words was taken from
    alternatives: tuple[str, ...] = ()  # equally likely
    unlikely: str | None = None  # another way to read its number


@dataclass(frozen=True)
class RuleGrader(Grader):
    name: str = "auto"  # one of GRADERS
    tolerance: float | None = None

    @property
    def identity(self) -> str:  # type: ignore[override]
        return digest(self.name, self.tolerance, _source_digest())

    def answer(self, trace: Trace) -> str | None:
        return read_answer(trace, self.name)

    def verdicts(self, finished: Sequence[Trace]) -> list[Verdict]:
        return [_grade(trace, self.name) for trace in finished]


@cache
def _source_digest() -> str:
    """Of the code that decides a label, so that no change to it can leave old labels standing."""
    package = Path(__file__).parents[1]
    files = sorted([*package.glob("grading/*.py"), *package.glob("data/*.py")])
    return digest(*(file.read_bytes() for file in files), *map(version, ("math-verify", "sympy", "pint")))


def read_answer(trace: Trace, grader: str = "auto") -> str | None:
    """The answer that is graded, as it is shown and voted on: a choice is named by its letter."""
    if trace.cut_off:
        return None
    form, reply = _form(trace, grader), trace.reply or ""
    answer = _extract(trace, form).answer
    if form.grader == "choice":
        return answer and (letter_of(answer) or next(iter(_options(trace, answer)), answer))
    # With no reference to give the answer's form, the question may.
    yes_or_no = not trace.answer and "\\boxed" not in reply and _YES_OR_NO_QUESTION.search(trace.question[-300:])
    if yes_or_no and (opening := _YES_OR_NO.match(reply)):
        return opening[1]
    if answer is None and (opening := _YES_OR_NO.match(reply)):
        return opening[1]
    # A few words may stand where a number was expected. A whole sentence must not win a vote.
    reading = _Reading(answer) if answer else _extract(trace, form._replace(words=True))
    shown = reading.sentence if trace.answer and not answer else reading.answer
    return shown if answer or (shown and len(shown.split()) <= 4) else None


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


def _grade(trace: Trace, grader: str) -> Verdict:
    form = _form(trace, grader)
    reading = _Reading(None) if trace.cut_off else _extract(trace, form)
    answer = reading.answer
    try:
        correct: bool | None = _judge(trace, reading, form)
        for other in reading.alternatives:
            if _judge(trace, _Reading(other), form) != correct:
                raise Undecided(f"ambiguous final answer: {answer} or {other}")
        if not correct and reading.unlikely and _judge(trace, _Reading(reading.unlikely), form):
            raise Undecided(f"ambiguous final answer: {answer} or {reading.unlikely}")
        reason = NO_ANSWER if answer is None else f"{'matches' if correct else 'differs from'} the reference"
    except Undecided as undecided:
        correct, reason = None, str(undecided)
    return Verdict(correct, reason, answer)


def _form(trace: Trace, grader: str) -> _Form:
    reference, *others = [final_reference(each) for each in trace.accepted] or [""]
    if grader == "auto":
        is_letter = re.fullmatch(r"[A-E]|\([A-J]\)", reference) and not others
        lettered = re.fullmatch("[F-J]", reference) and len(options_in(trace.question)) > ascii_uppercase.index(
            reference
        )
        grader = "choice" if trace.choices or is_letter or lettered else "math"
    is_year = YEAR.fullmatch(reference) and _asks_when(trace.question[:400]) and "\\boxed" not in (trace.reply or "")
    is_named = not re.match(r"[-$\d\\(]", plain_text(reference)) and any(map(is_phrase, others[:20]))
    return _Form(grader, bool(is_year or is_named or is_phrase(reference)), reference.lower().rstrip(".") in _TRUTH)


def _asks_when(question: str) -> bool:
    return bool(_ASKS_WHEN.search(question)) or (asks_a_fact(question) and not _ASKS_HOW_MANY.search(question))


def _choices(trace: Trace) -> tuple[str, ...]:
    return trace.choices or options_in(trace.question)


def _options(trace: Trace, answer: str) -> list[str]:
    return options_named(answer, _choices(trace), trace.question)


def _reply(trace: Trace, form: _Form) -> str:
    reply = own_turn(trace.reply or "", trace.question, form.words or form.grader == "choice")
    return cleaned_reply(reply)


def _extract(trace: Trace, form: _Form) -> _Reading:
    reply = _reply(trace, form)
    text, question = answer_lead(trace.prefill) + reply, ascii_marks(trace.question[-2000:])
    choices = (_choices(trace) or tuple(ascii_uppercase[:10])) if form.grader == "choice" else ()
    found = find_answer(text, choices=choices, question=question)
    if choices and not (found and letter_of(found.text) and found.is_marked):
        marked = marked_text(text)
        if not marked and (letter := stated_letter(reply, len(choices))):
            return _Reading(letter)
        if not marked and (letter := opening_letter(reply, len(choices))):
            return _Reading(letter, alternatives=(found.text,) if found and letter_of(found.text) else ())
        if not (found and letter_of(found.text)):
            sentence = marked or claim(reply, question.partition("\n\nA) ")[0])
            if len(named := _options(trace, sentence) if sentence else []) == 1:
                return _Reading(named[0])
    elif form.words or (form.grader == "exact" and found is None):
        if form.words:
            text, reply = without_initials(text), without_initials(reply)
        marked = marked_text(text)
        if form.yes_or_no and (opening := _YES_OR_NO.match(marked or reply)):
            return _Reading(opening[1], opening[1])
        sentence = marked or claim(reply, question)
        name = sentence if form.grader == "exact" else name_in(plain_text(sentence), question)
        return _Reading(name or None, sentence)
    is_recalled = form.grader == "math" and not (found and found.is_marked) and asks_a_fact(question)
    if is_recalled and not is_foreign(reply[-MAX_PROSE:]) and (number := counted(reply, question)):
        return _Reading(number_readings(number, reply)[0])
    if found is None:
        return _Reading(None)
    context = f"{question[-300:]} {reply[-MAX_PROSE:]}"
    if form.grader == "exact":
        return _Reading(found.text, alternatives=found.alternatives)
    answer, unlikely = number_readings(found.text, context)
    return _Reading(answer, "", tuple(number_readings(each, context)[0] for each in found.alternatives), unlikely)


def _judge(trace: Trace, reading: _Reading, form: _Form) -> bool:
    references = [final_reference(each) for each in trace.accepted if not is_missing(each)]
    answer, reply = reading.answer, _reply(trace, form)
    if why := trace.why_cut_off:
        raise Undecided(why)
    if not any(references):
        raise Undecided("no reference answer")
    if references[0].casefold() in ("none", "null", "na") and not re.search(r"[^\W\d]", answer or ""):
        raise Undecided(f"the reference {references[0]!r} may stand for a missing one")
    if form.grader == "choice":
        return _judge_choice(trace, answer, references[0], reply)
    if form.grader == "exact":
        return any(
            (answer or "").casefold().split() == each.casefold().removesuffix(".").split() for each in references
        )
    if answer and re.fullmatch(r"\(?[A-J]\)?", reading.sentence or answer) and answer not in references:
        options = dict(zip(ascii_uppercase, _choices(trace), strict=False))
        if option := options.get(answer.strip("()")):
            return _judge(trace, _Reading(option, option), form)
        if form.words or any(fold(name).startswith(("incorrectanswer", "distractor")) for name in trace.extra):
            raise Undecided("the answer is a letter, but the options are not known")
    if form.yes_or_no and answer:
        if answer.lower() not in _TRUTH:
            raise Undecided("the reply says neither yes nor no")
        return _TRUTH[answer.lower()] == _TRUTH[references[0].lower().rstrip(".")]
    if form.words:
        sentence, question = plain_text(reading.sentence or answer or ""), ascii_marks(trace.question[-2000:])
        return bool(answer) and gives(sentence, reply, question, list(map(plain_text, references)))
    return _judge_value(trace, answer, references, reply)


def _judge_value(trace: Trace, answer: str | None, references: list[str], reply: str) -> bool:
    if answer and plain_text(marked_text(reply) or reply) in map(plain_text, references):
        return True  # word for word, as in "2 and 3"
    phrases = [plain_text(each) for each in references[1:] if is_phrase(each)]
    values, doubts = [references[0], *(each for each in references[1:] if not is_phrase(each))], list[Undecided]()
    together = [", ".join(values)] if values[1:] and ", " in (answer or "") else []
    for reference in [*values, *together] if answer else ():
        try:
            if same_answer(number_readings(reference, "")[0], answer or ""):
                return True
        except Undecided as undecided:
            doubts.append(undecided)
    if phrases and gives(plain_text(marked_text(reply) or claim(reply, trace.question)), "", trace.question, phrases):
        return True
    if len(doubts) >= len(values):
        raise doubts[0]
    if not re.search(r"[\d\\]", answer or "") and reply.strip() and is_foreign(reply[-MAX_PROSE:]):
        raise Undecided("no number could be read in this language")
    return False


def _judge_choice(trace: Trace, answer: str | None, reference: str, reply: str) -> bool:
    if (right := letter_of(reference)) is None:
        raise Undecided("unparsable reference: not a choice's letter")
    if answer and (named := [letter] if (letter := letter_of(answer)) else _options(trace, answer)):
        return right in named
    if answer and not _choices(trace):
        raise Undecided("the answer is no letter, and the options are not known")
    if answer and re.fullmatch("[1-9]", answer) and all(map(is_phrase, _choices(trace))):
        raise Undecided("the answer is a number, where the options have letters")
    if "\\boxed" not in reply and mentions_options(reply, _choices(trace) or "ABCDE"):
        raise Undecided("the reply names options, but no clear choice")
    return False
