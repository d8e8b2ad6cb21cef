"""Multiple choice: which options an answer names, by their letters or by what they say."""

import re
from dataclasses import replace
from string import ascii_uppercase

from probekit.data.choices import letters_of
from probekit.data.grading.equality import Comparison
from probekit.data.grading.mentions import MOST_UNLISTED
from probekit.data.grading.phrases import listed_parts
from probekit.data.grading.values import plain_text
from probekit.data.grading.verifier import Undecided

_LABELLED = re.compile(r"(?:\(([A-Z])\)|([A-Z])[).:]) ?(?=\S)(.*)")  # B) neon


def letters_named(answer: str, options: tuple[str, ...]) -> list[str]:
    """By letter alone."""
    text, count = plain_text(answer), len(options) or MOST_UNLISTED
    if letters := letters_of(text, count):
        return letters
    labelled = [_LABELLED.fullmatch(part) for part in listed_parts(text)]
    found = {match[1] or match[2] for match in labelled if match} if labelled and labelled[0] else set()
    return sorted(found) if found <= set(ascii_uppercase[:count]) else []


def options_named(answer: str, comparison: Comparison) -> list[str]:
    """In order. Raises `Undecided` if one answer fits several."""
    options, text = dict(zip(ascii_uppercase, comparison.question.options, strict=False)), plain_text(answer)
    exact = [
        letter
        for letter, option in options.items()
        if text == plain_text(option) or text.lower() in (f"{letter}{mark} {option}".lower() for mark in ").")
    ]
    if exact and text not in options:
        return exact[:1]
    if letters := letters_named(answer, comparison.question.options):
        return letters
    for each in (replace(comparison, rounds=False), comparison):
        equal = [letter for letter, option in options.items() if each.is_sure(option, answer)]
        if equal[1:]:
            raise Undecided("the answer fits several options")
        if equal:
            return equal
    parts = listed_parts(text)
    named = [options_named(part, comparison) for part in parts] if 1 < len(parts) <= len(options) else []
    return sorted({letter for each in named for letter in each}) if all(named) else []
