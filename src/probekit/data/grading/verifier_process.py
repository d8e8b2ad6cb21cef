"""The script that `verifier` runs. It reads a task and LaTeX from each line, and writes a result or a reason."""

import contextlib
import json
import random
import signal
import sys
import zlib
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import NormalizationConfig
from math_verify import LatexExtractionConfig, parse, verify
from sympy import Expr, Float, Rational, Sum, UnevaluatedExpr, oo, simplify, solve

_LONGEST = 180  # seconds for one task
_MEMORY = 2 * 2**30
_UNPARSABLE = "unparsable reference"


def _parse(latex: str) -> Any:
    # Left on, `units` reads 5m as 5. The box makes the parser take all of the text or none.
    normal = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all")
    config = LatexExtractionConfig(boxed_match_priority=0, normalization_config=normal)
    found = parse(f"$\\boxed{{{latex}}}$", [config], "no_fallback", "first_match", parsing_timeout=0)
    return found[0] if found else None


def _sizes(value: Any) -> list[Any]:
    """The magnitudes of the numbers in a value, tuple, set or equation, in order."""
    if getattr(value, "is_Matrix", False):
        return sorted(size for entry in value for size in _sizes(entry))
    if getattr(value, "is_number", False):
        return [abs(value.doit().evalf(30))] if value.is_finite else []
    if getattr(value, "is_Equality", False):
        return _sizes(value.rhs)
    parts = () if getattr(value, "free_symbols", True) else value.args
    return sorted(size for part in parts for size in _sizes(part))


def _size(value: Any) -> float | None:
    """Each variable takes a value from its name. A set, a tuple or an interval has the size of its largest part."""
    if value is None:
        return 0.0
    if getattr(value, "is_Equality", False):
        return _size(value.rhs) if value.lhs.is_Symbol and value.rhs.is_number else None
    if getattr(value, "is_Matrix", False) or type(value).__name__ in ("Tuple", "FiniteSet", "Interval", "Union"):
        is_interval = type(value).__name__ == "Interval"
        parts = value if getattr(value, "is_Matrix", False) else value.args[: 2 if is_interval else None]
        sizes: list[Any] = [_size(part) for part in parts]
        return None if None in sizes else max(sizes, default=0.0)
    if not hasattr(value, "as_coeff_Mul") or value.has(UnevaluatedExpr):  # a relation, or a percentage
        return None
    point = {each: 1 + zlib.crc32(each.name.lower().encode()) / 2**32 for each in value.free_symbols}
    number = value.doit().evalf(30, subs=point, chop=True)
    return (float(abs(number)) if number.is_finite else 0.0) if number.is_number else None


def _value(value: Any) -> list[str] | str | None:
    if value is None:
        return _UNPARSABLE
    if not getattr(value, "is_number", False) or getattr(value, "is_Matrix", False):
        return None
    number = value.doit()
    if not number.is_Rational:
        number = number.evalf(60, chop=True)
        if not (number.is_Float or number.is_Rational):
            return None
        number = Rational(str(number.evalf(14 if value.has(Float) else 40)))
    return [hex(number.p), hex(number.q)]  # Python refuses to write a huge integer in decimal


def _ratios(one: Any, other: Any) -> list[complex]:
    """Of two expressions, at a few points. A root is taken to be of positive quantities, as in physics."""
    if not all(isinstance(each, Expr) and not each.is_Matrix for each in (one, other)):
        return []
    if not one.free_symbols and not other.free_symbols:
        return []
    if any(each.has(sympy.Abs, sympy.Max, sympy.Min, sympy.Mod, sympy.ceiling, sympy.floor) for each in (one, other)):
        return []  # these can agree on a whole range, and differ beyond it
    symbols, draw = sorted(one.free_symbols | other.free_symbols, key=str), random.Random(0)
    points = [{each: draw.uniform(0.1, high) for each in symbols} for high in (1, 2, 4, 9, 9)]
    try:
        return [complex(one.evalf(30, subs=point) / other.evalf(30, subs=point)) for point in points]
    except (TypeError, ArithmeticError):
        return []


def _compare(gold: Any, found: Any) -> bool | str:
    if gold is None or found is None:
        return _UNPARSABLE if gold is None else "unparsable answer"
    if any(each.has(Sum) and each.has(oo) for each in (gold, found)):  # sympy would try to sum it until the time is up
        return gold.free_symbols == found.free_symbols and "an infinite series cannot be compared"
    if all(getattr(each, "is_Equality", False) for each in (gold, found)):
        ratios = _ratios(gold.lhs - gold.rhs, found.lhs - found.rhs)
        if ratios and all(abs(each - ratios[0]) < 1e-11 * abs(ratios[0]) for each in ratios):
            return True
        if gold.lhs != found.lhs and ratios:  # math-verify might compare their right sides alone
            return _same_solutions(gold, found)
    elif ratios := _ratios(gold, found):
        if all(abs(each - 1) < 1e-11 for each in ratios):
            return True
        if all(abs(each - 1) > 1e-3 for each in ratios) and not (gold.is_Symbol or found.is_Symbol):
            return False  # sympy can take minutes to fail to simplify their difference
    if not verify(gold, found, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True):
        return False
    # math-verify's tolerance is absolute, so any two tiny numbers pass it.
    ours, theirs = _sizes(gold), _sizes(found)
    pairs = zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()
    return all(abs(a - b) <= 1e-4 * max(a, b) or (0 in (a, b) and a + b < 1e-100) for a, b in pairs)


def _same_solutions(gold: Any, found: Any) -> bool:
    """As y = 1/x and xy = 1 have."""
    if gold.free_symbols != found.free_symbols:
        return False
    unknown = max(gold.free_symbols, key=str)
    ours, theirs = (solve(each.lhs - each.rhs, unknown) for each in (gold, found))
    return 0 < len(ours) == len(theirs) and all(any(simplify(a - b) == 0 for b in theirs) for a in ours)


def _serve() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # a lower limit is already in force
            resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    alarm = getattr(signal, "alarm", lambda seconds: 0)
    tasks: dict[str, Any] = {"compare": _compare, "value": _value, "size": _size}
    for line in sys.stdin:
        alarm(_LONGEST)  # ends a runaway comparison even if the parent has been killed
        try:
            task, *expressions = json.loads(line)
            verdict = json.dumps(tasks[task](*map(_parse, expressions)))
        except Exception as error:
            verdict = json.dumps(f"grader error: {type(error).__name__}")
        alarm(0)
        print(verdict, file=replies, flush=True)


if __name__ == "__main__":
    _serve()
