"""Tables as text: aligned for a terminal, as HTML for a notebook, and as CSV for a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from html import escape

Table = Sequence[Sequence[object]]  # its first row is the header
_PLAIN_NUMBER = re.compile(r"-\d+(\.\d+)?")
_CELL = 'style="text-align: left"'


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def as_lines(parts: Iterable[str | Table]) -> list[str]:
    return [
        line
        for part in parts
        for line in ([part] if isinstance(part, str) else aligned([[*map(str, row)] for row in part]))
    ]


def as_html(parts: Iterable[str | Table]) -> str:
    """The classes keep Jupyter from reading a `$` as mathematics."""

    def cells(row: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag} {_CELL}>{escape(str(cell))}</{tag}>" for cell in row) + "</tr>"

    shown = [
        f"<p>{escape(part)}</p>"
        if isinstance(part, str)
        else f"<table>{cells(part[0], 'th')}{''.join(cells(row, 'td') for row in part[1:])}</table>"
        for part in parts
        if part
    ]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(shown)}</div>'


def as_csv(rows: Table) -> str:
    """A cell that a spreadsheet could take for a formula begins with an apostrophe."""

    def inert(cell: object) -> str:
        text = str(cell)
        return "'" * (text.lstrip().startswith(("=", "+", "-", "@")) and not _PLAIN_NUMBER.fullmatch(text)) + text

    csv.writer(out := io.StringIO(), quoting=csv.QUOTE_ALL).writerows([map(inert, row) for row in rows])
    return out.getvalue()
