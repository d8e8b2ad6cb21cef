"""math-verify in a process of its own, where it can be killed.

Its own timeouts work only on the main thread and cannot interrupt big-integer arithmetic. A plain
subprocess, unlike `multiprocessing`, does not run the caller's script again.
"""

import atexit
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import zlib
from collections.abc import Sequence
from typing import Any

TIMEOUT = 10  # seconds for one comparison
_START_TIMEOUT = 180  # importing sympy from a cold network disk
_MEMORY = 2 * 2**30


class Undecided(Exception):
    """The answer can be called neither right nor wrong. The message is the reason."""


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
    return _ask(reference, answer)


def size_of(latex: str) -> float | None:
    """A number that equivalent expressions share, up to rounding. None if there is no such number."""
    return _ask(latex)


def _ask(*expressions: str) -> Any:
    global _worker
    with _lock:
        try:
            if _worker is None or _worker.owner != os.getpid() or _worker.process.poll() is not None:
                _stop()
                _worker = _Worker()
                _worker.ask(["x", "x"], _START_TIMEOUT)
            verdict = _worker.ask(expressions, TIMEOUT)
        except BaseException as error:  # Ctrl-C too, or the late reply would answer the next question
            _stop()
            if isinstance(error, queue.Empty):
                raise Undecided("grading timed out") from None
            if isinstance(error, OSError):
                raise Undecided("grader error: the math-verify process ended") from None
            raise
    if isinstance(verdict, str):
        raise Undecided(verdict)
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


def _compare(reference: str, answer: str) -> bool | str:
    from math_verify import verify

    gold, found = _parse(reference), _parse(answer)
    if gold is None:
        return "unparsable reference"
    if found is None:
        return False
    if not verify(gold, found, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True):
        return False
    # math-verify's tolerance is absolute, so any two tiny numbers pass it.
    ours, theirs = _sizes(gold), _sizes(found)
    pairs = zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()
    return all(abs(a - b) <= 1e-4 * max(a, b) or (0 in (a, b) and a + b < 1e-100) for a, b in pairs)


def _serve() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # a lower limit is already in force
            resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    alarm = getattr(signal, "alarm", lambda seconds: 0)
    for line in sys.stdin:
        alarm(_START_TIMEOUT)  # ends a runaway comparison even if the parent has been killed
        try:
            asked = json.loads(line)
            verdict = _compare(*asked) if len(asked) == 2 else _size(_parse(*asked))
        except Exception as error:
            verdict = f"grader error: {type(error).__name__}"
        alarm(0)
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
