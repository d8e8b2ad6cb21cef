"""Matching a found answer with a trace's references."""

from functools import partial
from string import ascii_uppercase

from probekit.data.grading.answers import Answer
from probekit.data.grading.equality import Comparison, any_of
from probekit.data.grading.languages import in_english, is_foreign
from probekit.data.grading.letters import letters_named, options_named
from probekit.data.grading.phrases import listed_parts, places
from probekit.data.grading.questions import read_question
from probekit.data.grading.values import Number, Several, Words, is_words, parse, plain_text
from probekit.data.grading.verifier import Undecided
from probekit.data.grading.words import NEGATIONS, keys, word_set
from probekit.data.records import fold
from probekit.data.references import MAX_PROSE, final_reference, is_missing
from probekit.data.traces import Trace

_FEW = 12  # references that can cast doubt. A long list of aliases shares a word with almost anything
_DIRECTIONS = word_set("north south east west upward downward increase decrease profit gain loss")


def _references(trace: Trace) -> list[str]:
    """The accepted answers. Sentences may be joined by semicolons, and a name may have a gloss in brackets."""
    found = []
    for reference in (final_reference(each) for each in trace.accepted if not is_missing(each)):
        parts = [part.strip() for part in reference.split(";")]
        found.append(reference)
        if parts[1:] and any(len(part.split()) > 1 and isinstance(parse(part), Words | bool) for part in parts):
            found[-1:] = parts
        elif reference.endswith(")") and len(found) == 1 and is_words(reference):
            found.append(reference.partition(" (")[0])
    return [each for each in dict.fromkeys(found) if not is_missing(each)]


