"""Tables as text: aligned for a terminal, and as HTML for a notebook."""

from collections.abc import Iterable, Sequence
from html import escape

Table = Sequence[Sequence[object]]  # its first row is the header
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
