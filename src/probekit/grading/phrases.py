"""Whether a sentence affirms an accepted answer in words, and does not merely name it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from probekit.grading.claims import main_clause, name_in
from probekit.grading.languages import UNSPACED
from probekit.grading.verifier import Undecided
from probekit.grading.words import (
    COPULAS,
    FUNCTION_WORDS,
    MONTHS,
    NEGATIONS,
    YEAR,
    Word,
    keys,
    same_phrase,
    without_initials,
    word_set,
    words_of,
)

_FEW = 6  # accepted answers; of a longer list, any word is part of one
_DENIALS = word_set("not t never no wrong incorrect false nicht")  # as in "Paris is not"
_COMPARISONS = word_set("than near beside outside versus vs like unless if whether")
_LEAD_INS = word_set("in on at by about around approximately")  # of an accepted date or number
_DIRECTIONS = word_set("north south east west northern southern eastern western non anti ex half great")
_TITLES = word_set(
    "president sir dame dr mr mrs ms king queen prince princess lord lady pope saint st general emperor mount mt"
)
_FEATURES = word_set("lake river ocean sea island desert mountain")  # before or after a name
_UNSPACED_NEGATION = re.compile("不是|并非|並非|而非|ではな|ではあり|じゃな|ไม่ใช่")
_ASKS_WHO = re.compile(
    r"^\W*(?:\w+: )?who\b|\bwho (?:is|was)\b|\bwhom?\W*$|\b(?:which|what) (?:\w+ ){0,2}"
    r"(?:president|author|writer|novelist|poet|artist|painter|composer|singer|actor|actress|scientist|player)\b",
    re.I,
)
_DOUBTED = re.compile(r"\b(?:doubt|unlikely|no longer|no (?:evidence|proof|record)|used to be|formerly|mistaken)", re.I)


def gives(sentence: str, reply: str, question: str, accepted: Sequence[str]) -> bool:
    """Whether the sentence gives an accepted answer. Raises `Undecided` if one is named in some other way."""
    words, asked = words_of(sentence), keys(question)
    # Long lists of aliases take in words of the question itself.
    accepted = [*accepted[:1], *(each for each in accepted[1:] if not _places(keys(each), asked))]
    accepted += [each.partition(" (")[0] for each in accepted[:1] if each.endswith(")")]
    accepted = list(map(without_initials, accepted))
    if any(same_phrase(sentence, each) for each in accepted):
        return True
    spoken, forms = [word.key for word in words], [[word.key for word in words_of(each)] for each in accepted]
    forms += [form[1:] for form in forms if form[1:] and form[0] in _LEAD_INS and any(key[0].isdigit() for key in form)]
    places = [place for form in forms for place in _places(form, spoken)]
    places += [place for form in forms for place in _dates(form, spoken)]
    about_a_person = bool(_ASKS_WHO.search(question[:400]))
    any_first_name = about_a_person and all(len(form) == 1 for form in forms)
    reading = _Sentence(sentence, words, asked, {index for place in places for index in range(*place)}, any_first_name)
    verdicts = [reading.affirms(*place) for place in places]
    if True in verdicts:
        return True
    if None in verdicts:
        raise Undecided("the reply names an accepted answer, but may not give it as its own")
    if verdicts:
        return False
    if all(len(form) > 8 for form in forms):
        raise Undecided("unparsable reference")
    name = name_in(sentence, question)
    own = keys(name)
    new = [key for key in own if key not in asked and key not in FUNCTION_WORDS]
    if any(same_phrase(name, each) for each in accepted) and "," not in sentence:
        return True
    if about_a_person and new and any(own == form[-1:] and len(form) <= 3 and form[0] != "and" for form in forms):
        return True  # a surname
    main = forms if len(accepted) <= _FEW else forms[:1]
    if new and any(set(own) <= set(form) or (form[1:] and set(form) <= set(spoken)) for form in main):
        raise Undecided("the answer's words match the reference only in part")
    everything = [word.key for word in words_of(reply[:2000] + " " + reply[2000:][-2000:])]
    if any(_places(form, everything) and not _places(form, asked) for form in forms):
        raise Undecided("the reply names an accepted answer, but not where it answers")
    return False


def _places(form: list[str], spoken: list[str]) -> list[tuple[int, int]]:
    starts = (index for index, key in enumerate(spoken) if form and key == form[0])
    return [(start, start + len(form)) for start in starts if spoken[start : start + len(form)] == form]


def _dates(form: list[str], spoken: list[str]) -> list[tuple[int, int]]:
    """In any order, and with a day where the accepted answer has none."""
    if MONTHS.isdisjoint(form) or not any(map(str.isdigit, form)):
        return []
    spans = [(start, start + size) for start in range(len(spoken)) for size in {len(form), max(3, len(form))}]
    return [
        (start, end)
        for start, end in spans
        if end <= len(spoken) and {spoken[start], spoken[end - 1]} <= set(form) <= set(spoken[start:end])
    ]


@dataclass(frozen=True)
class _Sentence:
    text: str
    words: list[Word]
    asked: list[str]
    accepted: set[int]  # the places of the words of accepted answers
    any_first_name: bool  # may stand before them, since the references give a person's surname alone

    def affirms(self, start: int, end: int) -> bool | None:
        """Of the accepted answer that these words spell: False if it is denied, and None if that is unclear."""
        words = self.words
        if re.match(f"[{UNSPACED}]", words[start].key):
            near = self.text[max(0, words[start].start - 4) : words[end - 1].end + 4]
            joined = start > 0 and not words[start].gap and self._is_new(start - 1)  # 京都 within 東京都
            joined = joined and bool(re.match("(?![是为為在于於的叫即做了个])[\u3400-\u9fff]", words[start - 1].key))
            if _UNSPACED_NEGATION.search(near):
                return False
            return None if joined or re.search("或|还是|または", near) else True
        opening = max(i for i in range(start + 1) if not i or words[i].gap[:1] in (*",;:(",) or words[i].key == "but")
        before = [word.key for word in words[opening:start]]
        after = [word.key for word in words[end : end + 3]] if end < len(words) and words[end].gap[:1] != "," else []
        denied = NEGATIONS.intersection(before) - set(self.asked) and "only" not in before
        if denied or (
            after[:1] and re.match("(?:is|was|are|were|does|did|has|can)n?$|ist$", after[0]) and _DENIALS & {*after}
        ):
            return False
        beyond = start >= len(main_clause(self.text, words, set(self.asked)))
        relative = not _COMPARISONS.isdisjoint(before[-2:]) or (before[-1:] == ["of"] and _DIRECTIONS & {*before[-2:]})
        turns = re.search(r"\b(?:but|however|whereas)\b.*\b(?:is|was)\b", self.text[words[end - 1].end :])
        doubted = _DOUBTED.search(self.text, words[opening].start, words[start].start)
        if beyond or relative or turns or doubted or self._has_rival(start, end):
            return None
        if self._is_listed(start, end) or self._is_echo(start, end):
            return None
        return None if self._extends(start - 1, start, start) or self._extends(end, end - 1, end) else True

    def _is_new(self, index: int) -> bool:
        key = self.words[index].key if 0 <= index < len(self.words) else "of"
        return key not in FUNCTION_WORDS and key not in self.asked and index not in self.accepted

    def _has_rival(self, start: int, end: int) -> bool:
        """Whether another answer comes first: a new name as the subject, or an earlier year."""
        words = self.words
        if any(YEAR.fullmatch(word.key) for word in words[start:end]):
            return any(self._is_new(index) and YEAR.fullmatch(words[index].key) for index in range(start))
        subject = next((index for index, word in enumerate(words) if not word.capital), 0)
        is_verb = words[subject].key in COPULAS or words[subject].key.endswith("ed")
        return 0 < subject < start and is_verb and words[start].capital and all(map(self._is_new, range(subject)))

    def _is_listed(self, start: int, end: int) -> bool:
        """Whether it is one of several, as in "Paris or Lyon", and the others are not accepted."""
        words = self.words
        for link, other in ((start - 1, start - 2), (end, end + 1)):
            if 0 <= link < len(words) and self._is_new(other):
                alike = words[other].capital == words[start].capital and (words[start].capital or len(words) < 6)
                if words[link].key == "or" or (words[link].key == "and" and alike):
                    return True
        commas = sum(word.gap in (",", "/") and self._is_new(index) for index, word in enumerate(words))
        return "/" in {word.gap for word in words[start : end + 1]} - {word.gap for word in words[start + 1 : end]} or (
            commas > 1 and not any(word.key in FUNCTION_WORDS - {"and"} or word.key.isdigit() for word in words)
        )

    def _is_echo(self, start: int, end: int) -> bool:
        """A name from the question counts only as the subject, or as all that follows the verb."""
        if not _places([word.key for word in self.words[start:end]], self.asked):
            return False
        is_complement = self.words[start - 1].key in COPULAS and (end == len(self.words) or self.words[end].gap == ",")
        is_choice = start == 0 and ("or" in self.asked or not any(map(self._is_new, range(len(self.words)))))
        return not (is_choice or (start > 0 and is_complement))

    def _extends(self, outer: int, inner: int, later: int) -> bool:
        """Whether a neighbouring word makes another name of it, as in "Paris Hilton" or "north east"."""
        if not 0 <= outer < len(self.words) or self.words[later].gap not in ("", "-"):
            return False
        word, own = self.words[outer], self.words[inner]
        if word.key in _DIRECTIONS and outer not in self.accepted:
            return True
        is_title = (word.key in _TITLES and outer < inner) or (word.key in _FEATURES and word.capital)
        if not self._is_new(outer) or is_title or (own.key.isdigit() and not word.key.isdigit()):
            return False
        if self.any_first_name and outer < inner:
            return False
        if self.words[later].gap == "-" or (word.capital and (outer > 0 or own.capital)) or word.key.isdigit():
            return not (word.key.isdigit() and own.key in MONTHS)
        if own.capital and (inner > 0 or len(self.words) > 3):  # a name ends where its capitals do
            return False
        is_sentence = not FUNCTION_WORDS.isdisjoint(each.key for each in self.words)
        return not is_sentence if outer < inner else not word.key.endswith(("ed", "ing", "ly"))
