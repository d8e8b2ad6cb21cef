"""Messages are written with flags. For a caller in Python, they are respelled with keywords."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from probekit.core.vocabulary import SIGNALS

SWITCHES: set[str] = set()  # the options that take no value
CHOICES: dict[str, set[str]] = {}  # by keyword; every option enters itself here
in_shell = False

_UNLISTED = {*SIGNALS, "auto", "cpu", "cuda", "judge", "none"}  # values of options that take others too
_NUMBER = r"-?\d+(?:\.\d+)?(?:e-?\d+)?"
_PIECE = re.compile(
    r"`probekit (?P<command>[a-z]+)`"
    r"|(?P<tick>`)?(?<![^\s(`])--(?P<flag>[a-z][a-z-]*)(?![\w=/-]|\.\w)(?(tick)(?P<rest>[^`\n]*)`)"
    # These stay as they are: code, an indented example, and a quotation, which may have been cut short.
    r"""|`[^`\n]*`|^ .*|(?<!\w)(?P<quote>['"])(?:\\.|(?!(?P=quote)).)*(?P=quote)?""",
    re.MULTILINE,
)
_WORD = re.compile(r" ([\w./-]*\w)(?=[,.;:)]?(?:[\s`]|$))")


@contextmanager
def shell_spelling() -> Iterator[None]:
    """For the whole process, since a server's threads write messages too."""
    global in_shell
    before, in_shell = in_shell, True
    try:
        yield
    finally:
        in_shell = before


def spelled(message: str) -> str:
    """`--stop think` becomes `stop="think"`. Put the user's own text in quotes, and a shell command in backticks."""
    if in_shell:
        return message
    pieces, place = [], 0
    while found := _PIECE.search(message, place):
        text, end, name = found[0], found.end(), (found["flag"] or "").replace("-", "_")
        if found["command"]:
            text = f"`probekit.{found['command']}`"
        elif name in CHOICES:
            values, after = _values(name, message, found.end("flag"))
            if not found["tick"] or after == found.end("rest"):
                value = f"[{', '.join(values)}]" if values[1:] else "".join(values)
                text, end = f"`{name}{'=' * bool(value)}{value}`", max(end, after)
        pieces += [message[place : found.start()], text]
        place = end
    return "".join(pieces) + message[place:]


def _values(name: str, message: str, place: int) -> tuple[list[str], int]:
    """The choices, numbers and paths that follow a flag, as Python writes them, and where they end."""
    if name in SWITCHES:
        return ["True"], place
    values = []
    while word := _WORD.match(message, place):
        is_number = re.fullmatch(_NUMBER, word[1])
        if not (is_number or word[1] in (CHOICES[name] or _UNLISTED) or "/" in word[1]):
            break
        values.append(word[1] if is_number else f'"{word[1]}"')
        place = word.end()
    return values, place
