"""The grader that goes by rules: find the answer, compare it, and give no label where that is not sure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from string import ascii_uppercase

from probekit.core.digests import digest
from probekit.data.choices import letters_of
from probekit.data.references import MAX_PROSE, final_reference, is_missing
from probekit.data.rows import fold
from probekit.data.traces import Trace
from probekit.grading.answers import Answer, answer_lead, find_answer
from probekit.grading.equality import Comparison, any_of, canonical
from probekit.grading.grader import NO_ANSWER, Grader, Verdict
from probekit.grading.languages import is_foreign, number_readings
from probekit.grading.letters import MOST_UNLISTED, letters_in
from probekit.grading.phrases import listed_parts, places
from probekit.grading.questions import Question, read_question
from probekit.grading.values import Date, Number, Several, Words, parse, plain_text
from probekit.grading.verifier import Undecided
from probekit.grading.words import NEGATIONS, keys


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
        return [self._verdict(trace) for trace in finished]

    def _verdict(self, trace: Trace) -> Verdict:
        found = _found(trace)
        shown = found.text if found else None
        try:
            marking = _Marking(trace, self)
            correct = marking.is_right(found) if found else False
        except Undecided as undecided:
            return Verdict(None, str(undecided), shown)
        if not correct and (found is None or marking.lacks_a_number(found)):
            return Verdict(False, NO_ANSWER, shown)
        return Verdict(correct, f"{'matches' if correct else 'differs from'} the reference", shown)


@cache
def _source_digest() -> str:
    """Of the code that decides a label, so that no change to it can leave old labels standing."""
    package = Path(__file__).parents[1]
    files = sorted([*package.glob("grading/*.py"), *package.glob("data/*.py")])
    return digest(*(file.read_bytes() for file in files), *map(version, ("math-verify", "sympy", "pint")))


def _found(trace: Trace) -> Answer | None:
    reply = answer_lead(trace.prefill) + (trace.reply or "")
    return None if trace.cut_off else find_answer(reply, choices=trace.choices, question=trace.question)


def read_answer(trace: Trace, grader: str = "auto") -> str | None:
    """The answer that is graded, as it is shown and voted on: a choice is named by its letter."""
    found, question = _found(trace), read_question(trace.question, tuple(trace.choices))
    if found is None or not question.options or grader in ("math", "exact"):
        return found.text if found else None
    try:
        letters = _chosen(found.text, Comparison(question))
    except Undecided:
        return found.text
    return (" or " if " or " in found.text else ", ").join(letters) or found.text


@lru_cache(2**16)
def equivalent_answers(one: str, other: str) -> bool:
    """Whether two answers mean the same, whichever is taken as the reference. Those that cannot be compared do not."""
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


def _chosen(answer: str, comparison: Comparison) -> list[str]:
    """The letters of the options that an answer names, by letter or by what they say."""
    options = dict(zip(ascii_uppercase, comparison.question.options, strict=False))
    text = plain_text(answer)
    exact = [letter for letter, option in options.items() if plain_text(option) == text]
    if letters := (letters_in(text, len(options)) if len(text) == 1 or not exact else []) or exact[:1]:
        return letters
    for each in (replace(comparison, rounds=False), comparison):
        if equal := [letter for letter, option in options.items() if _is_sure(each, option, answer)]:
            if equal[1:]:
                raise Undecided("the answer fits several options")
            return equal
    parts = listed_parts(text)
    named = [_chosen(part, comparison) for part in parts] if 1 < len(parts) <= len(options) else []
    return sorted({letter for each in named for letter in each}) if all(named) else []


def _is_sure(comparison: Comparison, option: str, answer: str) -> bool:
    try:
        return comparison.same(option, answer)
    except Undecided:
        return False


def _references(trace: Trace) -> list[str]:
    """The accepted answers. Sentences may be joined by semicolons, and a name may have a gloss in brackets."""
    found = [final_reference(each) for each in trace.accepted if not is_missing(each)]
    for reference in found[:]:
        parts = [part.strip() for part in reference.split(";")]
        if parts[1:] and any(len(part.split()) > 2 and isinstance(parse(part), Words | bool) for part in parts):
            found[found.index(reference) : found.index(reference) + 1] = parts
        elif reference.endswith(")") and reference == found[0] and isinstance(parse(reference), Words):
            found.append(reference.partition(" (")[0])
    return [each for each in dict.fromkeys(found) if not is_missing(each)]


class _Marking:
    """One trace's references, and how an answer is held against them."""

    def __init__(self, trace: Trace, grader: RuleGrader) -> None:
        self.trace, self.grader, self.references = trace, grader.name, _references(trace)
        if not self.references:
            raise Undecided("no reference answer")
        self.question: Question = read_question(trace.question, tuple(trace.choices))
        unit = trace.extra.get("unit")
        self.comparison = Comparison(self.question, grader.tolerance, plain_text(unit) if isinstance(unit, str) else "")
        if isinstance(unit, str) and "10^" in unit and isinstance(parse(self.references[0]), Number):
            self.references.append(f"{self.references[0]} \\times {unit.replace('$', ' ').strip()}")
        self.letters = self._right_letters()

    def _right_letters(self) -> list[str]:
        """If it is graded as multiple choice."""
        reference, count = plain_text(self.references[0]), len(self.question.options)
        letters = letters_of(reference, count or MOST_UNLISTED) or (letters_in(reference, count) if count else [])
        if self.grader == "choice" and not letters:
            raise Undecided("unparsable reference: not a choice's letter")
        is_letter = reference.strip("()") in letters and (reference in "ABCDE" or "(" in reference)
        is_choice = self.grader == "auto" and (count or (is_letter and len(self.references) == 1))
        return letters if is_choice or self.grader == "choice" else []

    def lacks_a_number(self, found: Answer) -> bool:
        is_words = isinstance(parse(found.text), Words) and not found.is_marked and not self.letters
        return is_words and isinstance(parse(self.references[0]), Number)

    def is_right(self, found: Answer) -> bool:
        statement = found.reply[slice(*found.statement)]
        if self.grader == "exact":
            said = [each.casefold().split() for each in (found.text, statement)]
            return any(each.casefold().removesuffix(".").split() in said for each in self.references)
        if not self.letters and self._is_quoted(found):
            return True
        correct = self._matches(found.text)
        for other in (*found.rivals, *(() if correct else found.unlikely)):
            if self._matches(other) != correct:
                raise Undecided(f"ambiguous final answer: {found.text} or {other}")
        if not correct:
            self._require_plainly_wrong(found)
        return correct

    def _is_quoted(self, found: Answer) -> bool:
        """Whether the answer is part of a reference that its sentence gives word for word."""
        statement = plain_text(found.reply[slice(*found.statement)])
        if found.rivals or statement in map(plain_text, self.references):
            return not found.rivals
        phrases = (each for each in self.references if isinstance(parse(each), Words) and not set(each) & set("\\^=+"))
        spans = (span for each in phrases for span in places(each, found.reply, *found.statement))
        return (
            self.question.kind != "order"
            and " or " not in found.text
            and any(start <= found.start and found.end <= end for start, end in spans)
        )

    def _matches(self, answer: str) -> bool:
        options, same = self.question.options, self.comparison.same
        if self.letters:
            chosen = _chosen(answer, self.comparison)
            if not chosen and not options:
                raise Undecided("the answer is no letter, and the options are not known")
            return chosen == self.letters and not (chosen[1:] and " or " in answer)
        if self.references[0].casefold() in ("none", "null", "na") and isinstance(parse(answer), Number):
            raise Undecided(f"the reference {self.references[0]!r} may stand for a missing one")
        references = [number_readings(each, "")[0] for each in self.references]
        letters = letters_in(plain_text(answer), len(options)) if options or len(answer.strip("()")) == 1 else []
        if letters and options and plain_text(answer) not in references:
            answer = ", ".join(options[ascii_uppercase.index(letter)] for letter in letters)
        elif letters and answer.isupper() and self._has_unknown_options():
            raise Undecided("the answer is a letter, but the options are not known")
        parts = (
            listed_parts(plain_text(answer)) if references[1:] and isinstance(parse(answer), Words | Several) else []
        )
        if parts[1:] and all(
            any(_is_sure(self.comparison, each, part) for each in references[:50]) for part in parts[:20]
        ):
            return len(parts) <= 20  # each is accepted
        if self.question.kind == "person" and len(keys(answer)) > 1:  # "Adams" beside "John Adams" is not any Adams
            surnames = {keys(each)[-1] for each in references if keys(each)[1:]}
            references = [each for each in references if " ".join(keys(each)) not in surnames] or references
        # Long lists of aliases share words with almost anything.
        checks = [partial(same, each, answer) for each in references[:12]]
        return any_of([*checks, *(partial(_is_sure, self.comparison, each, answer) for each in references[12:])])

    def _has_unknown_options(self) -> bool:
        is_phrase = isinstance(parse(self.references[0]), Words) and len(self.references[0]) > 2
        return is_phrase or any(fold(name).startswith(("incorrectanswer", "distractor")) for name in self.trace.extra)

    def _require_plainly_wrong(self, found: Answer) -> None:
        """An answer that does not match is not called wrong if the search may have missed the real one."""
        reply, value = found.reply, parse(found.text)
        start, end = found.statement if found.is_marked else (max(0, len(reply) - 4 * MAX_PROSE), len(reply))
        if self.letters:
            chosen = _chosen(found.text, self.comparison)
            is_aside = chosen[1:] and not found.is_marked and found.end < found.statement[1] and len(found.text) > 9
            if chosen and not is_aside:
                return
            right = self.question.options[ascii_uppercase.index(self.letters[0])]
            if found.text.isdecimal() and len(found.text) == 1 and isinstance(parse(right), Words):
                raise Undecided("the answer is a number, where the options have letters")
            if not self.comparison.same(right, found.text) and not (
                isinstance(value, Words) and any(places(each, reply, start, end) for each in (right, *self.letters))
            ):
                return
            raise Undecided("the reply names options, but no clear choice")
        if (
            isinstance(value, Words)
            and isinstance(parse(self.references[0]), Number)
            and is_foreign(reply[-MAX_PROSE:])
        ):
            raise Undecided("no number could be read in this language")
        is_hedge = len(listed_parts(found.text)) > 1 or not NEGATIONS.isdisjoint(keys(found.text))
        for reference in self.references[:50] if not is_hedge and self.question.kind != "order" else ():
            is_sought = isinstance(parse(reference), Words) or isinstance(value, Words)
            is_given = self.question.keys.issuperset(keys(reference)) and isinstance(value, Words)
            elsewhere = (
                [each for each in places(reference, reply, start, end) if not _is_denied(reply, each[0])]
                if is_sought
                else []
            )
            if elsewhere and not is_given:
                raise Undecided("the reply names an accepted answer, but not where it answers")


def _is_denied(text: str, start: int) -> bool:
    return not NEGATIONS.isdisjoint(keys(text[max(0, start - 12) : start])[-2:])
