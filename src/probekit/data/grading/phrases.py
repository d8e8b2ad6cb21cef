"""Comparing answers in words. The same words are right and plainly other ones wrong; the rest is undecided."""

import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from itertools import dropwhile

from probekit.data.grading.questions import Question
from probekit.data.grading.values import is_words
from probekit.data.grading.verifier import Undecided
from probekit.data.grading.words import FUNCTION_WORDS, LEAD_INS, NEGATIONS, keys, word_set, words_of

_TITLES = word_set("president sir dame dr mr mrs ms king queen prince princess lord lady pope general emperor")
_FEATURES = word_set("lake river ocean sea island desert mountain mount planet")  # before or after a name
_LINK = re.compile(r",? \(?(?:and/or|or|and) |[,;] | ?/ ?")
_ASKS_FOR_ONE = re.compile(r"\b(?:what|which|who)(?: \w+)? (?:is|was|has)\b", re.I)
_MATHEMATICS = re.compile(r"[\\^=<>]|\s[-+]\s|(?<!\w)-\d")
_HAS_A_NAME = re.compile(r"(?<!\{)\\infty|\\(?:emptyset|varnothing|mathbb)")  # "no solution", "all real numbers"


def same_phrase(reference: str, answer: str, question: Question) -> bool:
    ours, theirs = keys(reference), keys(answer)
    if _MATHEMATICS.search(reference) or _MATHEMATICS.search(answer):
        if reference.casefold().replace(" ", "") == answer.casefold().replace(" ", ""):
            return True
        if set(ours) & set(theirs) or (_MATHEMATICS.search(reference) and _MATHEMATICS.search(answer)):
            raise Undecided("words and mathematics are mixed")
        if _HAS_A_NAME.search(reference + answer):
            raise Undecided("the answer may describe the reference in other words")
        return False
    is_given = len(ours) > 2 and reference.islower() and question.keys.issuperset(ours + theirs)
    if is_given or (question.kind == "order" and ours[1:]):  # a list, in which every word counts
        return ours == theirs if "," in reference + answer else reference.lower().split() == answer.lower().split()
    wanted, new = _content(reference, question, ours), _content(answer, question, ours)
    is_respelt = any(_letters(one) == _letters(other) != "" for one, other in ((reference, answer), (ours, theirs)))
    if (ours and ours == theirs) or is_respelt or (wanted and wanted == new and "than" not in ours):
        return " or " in reference or " or " not in answer
    is_denied = NEGATIONS.isdisjoint(ours) != NEGATIONS.isdisjoint(theirs)
    if is_denied and set(wanted) - NEGATIONS == set(new) - NEGATIONS:
        return False
    listed = _same_list(reference, answer, question)
    if listed is not None:
        return listed
    if not is_denied and _is_short_form(reference, answer, question):
        return True
    if _are_related(wanted or ours, new or theirs, reference, answer):
        raise Undecided("the answer's words match only in part")
    is_term = len(ours) <= 2 and is_words(reference) and not _is_name(answer) and ";" not in answer
    if (is_term and len(new) > 4 and not is_denied) or "century" in theirs:
        raise Undecided("the answer may describe the reference in other words")
    return False


def _letters(text: Iterable[str]) -> str:
    """Without spaces, hyphens and dots, if there is nothing else."""
    joined = "".join(each for each in text if each not in " -.").casefold()
    return joined if joined.isalpha() else ""


def _is_name(text: str) -> bool:
    return all(word.capital for word in words_of(text) if word.key not in FUNCTION_WORDS)


def _content(text: str, question: Question, reference: list[str]) -> list[str]:
    """Its words, without those that only restate the question. A name keeps all of its own."""
    dropped = FUNCTION_WORDS - LEAD_INS.intersection(reference)
    found = [word.key.lower() for word in words_of(text) if word.key not in dropped]
    keeps_all = (len(found) <= 3 and _is_name(text)) or question.echoes.issuperset(reference)
    return found if keeps_all else [key for key in found if key not in question.topic]


def listed_parts(text: str) -> list[str]:
    return [part for part in _LINK.split(text) if keys(part)]


