"""The words of a text, in the form in which they are compared."""

import re
import unicodedata
from dataclasses import dataclass

from probekit.grading.languages import UNSPACED
from probekit.grading.values import NUMBER_WORDS


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
MONTHS = frozenset(_MONTHS)
_SHORT_MONTHS = {month[:3]: month for month in _MONTHS} | {"sept": "september"}
_ARTICLES = word_set("a an the")
COPULAS = word_set("is are was were be been s ist est es é è это")
FUNCTION_WORDS = COPULAS | word_set(
    "of in on at by to from for with as and or but than that which who whose where when it its this these those he she "
    "they his her their we you has have had do does did will would can could should must also only both during since "
    "between about around approximately probably likely certainly definitely actually indeed clearly simply just so "
    "therefore thus hence answer correct think believe say m ve d called named known found located made played written "
    "sung won born built held set native yes sure well course because then first originally currently"
)
NEGATIONS = word_set("not t never neither nor cannot except unlike rather instead nicht kein keine pas não non не ni")
YEAR = re.compile(r"1\d{3}|20\d\d")
_TOKEN = re.compile(
    rf"[{UNSPACED}]|\d+(?:[.,]\d+)+|(?:(?![{UNSPACED}])[^\W_]|[\u0300-\u036f\u0900-\u0dff])+(?:\+\+|#)?"
)
_PRONOUN = re.compile(r"[Ii](?:'| (?:think|believe|am|would|do|don|was|have|can|cannot|guess|know|mean|say)\b)")
_ISO_DATE = re.compile(r"\b(\d{4})-(0[1-9]|1[0-2])-([0-3]\d)\b")
_INITIALS = re.compile(r"\b(?:[A-Za-z]\. ?)+[A-Za-z](?:\.|$)")  # U.S.


@dataclass(frozen=True)
class Word:
    key: str
    start: int
    end: int
    capital: bool
    gap: str  # the punctuation before it, and any article


def _key(word: str) -> str:
    """Without letter case, Latin accents or a plural's s. Numbers and ordinals become digits."""
    word = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", word.casefold()))
    word = re.sub(r"(?<=\d)(?:st|nd|rd|th)$|(?<=\d),(?=\d{3})", "", NUMBER_WORDS.get(word, word))
    word = _SHORT_MONTHS.get(word) or unicodedata.normalize("NFC", word)
    word = re.sub("(?<=..)(?:입니다|이다|이에요|예요|은|는)$", "", word)  # Korean joins these to a name
    return word if word in FUNCTION_WORDS else re.sub(r"(?<=[a-z]{2}[a-hj-rtv-z])s$", "", word)


def without_initials(text: str) -> str:
    """Without the dots of A. A. Milne and Dec. 14, which end no sentence, and with 1776-07-04 in words."""

    def joined(dots: re.Match[str]) -> str:
        goes_on = dots[2].casefold() not in FUNCTION_WORDS | _ARTICLES | {"i", "no", "wait"} or dots[2].islower()
        return f"{re.sub('[. ]', '', dots[1])} " if goes_on else dots[0]

    text = re.sub(rf"(?i)\b({'|'.join(_SHORT_MONTHS)})\. (?=\d)", r"\1 ", text)
    text = _ISO_DATE.sub(lambda date: f"{int(date[3])} {_MONTHS[int(date[2]) - 1].title()} {date[1]}", text)
    return re.sub(r"\b((?:[A-Z]\. ?){1,5}+)(?=([A-Za-z]+))", joined, text)


def words_of(text: str) -> list[Word]:
    words, end = list[Word](), 0
    text = _INITIALS.sub(lambda dots: re.sub("[. ]", "", dots[0]).ljust(len(dots[0])), text)
    text = re.sub(r"(?<=\w)&(?=\w)|(?<= )&(?= )", " ", text)
    for match in _TOKEN.finditer(text):
        is_letter = match[0] == "A" and words and not text[end : match.start()].strip()  # vitamin A
        if match[0].casefold() not in _ARTICLES or is_letter:
            gap = re.sub(r'[\s*_`"]', "", text[end : match.start()])
            key = "we" if _PRONOUN.match(text, match.start()) else _key(match[0])  # not the I of Edward I
            words.append(Word(key, *match.span(), match[0][0].isupper(), gap))
            end = match.end()
    return words


def keys(text: str) -> list[str]:
    """The words of a phrase as they are compared. A date's are in one order."""
    found = [word.key for word in words_of(text)] or [text.strip().casefold()]
    is_date = not MONTHS.isdisjoint(found) and all(key in MONTHS or key.isdigit() or key == "of" for key in found)
    return sorted(key for key in found if key != "of") if is_date else found


def same_phrase(one: str, other: str) -> bool:
    ours, theirs = ([key for key in keys(text) if key != "and"] for text in (one, other))
    return ours == theirs or ("".join(ours) == "".join(theirs) and "".join(ours).isalpha())
