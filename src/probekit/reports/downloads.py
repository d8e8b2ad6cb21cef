"""A table as CSV for a spreadsheet, and as LaTeX for a paper."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from numbers import Real

import numpy as np

from probekit.core.console import printable
from probekit.reports.wording import Measured, Rows

_BLANKS = ("", "-")
# In characters: a line of text, one in small type, the space between two small columns, and a word that is kept whole.
_WIDTH, _SMALL_WIDTH, _GAP, _LONGEST_WORD = 62, 78, 1.4, 18
_LINES = 40  # that are sure to fit on a page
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
    """A `tabular` that fits the `article` class. A wide one is wrapped or split, and a long one is a `longtable`."""
    columns = list(zip(headers(rows), *rows[1:], strict=True))
    if len(rows) <= _LINES and sum(max(len(str(cell)) for cell in each) + 2.5 for each in columns) <= _WIDTH:
        return "% \\usepackage{booktabs}\n" + _tabular(columns, [_side(each) for each in columns], "tabular")
    keys = list(takewhile(lambda each: _side(each) == "l", columns))[:2]  # which each part repeats
    parts = [keys]
    for column in columns[len(keys) :]:
        if len(parts[-1]) > len(keys) and sum(_least(each) + _GAP for each in (*parts[-1], column)) > _SMALL_WIDTH:
            parts.append(keys)
        parts[-1] = [*parts[-1], column]
    return "% \\usepackage{array,booktabs,longtable}\n" + "\n\\medskip\n".join(map(_wrapped, parts))


def _side(column: Sequence[object]) -> str:
    return "r" if any(isinstance(cell, Measured | int) for cell in column) else "l"


def _least(column: Sequence[object]) -> int:
    """Its longest run of characters that stays on one line."""
    words = (word for cell in column for word in re.findall(r"\[[-+\d][^]]*\],?|\S+", str(cell)))
    return min(max(map(len, words), default=1), _LONGEST_WORD) + 1


def _wrapped(columns: Sequence[Sequence[object]]) -> str:
    """Each column has the room that it needs, and what is left goes to those with the longest cells."""
    least = np.array([_least(each) for each in columns], float)
    lengths = np.array([[len(str(cell)) + 1 for cell in each] for each in columns])
    wanted = (lengths.max(1) - least).clip(min=0)
    spare = _SMALL_WIDTH - (least + _GAP).sum()
    widths = least + wanted * min(1, spare / max(wanted.sum(), 1))
    ragged = (r"\raggedleft" if _side(each) == "r" else r"\raggedright" for each in columns)
    sides = [
        rf">{{{side}\arraybackslash}}p{{{width / _SMALL_WIDTH:.3f}\linewidth}}"
        for side, width in zip(ragged, widths, strict=True)
    ]
    kind = "longtable" if np.ceil(lengths / widths[:, None]).max(0).sum() > _LINES else "tabular"
    table = _tabular(columns, sides, kind).replace("$, $", "$,~$")
    return (
        "{\\footnotesize\\setlength{\\tabcolsep}{3pt}" + "\\noindent" * (kind == "tabular") + f"\n{table.rstrip()}}}\n"
    )


def _tabular(columns: Sequence[Sequence[object]], sides: Sequence[str], kind: str) -> str:
    head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in zip(*columns, strict=True))
    top = [rf"\begin{{{kind}}}{{{''.join(sides)}}}", r"\toprule", head, r"\midrule" + r"\endhead" * (kind != "tabular")]
    return "\n".join([*top, *body, r"\bottomrule", rf"\end{{{kind}}}", ""])


def _latex(cell: object) -> str:
    text = printable(str(cell))
    if isinstance(cell, Measured):  # for true minus signs
        text = text.translate(_LATEX)
        return re.sub(r"[-+]?\d(?:[\d,.]*\d)?(?:e[-+]\d+)?", lambda each: f"${each[0].replace(',', '{,}')}$", text)
    breakable = re.sub(rf"\S{{{_LONGEST_WORD + 1},}}", lambda word: "\0".join(re.findall(".{1,8}", word[0])), text)
    return breakable.translate(_LATEX | {0: r"\allowbreak{}"})