def _same_list(reference: str, answer: str, question: Question) -> bool | None:
    """None unless one of them is plainly a list of short items."""
    words = reference.split()
    if len(words) > 3 and sorted(words) == words and all(map(str.isalpha, words)) and reference.islower():
        return False if FUNCTION_WORDS.isdisjoint(words) else None  # sorted words
    ours, theirs = ([tuple(keys(part)) for part in listed_parts(text)] for text in (reference, answer))
    if max(map(len, [*ours, *theirs]), default=9) > 4 or {"more", "less", "so", "fewer"} & set(keys(answer)[-1:]):
        return None
    if len(ours) == 1 and ours[0] in theirs and len(set(theirs)) > 1:  # "Paris, France" is no hedge
        is_one_of_many = _ASKS_FOR_ONE.search(question.asking) and (len(theirs) > 2 or " and " in answer)
        return False if is_one_of_many or question.offered or "or " in answer or "/" in answer else None
    if len(ours) > 1 and set(ours) == set(theirs):
        return " or " in reference or " or " not in answer
    is_list = len(ours) > 2 and all(len(part) == 1 for part in ours) and " or " not in reference
    is_shuffled = len(words) > 2 and reference.islower() and sorted(words) == sorted(answer.split())
    return False if is_shuffled or (is_list and (len(theirs) > 1 or reference.islower())) else None


def _is_short_form(reference: str, answer: str, question: Question) -> bool:
    """Whether they differ only by a title, a first or a middle name, or what goes on after the answer."""
    ours, theirs = keys(reference), keys(answer)
    short, long = sorted((list(dropwhile(_TITLES.__contains__, side)) for side in (ours, theirs)), key=len)
    if not short or listed_parts(answer)[1:]:
        return False
    has_feature = answer.istitle() and len(long) == len(short) + 1 and bool((set(long) - set(short)) & _FEATURES)
    if (has_feature and set(short) < set(long)) or (short == long and short in (ours, theirs)):
        return True
    is_person = question.kind == "person" and not reference.islower()
    if is_person and short[-1] == long[-1] and len(long) <= 3 and FUNCTION_WORDS.isdisjoint(long):
        if len(short) == 1:
            return short[0].isalpha() and len(short[0]) > 3
        return short[0] == long[0] and (len(short) == 2 or min(short[1], long[1]) == max(short[1], long[1])[0])
    following = theirs[len(ours)] if theirs[: len(ours)] == ours and theirs[len(ours) :] else ""
    if following == "of":
        return is_person and len(ours) > 1
    return following in FUNCTION_WORDS - {"'s"} and answer[0].islower()


def _are_related(ours: list[str], theirs: list[str], reference: str, answer: str) -> bool:
    """Whether one may be another way to say the other: by shared words or stems, a spelling or initials."""
    one, other = "".join(ours), "".join(theirs)
    if (one + other).isalpha() and SequenceMatcher(None, one[:100], other[:100]).ratio() >= 0.88:
        return True
    for joined, words in ((one, theirs), (other, ours), (other, keys(reference))):
        initials = "".join(key[0] for key in words)
        if 1 < len(joined) < 5 and words[1:] and (joined.startswith(initials) or initials.startswith(joined)):
            return True
    only_ours, only_theirs = ([key for key in a if not _is_among(key, b)] for a, b in ((ours, theirs), (theirs, ours)))
    if len(only_ours) == len(ours):
        return False
    # "Pacific Ocean" and "Indian Ocean", or "Henry VII" and "Henry VIII", are two of a kind. "Dave" may be "David".
    are_numbered = all(any(map(str.isdecimal, side)) for side in (only_ours, only_theirs))
    is_swap = len(only_ours) == len(only_theirs) == 1 and len(ours) == len(theirs) <= 3
    is_nickname = (
        is_swap and only_ours == ours[:1] and only_ours[0][0] == only_theirs[0][0] and ours[-1] not in _FEATURES
    )
    return not (are_numbered or (is_swap and _is_name(reference) and _is_name(answer) and not is_nickname))


def _is_among(key: str, others: Sequence[str]) -> bool:
    return any(key[:6] == other[:6] for other in others)


def places(reference: str, text: str, start: int, end: int) -> list[tuple[int, int]]:
    """Where this stretch of the text has the reference's words."""
    wanted = keys(reference)
    words = [word for word in words_of(text, start, end) if word.key not in ("a", "an", "the", "and")]
    spoken = [word.key.lower() for word in words]
    starts = (index for index, key in enumerate(spoken) if wanted and key == wanted[0])
    return [(words[i].start, words[i + len(wanted) - 1].end) for i in starts if spoken[i : i + len(wanted)] == wanted]
