"""math-verify in a process of its own, where it can be killed.

Its own timeouts work only on the main thread and cannot interrupt big-integer arithmetic. A plain
subprocess, unlike `multiprocessing`, does not run the caller's script again.
"""

import atexit
import contextlib
import json
import os
import queue
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any

TIMEOUT = 10  # seconds for one comparison
_START_TIMEOUT = 180  # importing sympy from a cold network disk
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
            [sys.executable, "-P", Path(__file__).with_name("verifier_process.py")],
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
        reply = self.replies.get(timeout=timeout)
        if not reply:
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
        raise (Unparsable if verdict == "unparsable reference" else Undecided)(verdict)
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
