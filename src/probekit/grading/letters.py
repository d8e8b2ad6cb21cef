"""Multiple choice: which option an answer names, by its letter or by its text."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from probekit.grading.equality import is_phrase, plain_text, same_answer
from probekit.grading.phrases import gives
from probekit.grading.verifier import Undecided
from probekit.grading.words import keys

_OPENING = re.compile(r"[\s*]*\(?([A-Z])(?:\)|[.:](?=\s|$)|\*\*|[ \t]*(?=\n|$))")
_STATED = re.compile(
    r"\b(?:correct|right|best) (?:option|choice) is:? [*(]*([A-Z])\b"
    r"|\b([A-Z])[*)]* is (?:the )?(?:correct|right|best)\b(?! (?:that|in|about)\b)"
)


def letter_of(text: str) -> str | None:
    bare = re.sub(r"\\(?:text|math)[a-z]*|[{}$*]", "", text).strip()
    match = re.match(r"(?:option |choice )?\(?([A-Z])(?:$|\)|[.:](?:\s|$))", bare, re.I)
    return match[1].upper() if match else None


def stated_letter(reply: str, count: int) -> str | None:
    """The last that is called correct, or a lone one in lower case."""
    stated = [first or second for first, second in _STATED.findall(reply)] or re.findall(r"\A\W*([a-z])\W*\Z", reply)
    return next((each.upper() for each in reversed(stated) if each.upper() in ascii_uppercase[:count]), None)


def opening_letter(reply: str, count: int) -> str | None:
    """Of a reply that begins "B) ...", and does not go on through the other options."""
    letters = ascii_uppercase[:count]
    listed = set(re.findall(rf"(?:^|\s)\(?([{letters}])[).] ", reply[:2000]))
    return match[1] if (match := _OPENING.match(reply)) and match[1] in letters and listed <= {match[1]} else None


def options_named(answer: str, choices: Sequence[str], question: str = "") -> list[str]:
    """The letters of the options that the answer equals, or else of those that it gives within a sentence."""
    options, text = dict(zip(ascii_uppercase, map(plain_text, choices), strict=False)), plain_text(answer)
    exact = [letter for letter, option in options.items() if option == text]
    if equal := exact or [letter for letter, option in options.items() if _is_equal(option, answer)]:
        return equal
    stem = question.partition(choices[0])[0] if choices and choices[0] else question
    named = {letter: " ".join(keys(option)) for letter, option in options.items() if _gives(text, stem, option)}
    return [letter for letter, own in named.items() if not any(own != each and own in each for each in named.values())]


def mentions_options(reply: str, choices: Sequence[str]) -> bool:
    spoken = f" {' '.join(keys(reply[-2000:]))} "
    letters = re.search(rf"\b(?:[B-{ascii_uppercase[max(1, len(choices) - 1)]}]\b|A[).])", reply[-2000:])
    return bool(letters) or any(is_phrase(each) and f" {' '.join(keys(each))} " in spoken for each in choices)


def _is_equal(option: str, answer: str) -> bool:
    try:
        # Prose is never put to the symbolic verifier, which would take far too long over it.
        return is_phrase(option) == is_phrase(answer) and same_answer(option, answer)
    except Undecided:
        return False


def _gives(sentence: str, question: str, option: str) -> bool:
    try:
        is_in = " ".join(keys(option)) in " ".join(keys(sentence))
        return is_in and is_phrase(option) and gives(sentence, "", question, [option])
    except Undecided:
        return False
