"""What a question asks for. With the reply, this is all that the search for an answer knows."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from string import ascii_uppercase

from probekit.data.grading.languages import ascii_marks
from probekit.data.grading.units import Unit, unit_of
from probekit.data.grading.values import plain_text
from probekit.data.grading.words import FUNCTION_WORDS, sentences, words_of
from probekit.data.references import MAX_PROSE

YEAR = re.compile(r"\b(?:1\d{3}|20\d\d)\b")
_KINDS = {  # the first that fits
    "number": re.compile(r"\bhow (?:many|much|long|far|high|tall|old|fast)\b|\b(?:which|what) (?:number|value)", re.I),
    "order": re.compile(
        r"^(?!.*\bwh).*\b(?:(?:sort|arrange|order|rank) (?:the|these)\b|(?:alphabetical|\w+ing) order)", re.I
    ),
    "date": re.compile(r"^\W*(?:\w+: )?when\b(?!.*, wh)|\b(?:what|which) (?:year|date)", re.I),
    "person": re.compile(
        r"^\W*(?:\w+: )?who|\bwho (?:is|was)\b|\bwhom?\W*$|\b(?:which|what) (?:\w+ ){0,2}"
        r"(?:president|author|writer|novelist|poet|artist|painter|composer|singer|actor|actress|scientist|player)\b",
        re.I,
    ),
    "name": re.compile(r"^\W*(?:\w+:? )?(?:which|where)\b|, which\b.*\?|\bname\b|\bcalled\b", re.I),
}
_ASKED_UNIT = re.compile(
    r"\b(?:in(?: units? of)?|[Hh]ow many(?: more)?|nearest) +(?=([^,?\n]{1,60}))| \((?=([^()]{2,20})\))"
)
_TYPESET_LETTER = re.compile(r"\\(?:text|math)\w* ?\{ ?\(?([A-J])\)(?:\\ |[ ~]){0,9}\}(?:\\ |[ ~]){0,9}")
_BETWEEN_OPTIONS = re.compile(r"\\q?quad\b|\\\\(?=\s|$)|(?<!\\)\$")


@dataclass(frozen=True)
class Question:
    text: str
    options: tuple[str, ...]

    @cached_property
    def asking(self) -> str:
        """The sentence that asks, without any passage before it or instruction after it."""
        found = [self.text[low:high] for low, high in sentences(self.text, *self._ending)]
        return next((each for each in reversed(found) if each.endswith("?")), " ".join(found[-2:]))

    @property
    def _ending(self) -> tuple[int, int]:
        return max(0, len(self.text) - MAX_PROSE), len(self.text)

    @cached_property
    def kind(self) -> str:
        """One of `_KINDS`, or empty."""
        return next((kind for kind, cue in _KINDS.items() if cue.search(self.asking)), "")

    @cached_property
    def is_fact(self) -> bool:
        """As opposed to a problem to work out: it has no formula, and no number but a year."""
        is_problem = any(each.isdecimal() or each in "$\\=" for each in YEAR.sub("", self.text))
        is_story = self.kind == "number" and sentences(self.text, *self._ending)[0][1] < self.text.find(self.asking)
        return len(self.text.split()) > 2 and not is_problem and not is_story

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(word.key for word in words_of(self.text))

    @cached_property
    def offered(self) -> frozenset[str]:
        """The words of the alternatives in "Which is larger, New York or Rome?"."""
        words, found = words_of(self.asking), set[str]()
        for link in (index for index, word in enumerate(words) if word.key == "or"):
            for side in (words[:link][::-1], words[link + 1 :]):
                side = [word for word in side if word.key not in FUNCTION_WORDS]
                count = next((index for index, word in enumerate(side) if not word.capital), len(side))
                found |= {word.key for word in side[: count or 1]}
        return frozenset(found)

    @cached_property
    def echoes(self) -> frozenset[str]:
        """The words that tell nothing when a reply says them."""
        return frozenset(word.key for word in words_of(self.asking)) - self.offered | FUNCTION_WORDS

    @cached_property
    def topic(self) -> frozenset[str]:
        """What it asks about."""
        return self.echoes - FUNCTION_WORDS

    def has_first_word(self, text: str) -> bool:
        """Whether a value is one that it gives."""
        return all(word.key in self.keys for word in words_of(text)[:1])

    @cached_property
    def unit(self) -> str:
        """That in which it wants its answer, as in "..., in joules?" and "How many hours ...?"."""
        rest = self.text[max(0, self.text.rfind(self.asking)) :]
        for match in reversed(list(_ASKED_UNIT.finditer(rest))):
            words = plain_text(match[1] or match[2]).split()[:5]
            for count in range(len(words), 0, -1):
                text = " ".join(words[:count]).rstrip(".)")
                if words[count - 1] != "in" and unit_of(text):
                    return text
        return ""

    @cached_property
    def units(self) -> list[Unit]:
        """All that it names. A letter counts only after a number."""
        words = words_of(self.text)
        named = (
            self.text[word.start : word.end].lstrip("0123456789.")
            for before, word in pairwise(words)
            if len(word.key) > 2 or before.key[0].isdecimal()
        )
        return list(filter(None, map(unit_of, {self.unit, *named})))


@lru_cache(2**10)
def read_question(text: str, choices: tuple[str, ...] = ()) -> Question:
    return Question(ascii_marks(text[-2000:]), tuple(map(ascii_marks, choices or _options_in(text))))


def _options_in(question: str) -> tuple[str, ...]:
    """Those that a question spells out, as in "(A) 3 (B) 4", or as contests typeset that in LaTeX."""
    question, typeset = _TYPESET_LETTER.subn(r" (\1) ", question[-4000:])
    if typeset:
        question = _BETWEEN_OPTIONS.sub("", question)
    marks: list[re.Match[str]] = []
    for mark in re.finditer(r"(?:^|(?<=\s)|(?<=\\\]))\(?([A-J])[).:]\s", question):
        if mark[1] == "A":
            marks = []
        if mark[1] == ascii_uppercase[len(marks)]:
            marks.append(mark)
    ends = [mark.start() for mark in marks[1:]] + [None]
    texts = (mark.string[mark.end() : end].strip().partition("\n")[0] for mark, end in zip(marks, ends, strict=False))
    return tuple(text.rstrip(" ,;") for text in texts) if len(marks) > 1 else ()
