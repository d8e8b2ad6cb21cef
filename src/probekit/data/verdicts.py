"""Reading a label or a tagged passage from a model's reply. What is unclear gives None, and never a guess."""

import re
from collections.abc import Mapping

_MARKUP = re.compile(r"\\(?:text|math)[a-z]*|[*`\"'$#\[\]()]")
_KEYS = r"answer|category|choice|connector|difficulty|label|rating|recovered|score|verdict|winner|word|problem"


def read_label(reply: str | None, labels: Mapping[str, str]) -> str | None:
    """The label of the word that the reply settles on. `labels` gives each lower-case word or phrase its label.

    The last boxed word wins, then the last after a key such as `Verdict:`, then one that opens a line by itself.
    """
    text = _MARKUP.sub("", (reply or "").lower()).replace("_", " ")
    words = "|".join(sorted(map(re.escape, labels), key=len, reverse=True))
    # Not one of a list, as when the prompt's "easy, medium or hard" is repeated.
    word = rf"({words})(?![\w-])(?![ \t]*(?:[,/|][ \t]*|or |, or |to )(?:{words})\b)"
    ends = r"(?=[ \t]*(?:[.:;!]|- |$))"
    boxed = rf"\\boxed[{{\s]+{word}"
    keyed = rf"\b(?:{_KEYS})(?:[ \t]*:\s*|[ \t]+is:?\s+(?=(?:{words})(?:{ends}|,| because\b)))(?:an? )?{word}"
    for marked in (boxed, keyed):
        if found := list(re.finditer(marked, text, re.MULTILINE)):
            rest = text[found[-1].end() :].partition("\n")[0]
            echoed = len({labels[each[1]] for each in found}) > 1 and re.match(r"\s*if\b", rest)
            return None if echoed else labels[found[-1][1]]
    opening = rf"^[ \t>-]*{word}(?:{ends}|(?<=yes),|(?<=no),)"
    alone = {labels[each] for each in re.findall(opening, text, re.MULTILINE)}
    return alone.pop() if len(alone) == 1 else None


def read_tagged(reply: str | None, tag: str) -> str | None:
    """The text between the last pair of these tags."""
    before, closed, _ = (reply or "").rpartition(f"</{tag}>")
    _, opened, inside = before.rpartition(f"<{tag}>")
    return (inside.strip() or None) if opened and closed else None
