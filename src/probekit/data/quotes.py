"""Where a quotation is in a text. People who mark spans by quoting them seldom copy letter for letter."""

import re
from typing import Literal, NamedTuple

Span = tuple[int, int]


class Found(NamedTuple):
    spans: list[Span]  # none if it is not there
    how: Literal["exact", "repeated", "loose", "by_line", "absent"]


def find_quote(quote: str, text: str) -> Found:
    """As it is; else by its letters and digits, in any case; else line by line, if each line is there just once."""
    if spans := _exact(quote.strip(), text):
        return Found(spans, "exact" if len(spans) == 1 else "repeated")
    if spans := _loose(quote, text):
        return Found(spans, "loose")
    lines = [_exact(line.strip(), text) or _loose(line, text) for line in quote.splitlines() if re.search(r"\w", line)]
    if lines and all(len(each) == 1 for each in lines):
        return Found([span for (span,) in lines], "by_line")
    return Found([], "absent")


def trimmed(span: Span, text: str) -> Span:
    """Without the white space at its ends."""
    inside = text[span[0] : span[1]]
    start = span[0] + len(inside) - len(inside.lstrip())
    return start, start + len(inside.strip())


def _exact(quote: str, text: str) -> list[Span]:
    """Within longer words only if it is nowhere else."""
    spans = [match.span() for match in re.finditer(re.escape(quote), text)] if quote else []
    return _whole_words(spans, text) or spans


def _loose(quote: str, text: str) -> list[Span]:
    places = [place for place, character in enumerate(text) if character.isalnum()]
    wanted, letters = "".join(filter(str.isalnum, quote)), "".join(text[place] for place in places)
    matches = re.finditer(wanted, letters, re.IGNORECASE) if wanted else ()
    return _whole_words([(places[match.start()], places[match.end() - 1] + 1) for match in matches], text)


def _whole_words(spans: list[Span], text: str) -> list[Span]:
    def splits_a_word(place: int) -> bool:
        return 0 < place < len(text) and text[place - 1 : place + 1].isalnum()

    return [span for span in spans if not any(map(splits_a_word, span))]
