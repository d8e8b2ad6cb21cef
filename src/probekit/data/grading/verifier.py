"""math-verify in a process of its own, where it can be killed.

Its own timeouts work only on the main thread and cannot interrupt big-integer arithmetic. A plain
subprocess, unlike `multiprocessing`, does not run the caller's script again.
"""

import atexit
import contextlib
import json
import os
import queue
import random
import re
import signal
import subprocess
import sys
import threading
import zlib
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

TIMEOUT = 10  # seconds for one comparison
_START_TIMEOUT = 180  # importing sympy from a cold network disk
_MEMORY = 2 * 2**30
_UNPARSABLE = "unparsable reference"
_THOUSANDS = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_MISREAD = [
    (re.compile(pattern), new)
    for pattern, new in (
        (r"\u03c0|(?<![\\A-Za-z])pi\b", r"\\pi "),
        (r"(?<![\\A-Za-z{])(sin|cos|tan|log|ln|exp)\b", r"\\\1"),
        (r"(?:\u221a|(?<!\\)sqrt) ?(?:\(([^()]*)\)|\{([^{}]*)\}|(\d+|[a-z]))", r"\\sqrt{\1\2\3}"),
        (r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)\b", r"(\1 \\cdot 10^{\2})"),
        (r"\^(?:(-?\d+)|\(([^()]*)\))", r"^{\1\2}"),
        (r"(?<![\w.,])0+(?=\d)", ""),
    )
]


class Undecided(Exception):
    """The answer can be called neither right nor wrong. The message is the reason."""


class Unparsable(Undecided):
    pass


class _Worker:
    def __init__(self) -> None:
        self.owner = os.getpid()
        path = os.pathsep.join(filter(None, sys.path))
        self.process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
        )
        self.replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                self.replies.put(line)
        self.replies.put(b"")

    def ask(self, expressions: Sequence[str], timeout: float) -> Any:
        assert self.process.stdin
        self.process.stdin.write(json.dumps(expressions).encode() + b"\n")
        self.process.stdin.flush()
        if not (reply := self.replies.get(timeout=timeout)):
            raise BrokenPipeError
        return json.loads(reply)


_lock = threading.Lock()
_worker: _Worker | None = None


def equivalent(reference: str, answer: str) -> bool:
    """Whether two LaTeX expressions mean the same. Raises `Undecided` rather than guess."""
    return _ask("compare", _spelt_out(reference), _spelt_out(answer))


def value_of(latex: str) -> Fraction | None:
    """If it is a real number: exactly, or to 40 digits."""
    ratio = _ask("value", _spelt_out(latex))
    return Fraction(int(ratio[0], 16), int(ratio[1], 16)) if ratio else None


def size_of(latex: str) -> float | None:
    """A number that equivalent expressions share, up to rounding. None if there is no such number."""
    return _ask("size", _spelt_out(latex))


def _spelt_out(latex: str) -> str:
    """Spell out what math-verify would misread."""
    for old, new in (("°", "^\\circ"), ("%", "\\%"), ("\u00d7", "\\times "), ("·", "\\cdot "), ("**", "^")):
        latex = latex.replace(old, new)
    for pattern, new in _MISREAD:
        latex = pattern.sub(new, latex)
    if latex.startswith(("(", "[", "\\{")):
        return latex.replace(",", ", ")
    return _THOUSANDS.sub(lambda number: number[0].replace(",", ""), latex)


@lru_cache(2**14)
def _ask(*expressions: str) -> Any:
    global _worker
    with _lock:
        try:
            if _worker is None or _worker.owner != os.getpid() or _worker.process.poll() is not None:
                _stop()
                _worker = _Worker()
                _worker.ask(["compare", "x", "x"], _START_TIMEOUT)
            verdict = _worker.ask(expressions, TIMEOUT)
        except BaseException as error:  # Ctrl-C too, or the late reply would answer the next question
            _stop()
            if isinstance(error, queue.Empty):
                raise Undecided("grading timed out") from None
            if isinstance(error, OSError):
                raise Undecided("grader error: the math-verify process ended") from None
            raise
    if isinstance(verdict, str):
        raise (Unparsable if verdict == _UNPARSABLE else Undecided)(verdict)
    return verdict