class Matcher:
    """Making one, and each method, raises `Undecided` where there can be no sure label."""

    def __init__(self, trace: Trace, grader: str, tolerance: float | None) -> None:
        self.trace, self.grader, self.references = trace, grader, _references(trace)
        if not self.references:
            raise Undecided("no reference answer")
        self.question = read_question(trace.question, tuple(trace.choices))
        self.wants_a_number = isinstance(parse(self.references[0]), Number)
        unit = plain_text(str(trace.extra.get("unit") or ""))
        if "10^" in unit and self.wants_a_number:
            self.references.append(f"{self.references[0]} \\times {unit}")
        self.comparison = Comparison(self.question, tolerance, unit)
        self.letters = self._right_letters()

    def _right_letters(self) -> list[str]:
        """If it is graded as multiple choice."""
        reference = plain_text(self.references[0])
        letters = letters_named(reference, self.question.options)
        if self.grader == "choice" and not letters:
            raise Undecided("unparsable reference: not a choice's letter")
        is_letter = [reference.strip("()")] == letters and (reference in "ABCDE" or "(" in reference)
        is_choice = self.question.options or (is_letter and not self.references[1:])
        return letters if self.grader == "choice" or (self.grader == "auto" and is_choice) else []

    def is_right(self, found: Answer) -> bool:
        statement = found.reply[slice(*found.statement)]
        if self.grader == "exact":
            said = [each.casefold().split() for each in (found.text, statement)]
            return any(each.casefold().removesuffix(".").split() in said for each in self.references)
        if is_words(found.text):
            self._require_no_zero(statement)
        if not self.letters and (self._is_a_reference(found.reply) or (not found.rivals and self._is_quoted(found))):
            return True
        correct = self._matches(found.text)
        for other in (*found.rivals, *(() if correct else found.unlikely)):
            if self._matches(other) != correct:
                raise Undecided(f"ambiguous final answer: {found.text} or {other}")
        directions = [_DIRECTIONS.intersection(keys(each)) for each in (self.references[0], statement)]
        if correct and self.wants_a_number and all(directions) and directions[0].isdisjoint(directions[1]):
            raise Undecided("the number is right, but its direction may not be")
        if not correct:
            (self._require_another_option if self.letters else self._require_another_answer)(found)
        return correct

    def is_right_whole(self, reply: str) -> bool:
        """What seems to give no answer may be the very one, as "Let It Be" and "I don't know" can be."""
        if self._is_a_reference(reply):
            return True
        self._require_no_zero(reply[-MAX_PROSE:])
        is_phrase = self.grader != "exact" and not self.letters and is_words(self.references[0])
        if is_phrase and 0 < len(reply.strip()) < MAX_PROSE and is_words(reply) and self._matches(reply):
            raise Undecided("the reply names an accepted answer, but may not give it as its own")
        return False

    def _require_no_zero(self, said: str) -> None:
        if self.references == ["0"] and not {"no", "none", "nothing", "nobody"}.isdisjoint(keys(said)):
            raise Undecided("the reply may say zero in other words")

    def _is_a_reference(self, text: str) -> bool:
        """Word for word."""
        options = dict(zip(ascii_uppercase, self.question.options, strict=False))
        accepted = (
            [options.get(each, "") for each in self.letters]
            if len(self.letters) == 1
            else [*self.references, *self.trace.accepted[:1]]
        )
        return len(text) < MAX_PROSE and plain_text(text) in {*map(plain_text, accepted)} - {""}

    def _is_quoted(self, found: Answer) -> bool:
        """Whether the answer is part of a reference that its sentence gives whole."""
        if self._is_a_reference(found.reply[slice(*found.statement)]):
            return True
        phrases = [each for each in self.references if is_words(each) and not set(each) & set("\\^=+")]
        spans = [span for each in phrases for span in places(each, found.reply, *found.statement)]
        is_plain = self.question.kind != "order" and " or " not in found.text
        return is_plain and any(start <= found.start and found.end <= end for start, end in spans)

    def _matches(self, answer: str) -> bool:
        options, comparison = self.question.options, self.comparison
        if self.letters:
            chosen = options_named(answer, comparison)
            if not chosen and not options:
                raise Undecided("the answer is no letter, and the options are not known")
            return chosen == self.letters and not (chosen[1:] and " or " in answer)
        references = [in_english(each, "")[0] for each in self.references]
        if references[0].casefold() in ("none", "null", "na") and isinstance(parse(answer), Number):
            raise Undecided(f"the reference {references[0]!r} may stand for a missing one")
        letters = letters_named(answer, options) if options or (len(answer) == 1 and answer.isupper()) else []
        if letters and options:
            answer = " or ".join(options[ascii_uppercase.index(letter)] for letter in letters)
        elif letters and self._has_unknown_options():
            raise Undecided("the answer is a letter, but the options are not known")
        parts = (
            listed_parts(plain_text(answer)) if references[1:] and isinstance(parse(answer), Words | Several) else []
        )
        if 1 < len(parts) <= _FEW and all(any(comparison.is_sure(each, part) for each in references) for part in parts):
            return True
        if self.question.kind == "person" and keys(answer)[1:]:  # "Adams" beside "John Adams" is not any Adams
            surnames = [keys(each)[-1:] for each in references if keys(each)[1:]]
            references = [each for each in references if keys(each) not in surnames]
        checks = (comparison.same if index < _FEW else comparison.is_sure for index in range(len(references)))
        return any_of(partial(check, each, answer) for check, each in zip(checks, references, strict=True))

    def _has_unknown_options(self) -> bool:
        is_phrase = is_words(self.references[0]) and len(self.references[0]) > 2
        return is_phrase or any(fold(name).startswith(("incorrectanswer", "distractor")) for name in self.trace.extra)

    def _require_another_option(self, found: Answer) -> None:
        """An answer that is no option may be the right one, in other words."""
        if options_named(found.text, self.comparison):
            return
        right = self.question.options[ascii_uppercase.index(self.letters[0])]
        is_numbered = (len(found.text) == 1 and found.text.isdecimal()) or keys(found.text)[1:] == ["option"]
        if is_numbered and is_words(right):
            raise Undecided("the answer is a number, where the options have letters")
        is_named = is_words(found.text) and any(_is_named(each, found) for each in (right, *self.letters))
        if self.comparison.same(right, found.text) or is_named:
            raise Undecided("the reply names options, but no clear choice")

    def _require_another_answer(self, found: Answer) -> None:
        """An answer that does not match is not called wrong if the search may have missed the real one."""
        if is_words(found.text) and self.wants_a_number and is_foreign(found.reply[-MAX_PROSE:]):
            raise Undecided("no number could be read in this language")
        is_list = listed_parts(found.text)[1:] and (is_words(found.text) or not is_words(self.references[0]))
        if is_list or not NEGATIONS.isdisjoint(keys(found.text)) or self.question.kind == "order":
            return  # a hedge, a denial or a list was read whole
        is_truth = [isinstance(parse(each), bool) for each in (self.references[0], found.text)]
        if is_truth == [True, False] and not found.is_marked and found.reply[slice(*found.statement)] != found.text:
            raise Undecided("the reply says neither yes nor no")
        for each in self.references[:_FEW]:
            is_echo = is_words(found.text) and self.question.keys.issuperset(keys(each))
            if (is_words(each) or is_words(found.text)) and not is_echo and _is_named(each, found):
                raise Undecided("the reply names an accepted answer, but not where it answers")


def _is_named(reference: str, found: Answer) -> bool:
    """Near the answer, and not in a denial."""
    reply = found.reply
    start, end = found.statement if found.is_marked else (max(0, found.start - MAX_PROSE), found.end + 2 * MAX_PROSE)
    before = (keys(reply[max(0, low - 12) : low])[-2:] for low, _ in places(reference, reply, start, end))
    return any(map(NEGATIONS.isdisjoint, before))
