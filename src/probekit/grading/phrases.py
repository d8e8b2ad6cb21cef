"""Comparing answers in words. The same words are right and plainly other ones wrong; the rest is undecided."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import dropwhile
from os.path import commonprefix

from probekit.grading.questions import Question
from probekit.grading.verifier import Undecided
from probekit.grading.words import FUNCTION_WORDS, NEGATIONS, keys, word_set, words_of

_TITLES = word_set("president sir dame dr mr mrs ms king queen prince princess lord lady pope general emperor")
_FEATURES = word_set("lake river ocean sea island desert mountain mount planet")  # before or after a name
_LINK = re.compile(r",? \(?(?:and/or|or|and) |[,;] | ?/ ?")
_ASKS_FOR_ONE = re.compile(r"\b(?:what|which|who)(?: \w+)? (?:is|was|has)\b", re.I)
_MATHEMATICS = re.compile(r"[\\^=<>]|\s[-+]\s|(?<!\w)-\d")


def same_phrase(reference: str, answer: str, question: Question) -> bool:
    ours, theirs = keys(reference), keys(answer)
    if _MATHEMATICS.search(reference) or _MATHEMATICS.search(answer):
        if reference.casefold().replace(" ", "") == answer.casefold().replace(" ", ""):
            return True
        if set(ours) & set(theirs) or (_MATHEMATICS.search(reference) and _MATHEMATICS.search(answer)):
            raise Undecided("words and mathematics are mixed")
        return False
    is_list = len(ours) > 2 and reference.islower() and question.keys.issuperset(ours + theirs)
    if (question.kind == "order" and ours[1:]) or is_list:
        return reference.casefold().replace(",", " ").split() == answer.casefold().replace(",", " ").split() or (
            "," in reference + answer and ours == theirs
        )
    if ours and (ours == theirs or ("".join(ours) == "".join(theirs) and "".join(ours).isalpha())):
        return " or " in reference or " or " not in answer
    own, new = _content(reference, question), _content(answer, question)
    if own and own == new and " or " not in answer and "than" not in ours:
        return True
    is_denied = NEGATIONS.isdisjoint(ours) != NEGATIONS.isdisjoint(theirs)
    if is_denied and [key for key in own if key not in NEGATIONS] == [key for key in new if key not in NEGATIONS]:
        return False
    if (listed := _same_list(reference, answer, question)) is not None:
        return listed
    if not is_denied and _is_short_form(ours, theirs, answer, question):
        return True
    if len(ours) > 2 and sorted(ours) == ours and reference.islower() and FUNCTION_WORDS.isdisjoint(ours[1:-1]):
        return False  # a sorted list of words, of which a part is not enough
    if _are_related(own or ours, new or theirs, reference, answer):
        raise Undecided("the answer's words match only in part")
    return False


def _content(text: str, question: Question) -> list[str]:
    """Its words, without those that only restate the question. A name keeps all of its own."""
    words = [word for word in words_of(text) if word.key not in FUNCTION_WORDS]
    is_name = len(words) <= 3 and all(word.capital for word in words)
    return [word.key.lower() for word in words if is_name or word.key not in question.echoes]


def listed_parts(text: str) -> list[str]:
    return [part for part in _LINK.split(text) if keys(part)]


def _same_list(reference: str, answer: str, question: Question) -> bool | None:
    """None unless one of them is plainly a list of short items."""
    ours, theirs = ([tuple(keys(part)) for part in listed_parts(text)] for text in (reference, answer))
    if max(map(len, [*ours, *theirs]), default=9) > 4:
        return None
    if len(ours) == 1 and ours[0] in theirs and len(set(theirs)) > 1:
        if {"more", "less", "so", "fewer"} & {*theirs[-1]}:
            return None
        is_one = _ASKS_FOR_ONE.search(question.asking) or question.offered
        return (
            False
            if "or " in answer
            or "/" in answer
            or (is_one and (len(theirs) > 2 or " and " in answer or question.offered))
            else None
        )
    if len(ours) > 1 and set(ours) == set(theirs):
        return " or " in reference or " or " not in answer
    is_list = len(ours) > 2 and all(len(part) == 1 for part in ours) and " or " not in reference
    return False if is_list and (len(theirs) > 1 or reference.islower()) else None


def _is_short_form(ours: list[str], theirs: list[str], answer: str, question: Question) -> bool:
    """Whether they differ only by a title, a first or a middle name, or what goes on after the answer."""
    one, other = (list(dropwhile(_TITLES.__contains__, side)) for side in (ours, theirs))
    if one and (one == other and (one == ours or other == theirs)):
        return True
    if len(one) == len(other) + 1 or len(other) == len(one) + 1:
        extra = set(one) ^ set(other)
        if len(extra) == 1 and extra <= _FEATURES and answer.istitle():
            return True
    if question.kind == "person" and one and other and one[-1] == other[-1] and len(listed_parts(answer)) == 1:
        short, long = sorted((one, other), key=len)
        is_surname = len(short) == 1 and len(long) <= 3 and short[0].isalpha() and len(short[0]) > 3
        has_middle = len(long) == 3 and short[0] == long[0] and (len(short) == 2 or _is_initial(short[1:2], long[1:2]))
        if (is_surname or has_middle) and FUNCTION_WORDS.isdisjoint(long):
            return True
    rest = theirs[len(ours) :]
    goes_on = bool(rest) and rest[0] in FUNCTION_WORDS - {"or", "of", "s"} and "or" not in rest
    return goes_on and theirs[: len(ours)] == ours and answer[0].islower() and " and " not in answer


def _is_initial(one: Sequence[str], other: Sequence[str]) -> bool:
    return any(a == b[:1] or b == a[:1] for a in one for b in other)


def _are_related(ours: list[str], theirs: list[str], reference: str, answer: str) -> bool:
    """Whether one may be another way to say the other: by shared words or stems, a spelling or initials."""
    one, other = "".join(ours), "".join(theirs)
    if not any(map(str.isdecimal, one + other)) and SequenceMatcher(None, one[:100], other[:100]).ratio() >= 0.88:
        return True
    initials = ["".join(key[0] for key in side) for side in (ours, theirs)]
    if any(
        len(short) > 1 and len(long) > 1 and commonprefix([short, long]) in (short, long) and len(short) < 5
        for short, long in ((one, initials[1]), (other, initials[0]))
    ):
        return True
    only_ours, only_theirs = ([key for key in a if not _is_among(key, b)] for a, b in ((ours, theirs), (theirs, ours)))
    if len(only_ours) == len(ours):
        return False
    # "Pacific Ocean" and "Indian Ocean", or "Henry VII" and "Henry VIII", name two of a kind.
    are_numbered = all(any(map(str.isdecimal, side)) for side in (only_ours, only_theirs))
    are_names = all(
        word.capital for text in (reference, answer) for word in words_of(text) if word.key not in FUNCTION_WORDS
    )
    is_swap = len(only_ours) == len(only_theirs) == 1 and len(ours) == len(theirs) <= 3
    return not (are_numbered or (are_names and is_swap and not _is_initial(only_ours, only_theirs)))


def _is_among(key: str, others: Sequence[str]) -> bool:
    return any(key == other or len(commonprefix([key, other])) >= 6 for other in others)


def places(reference: str, text: str, start: int, end: int) -> list[tuple[int, int]]:
    """Where this stretch of the text has the reference's words."""
    wanted = keys(reference)
    words = [word for word in words_of(text, start, end) if word.key not in ("a", "an", "the", "and")]
    spoken = [word.key.lower() for word in words]
    starts = (index for index, key in enumerate(spoken) if wanted and key == wanted[0])
    return [(words[i].start, words[i + len(wanted) - 1].end) for i in starts if spoken[i : i + len(wanted)] == wanted]