@atexit.register
def _stop() -> None:
    global _worker
    if _worker and _worker.owner == os.getpid():
        _worker.process.kill()
        _worker.process.wait()
        with contextlib.suppress(OSError):
            assert _worker.process.stdin
            _worker.process.stdin.close()
    _worker = None


def _parse(latex: str) -> Any:
    from latex2sympy2_extended.latex2sympy2 import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse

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
    from sympy import UnevaluatedExpr

    if value is None:
        return 0.0
    if getattr(value, "is_Equality", False):
        return _size(value.rhs) if value.lhs.is_Symbol and value.rhs.is_number else None
    if getattr(value, "is_Matrix", False) or type(value).__name__ in ("Tuple", "FiniteSet", "Interval", "Union"):
        parts = (
            list(value)
            if getattr(value, "is_Matrix", False)
            else value.args[: 2 if type(value).__name__ == "Interval" else None]
        )
        sizes: list[Any] = [_size(part) for part in parts]
        return None if None in sizes else max(sizes, default=0.0)
    if not hasattr(value, "as_coeff_Mul") or value.has(UnevaluatedExpr):  # a relation, or a percentage
        return None
    point = {each: 1 + zlib.crc32(each.name.lower().encode()) / 2**32 for each in value.free_symbols}
    number = value.doit().evalf(30, subs=point, chop=True)
    return (float(abs(number)) if number.is_finite else 0.0) if number.is_number else None


def _value(value: Any) -> list[str] | str | None:
    from sympy import Float, Rational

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
    from sympy import Abs, Expr, Max, Min, Mod, ceiling, floor

    if not all(isinstance(each, Expr) and not each.is_Matrix for each in (one, other)):
        return []
    if not one.free_symbols and not other.free_symbols:
        return []
    if any(each.has(Abs, Max, Min, Mod, ceiling, floor) for each in (one, other)):
        return []  # these can agree on a whole range, and differ beyond it
    symbols, draw = sorted(one.free_symbols | other.free_symbols, key=str), random.Random(0)
    points = [{each: draw.uniform(0.1, high) for each in symbols} for high in (1, 2, 4, 9, 9)]
    try:
        return [complex(one.evalf(30, subs=point) / other.evalf(30, subs=point)) for point in points]
    except (TypeError, ArithmeticError):
        return []


def _compare(gold: Any, found: Any) -> bool | str:
    from math_verify import verify
    from sympy import Sum, oo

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
    elif errors := [abs(each - 1) for each in _ratios(gold, found)]:
        if all(each < 1e-11 for each in errors):
            return True
        if all(each > 1e-3 for each in errors) and not (gold.is_Symbol or found.is_Symbol):
            return False  # sympy can take minutes to fail to simplify their difference
    if not verify(gold, found, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True):
        return False
    # math-verify's tolerance is absolute, so any two tiny numbers pass it.
    ours, theirs = _sizes(gold), _sizes(found)
    pairs = zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()
    return all(abs(a - b) <= 1e-4 * max(a, b) or (0 in (a, b) and a + b < 1e-100) for a, b in pairs)


def _same_solutions(gold: Any, found: Any) -> bool:
    """As y = 1/x and xy = 1 have."""
    from sympy import simplify, solve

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
        alarm(_START_TIMEOUT)  # ends a runaway comparison even if the parent has been killed
        try:
            task, *expressions = json.loads(line)
            verdict = json.dumps(tasks[task](*map(_parse, expressions)))
        except Exception as error:
            verdict = json.dumps(f"grader error: {type(error).__name__}")
        alarm(0)
        print(verdict, file=replies, flush=True)


if __name__ == "__main__":
    _serve()
