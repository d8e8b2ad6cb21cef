"""The words and sentences of a text, in the form in which they are compared."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

from probekit.data.grading.languages import FULL_STOPS, UNSPACED
from probekit.data.references import MATH, MAX_PROSE, Span, trim


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def _listed(words: str) -> list[str]:
    return words.split()


MONTHS = _listed("january february march april may june july august september october november december")
NUMBER_WORDS = dict(
    zip(
        _listed(
            "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
            "seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety"
        ),
        [*range(20), *range(20, 100, 10)],
        strict=True,
    )
)
_ORDINALS = _listed("first second third fourth fifth sixth seventh eighth ninth tenth")
_ROMAN = _listed("i ii iii iv v vi vii viii ix x xi xii xiii xiv xv xvi")
_SPELLINGS = (
    {month[:3]: month for month in MONTHS}
    | {word: str(number) for word, number in NUMBER_WORDS.items()}
    | {word: str(number) for number, word in enumerate(_ORDINALS, 1)}
    | {word: str(number) for number, word in enumerate(_ROMAN, 1) if word not in ("i", "v", "x", "xi")}
    | {"sept": "september", "&": "and", "mt": "mount", "st": "saint", "bce": "bc"}
)
ARTICLES = word_set("a an the")
COPULAS = word_set("is are was were be been 's called named ist est es é è это")
# These only lead up to an answer, unless the reference has them too, as "Native Americans" and "golf course" do.
LEAD_INS = word_set(
    "answer correct think believe say known found located made played written sung won born built held set native "
    "sure well course wait label verdict conclusion"
)
FUNCTION_WORDS = (ARTICLES | COPULAS | LEAD_INS) | word_set(
    "of in on at by to from for with as and or but than that which who whose where when it its this these those he she "
    "they his her their we you has have had do does did will would can could should must also only both during since "
    "between about around approximately probably likely certainly definitely actually indeed clearly simply just so "
    "therefore thus hence 'm 've 'd 'll either yes because then originally currently there maybe perhaps possibly my "
    "your our whereas"
)
NEGATIONS = word_set(
    "not 't never neither nor cannot except unlike rather instead doubt unlikely formerly mistaken "
    "nicht kein keine pas não non не ni 不 非"
)
_ABBREVIATIONS = word_set("Mr Mrs Ms Dr St Mt Jr Prof vs approx sq") | {each[:3].title() for each in MONTHS} - {"May"}
_TOKEN = re.compile(
    rf"[{UNSPACED}&]|\d+(?:[.,]\d+)+|(?:[A-Z]\. ?)+[A-Z](?=\.|$)|(?:[a-z]\.)+[a-z]\b"
    rf"|(?:(?![{UNSPACED}])[^\W_]|[\u0300-\u036f\u0900-\u0dff])+(?:\+\+|#)?"
)
_PRONOUN = re.compile(r"[Ii](?:'| (?:think|believe|am|would|do|don|was|have|can|cannot|guess|know|mean|say|doubt)\b)")
_SENTENCE_END = re.compile(
    rf"(?<!\b[ap]\.m)[.!?][*\"']*(?=\s|$|[{UNSPACED}])|[{FULL_STOPS}]|\n|</answer>|\\\](?= +[A-Z][a-z])"
)


class Word(NamedTuple):
    key: str
    start: int
    end: int
    capital: bool
    gap: str  # the punctuation before it


@lru_cache(2**16)
def _key(word: str) -> str:
    """Without letter case, Latin accents or a plural's s. Numbers and ordinals become digits."""
    letters = (each for each in unicodedata.normalize("NFKD", word.casefold()) if not "\u0300" <= each <= "\u036f")
    word = unicodedata.normalize("NFC", "".join(letters))
    if word[:1].isdecimal():
        return word[:-2] if word[:-2].isdecimal() and word[-2:] in ("st", "nd", "rd", "th") else word.replace(",", "")
    word = word.replace(".", "").replace(" ", "")
    for particle in ("입니다", "이다", "이에요", "예요", "은", "는"):  # Korean joins these to a name
        word = word.removesuffix(particle) if len(word) > len(particle) + 1 else word
    is_plural = len(word) > 3 and word[-1] == "s" and word[-2] not in "isu"
    return _SPELLINGS.get(word) or (word[:-1] if is_plural and word not in FUNCTION_WORDS else word)


def words_of(text: str, start: int = 0, end: int | None = None) -> list[Word]:
    words = list[Word]()
    for match in _TOKEN.finditer(text, start, len(text) if end is None else end):
        gap = text[words[-1].end if words else start : match.start()]
        key = "we" if _PRONOUN.match(text, match.start()) else _key(match[0])  # not the I of Edward I
        if match[0] == "A" and words and gap == " ":  # vitamin A
            key = "A"
        if words and gap == "'" and key in ("s", "t", "m", "d", "ve", "ll"):  # not the D of vitamin D
            key = f"'{key}"
        if key:
            words.append(Word(key, *match.span(), match[0][0].isupper(), gap.strip(' \n*_`"')))
    return words


def keys(text: str) -> list[str]:
    """The words of a phrase as they are compared."""
    found = [word.key for word in words_of(text)]
    return [key.lower() for key in found if key not in ARTICLES and key != "and"] or found


def sentence_end(text: str, start: int) -> Span:
    """Where the mark that closes this sentence stands. A formula is never split, nor "Dr. J. Smith"."""
    limit = min(len(text), start + MAX_PROSE)
    formulas = [match.span() for match in MATH.finditer(text, start, limit)]
    for mark in _SENTENCE_END.finditer(text, start, limit):
        is_within = any(low < mark.end() < high for low, high in formulas)
        if not is_within and not (mark[0] == "." and _is_abbreviation(text, mark.start())):
            return mark.span()
    return limit, limit


def _is_abbreviation(text: str, dot: int) -> bool:
    *_, earlier, word = ["", "", *text[max(0, dot - 12) : dot].replace(".", " ").split()]
    following = text[dot + 2 : dot + 20].partition(" ")[0].rstrip(",.:")
    if len(word) == 1 and word.isupper() and not earlier[-1:].isdecimal():  # an initial, unlike the J of 138 J
        opens = len(following) > 1 and following.lower() in FUNCTION_WORDS | {"no", "wait", "option", "question"}
        return text[dot + 1 : dot + 2] == " " and following[:1].isalpha() and not opens
    return word in _ABBREVIATIONS


def sentences(text: str, start: int, end: int) -> list[Span]:
    """Those that begin in this stretch and say something, each with its closing mark."""
    found = []
    while start < min(end, len(text)):
        stop = sentence_end(text, start)[1]
        span = trim(text, start, stop, "")
        if span and text[slice(*span)].strip(".!?*#-_`$\\ "):
            found.append(span)
        start = stop
    return found
