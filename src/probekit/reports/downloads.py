"""A table as CSV for a spreadsheet, and as LaTeX for a paper."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from numbers import Real

from probekit.core.console import printable
from probekit.reports.wording import Measured, Rows

_BLANKS = ("", "-")
_LATEX = str.maketrans(
    {mark: rf"\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}
)


def headers(rows: Rows) -> list[str]:
    """A terminal leaves the first one blank."""
    return [str(name) or "Measure" for name in rows[0]]


def as_csv(rows: Rows) -> str:
    """Numbers are exact, and an interval takes three columns."""
    split = [part for name, *cells in zip(headers(rows), *rows[1:], strict=True) for part in _columns(name, cells)]
    seen = Counter[str]()
    names = []
    for name, _ in split:  # some are the user's own
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    lines = [names, *zip(*(cells for _, cells in split), strict=True)]
    out = io.StringIO()
    csv.writer(out, quoting=csv.QUOTE_NONNUMERIC).writerows([map(_inert, line) for line in lines])
    return out.getvalue()


def _columns(name: str, cells: Sequence[object]) -> Iterator[tuple[str, Sequence[object]]]:
    measured = [cell if isinstance(cell, Measured) else None for cell in cells]
    if not any(measured):
        yield name, cells
        return
    values = [cell and cell.value for cell in measured]
    if any(cell and cell.interval for cell in measured):
        bounds = [(cell and cell.interval and cell.interval.ci) or (None, None) for cell in measured]
        yield f"{name} value", values
        yield f"{name} low", [low for low, _ in bounds]
        yield f"{name} high", [high for _, high in bounds]
    else:
        yield name, values
    problems = [cell and cell.problems for cell in measured]
    if any(problems):
        yield f"{name} problems", problems
    words = [None if isinstance(cell, Measured) or cell in _BLANKS else cell for cell in cells]
    if any(words):
        yield f"{name} note", words


def _inert(cell: object) -> object:
    """Text that a spreadsheet could take for a formula begins with an apostrophe."""
    if cell is None or isinstance(cell, Real):
        return cell
    text = "" if cell in _BLANKS else str(cell)
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + text


def as_latex(rows: Rows) -> str:
    """A `tabular` that needs booktabs."""
    columns = zip(*rows, strict=True)
    sides = "".join("r" if any(isinstance(cell, Measured | int) for cell in cells) else "l" for cells in columns)
    head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in (headers(rows), *rows[1:]))
    top = [r"% \usepackage{booktabs}", rf"\begin{{tabular}}{{{sides}}}", r"\toprule", head, r"\midrule"]
    return "\n".join([*top, *body, r"\bottomrule", r"\end{tabular}", ""])


def _latex(cell: object) -> str:
    text = printable(str(cell)).translate(_LATEX)
    if isinstance(cell, Measured):  # for true minus signs
        return re.sub(r"[-+]?\d(?:[\d,.]*\d)?(?:e[-+]\d+)?", lambda each: f"${each[0].replace(',', '{,}')}$", text)
    return text
