"""What a list of references means: answers that are each accepted, or the parts of one answer."""

import re
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from string import ascii_uppercase
from typing import Any

from probekit.data.choices import options_in
from probekit.data.rows import fold

_ACCEPTED = ("possibleanswers", "acceptedanswers", "goldenanswers", "references")  # columns, by folded name
_ASKS_FOR_EACH = re.compile(r"\b(?:list|name|give|find|select|choose) (?:all|both|every)\b", re.I)
_ASKS_FOR_SEVERAL = re.compile(r"=|\b(?:both|roots|solutions|values|zeroe?s|coordinates|respectively|solve)\b", re.I)
_ASKS_FOR_A_DATE = re.compile(r"\bwhen\b|\b(?:what|which) year\b", re.I)


def are_parts(texts: Sequence[str], cell: Any, column: str, question: str) -> bool:
    """Words are accepted answers, and numbers or formulas are parts, unless the column or the question says not."""
    if fold(column) in _ACCEPTED or len(set(map(_value, texts))) == 1:
        return False
    if set(texts) <= set(ascii_uppercase[: len(options_in(question))]) or _ASKS_FOR_EACH.search(question):
        return not any(first.lower() in second.lower() and first.isalpha() for first, second in _pairs(texts))
    if any(re.search(r"[^\W\d]{3}", re.sub(r"\\[a-z]+", "", text)) for text in texts):
        return False
    are_numbers = isinstance(cell, list) and not any(isinstance(each, str) for each in cell)
    return bool(_ASKS_FOR_SEVERAL.search(question) or (are_numbers and not _ASKS_FOR_A_DATE.search(question)))


def letters_in(answer: str, options: int) -> list[str]:
    """Those of a reference such as ACD or "A, C and D", or else nothing."""
    letters = list(re.sub(r"\band\b|[\s,;&()\[\]]", "", answer))
    is_a_set = len(set(letters)) == len(letters) > 1 and set(letters) <= set(ascii_uppercase[:options])
    return letters if is_a_set else []


def _pairs(texts: Sequence[str]) -> list[tuple[str, str]]:
    return [(first, second) for first in texts for second in texts if first != second]


def _value(text: str) -> Fraction | str:
    """The same for 0.5, 1/2, \\frac{1}{2} and 50%."""
    plain = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", re.sub(r"[\s$]|(?<=\d),(?=\d{3})|^\w ?=", "", text))
    if re.fullmatch(r"[-+\d./]{1,40}(?:\\?%)?", plain):
        with suppress(ValueError, ZeroDivisionError):
            return Fraction(plain.rstrip("\\%")) / (100 if plain.endswith("%") else 1)
    return plain
