"""The generations that verl logs."""

import re

# What the templates of Llama 3 and SmolLM3 write before a system message, and would write again.
_DATED_HEADER = re.compile(
    r"\A(?:## Metadata\s+)?(?:[\w ]+: .*\n)*?Today(?:'s)? Date: .*\n*(?:Reasoning Mode: (\S+)\s*)?(?:## Custom \w+\s*)?"
)


def without_dated_header(system: str | None) -> str | None:
    """The system message in a template's system turn. SmolLM3 takes its switch from that message."""
    return _DATED_HEADER.sub(lambda header: "/no_think " * (header[1] == "/no_think"), system or "").strip() or None
