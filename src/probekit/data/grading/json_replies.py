"""The answer field of a reply that is written as JSON. The rest need not be valid, and often is not."""

import re

from probekit.data.references import Span

_NAMES = ("final[ _-]?answer", "answer", "(?:final|correct|selected)[ _-]?(?:result|choice|option)", "result|choice")
_FIELD = re.compile(
    rf"""[{{,]\s{{0,40}}["'](?:{"|".join(f"({name})" for name in _NAMES)})["']\s*:\s*"""
    r"""(?:"(?P<text>(?:[^"\\]|\\.){0,2000}+)"|'(?P<python>(?:[^'\\]|\\.){0,2000}+)'"""
    r"""|\[(?P<list>[^\[\]{}]{0,2000}+)\]|(?P<bare>[^\s,{}\[\]"']{1,100}+))""",
    re.I | re.S,
)
# A model that writes \frac or \boxed in JSON means LaTeX, and not a form feed or a backspace.
_ESCAPE = re.compile(r"""\\(?:u([0-9a-fA-F]{4})|([\\"'/])|n(?![a-z]))""")


def answer_field(text: str) -> tuple[str, Span] | None:
    """Its value and where that stands. The value is empty if the field is null."""
    is_json = text.lstrip().startswith(("{", "```"))
    # A result may be a tool's, or that of one step in a list.
    first, last = text.find("["), text.rfind("]")
    fields = [
        each for each in _FIELD.finditer(text) if not each[4] or (is_json and not 0 <= first < each.start() < last)
    ]
    if not fields:
        return None
    field = min(reversed(fields), key=lambda each: next(i for i, name in enumerate(each.groups()) if name))
    kind = field.lastgroup or ""
    value = _ESCAPE.sub(lambda each: chr(int(each[1], 16)) if each[1] else each[2] or "\n", field[kind])
    if kind == "list":
        value = ", ".join(part.strip().strip("\"'") for part in value.split(","))
    return "" if kind == "bare" and value in ("null", "None") else value, field.span(kind)
