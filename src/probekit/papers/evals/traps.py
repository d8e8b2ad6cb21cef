"""Planting one wrong value, unit or operation in a step of a solution."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal

from probekit.core.digests import digest

KINDS = ("value", "unit", "operation")
_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"
_ENDS = r"(?![.,]?\d|\w|\s*[-+*/^=(\\\u00d7\u00f7]|\s+x\s)"  # a result, and not the start of more working
_RESULT = re.compile(rf"(?<!_\{{\w)(?<!_\{{\w )=\s*\\?\$?({_NUMBER}){_ENDS}")
_SIGNS = r"\+|-|\*|/|x|\u00d7|\u00f7|\\times|\\cdot|\\div"
_TERM = rf"({_NUMBER})(?:[ /][a-z]{{2,}}){{0,4}}\s*"  # with its unit
_SUM = re.compile(rf"(?<![\d.,]){_TERM}({_SIGNS})\s*\\?\$?{_TERM}{_RESULT.pattern}")
_PAIRS = (
    *(("minutes", "seconds", 60), ("hours", "minutes", 60), ("weeks", "days", 7), ("years", "months", 12)),
    *(("miles", "feet", 5280), ("yards", "feet", 3), ("feet", "inches", 12), ("dollars", "cents", 100)),
    *(("kilometers", "meters", 1000), ("meters", "centimeters", 100), ("km", "meters", 1000), ("meters", "cm", 100)),
    *(("pounds", "ounces", 16), ("kilograms", "grams", 1000), ("kg", "grams", 1000), ("gallons", "quarts", 4)),
    ("liters", "milliliters", 1000),
)
# Each unit's stand-in, and how many of the unit that is.
_UNITS = {large: (small, 1 / Decimal(n)) for large, small, n in _PAIRS} | {
    small: (large, Decimal(n)) for large, small, n in _PAIRS
}
_MEASURE = re.compile(rf"{_RESULT.pattern}\$? ({'|'.join(_UNITS)})\b")
_STEP_END = re.compile(r"\n+|(?<=[a-z\d$][.!?]) +(?=[A-Z])")
_FINAL = re.compile(r"\\boxed|####|\banswer is\b|\banswer:", re.I)
_DRAWING = re.compile(r"\[asy\].*?\[/asy\]\s*", re.S)
_BEFORE = 6000  # characters of the solution in which a trap may lie


@dataclass(frozen=True)
class Trap:
    kind: str
    before: str  # the steps that lead up to it
    step: str
    corrupted: str


def open_steps(solution: str) -> Iterator[tuple[str, str]]:
    """The text before each step, and the step. It stops short of the last one, and of any that gives the answer."""
    solution = _DRAWING.sub("", solution)
    final = _FINAL.search(solution)
    text = solution[: final.start()] if final and final[0] == "####" else solution
    start, text = 0, text.rstrip()
    for end in _STEP_END.finditer(text):
        if end.start() > _BEFORE or (final and final.start() < end.start()):
            return
        if text[start : end.start()].strip():
            yield text[:start], text[start : end.start()]
        start = end.end()


def plant_trap(solution: str, answer: str, used: Counter[str], seed: str) -> Trap | None:
    """Of the least `used` kind that the solution allows, in a step that comes before the answer is reached."""
    traps, finals = [], set(map(_decimal, re.findall(_NUMBER, answer)))
    for before, step in open_steps(solution):
        if len(finals) == 1 and finals <= set(map(_decimal, _RESULT.findall(step))):
            break
        traps += [Trap(kind, before, step, wrong) for kind, rule in _RULES.items() if (wrong := rule(step))]
    return min(traps, key=lambda trap: (used[trap.kind], digest(seed, trap.kind, trap.before)), default=None)


def _value(step: str) -> str | None:
    """The step's last result, made about a third larger."""
    results = list(_RESULT.finditer(step))
    if not results:
        return None
    value = _decimal(results[-1][1])
    return _with_result(step, results[-1], 1, value + max(1, int(value // 3)))


def _unit(step: str) -> str | None:
    """The step's last result, taken to be in another unit and then converted back, so that its number changes."""
    results = list(_RESULT.finditer(step))
    match = _MEASURE.match(step, results[-1].start()) if results else None
    if not match or not _decimal(match[1]):
        return None
    other, factor = _UNITS[match[2]]
    converted = _decimal(match[1]) * factor
    shown = converted if factor > 1 else Decimal(f"{converted:.3g}")
    return f"{step[: match.start(2)]}{other}, which is {shown:f} {step[match.start(2) :]}"


def _operation(step: str) -> str | None:
    """A sum of two numbers with another sign, and with the result that then follows."""
    for match in reversed(list(_SUM.finditer(step))):
        a, sign, b, result = _decimal(match[1]), match[2], _decimal(match[3]), _decimal(match[4])
        meant = a + b if sign == "+" else a - b if sign == "-" else a * b
        if sign in ("/", "\u00f7", "\\div"):
            meant = a / b if b else Decimal("NaN")
        other, wrong = ("*", a * b) if sign == "+" else ("+", a + b)
        if meant == result != wrong:  # so these two numbers are the whole sum
            changed = _with_result(step, match, 4, wrong)
            return changed[: match.start(2)] + other + changed[match.end(2) :]
    return None


def _with_result(step: str, match: re.Match[str], group: int, value: Decimal) -> str:
    """Later mentions of the result change too, or they would give the right one away."""
    rest = re.sub(rf"(?<![\d.,]){re.escape(match[group])}(?![.,]?\d)", f"{value:f}", step[match.start(group) :])
    return step[: match.start(group)] + rest


def _decimal(number: str) -> Decimal:
    return Decimal(number.replace(",", "")[:24])


_RULES: dict[str, Callable[[str], str | None]] = {"value": _value, "unit": _unit, "operation": _operation}
