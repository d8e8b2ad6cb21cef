"""Messages and progress bars. All of it goes to stderr, so that stdout holds results alone."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

from probekit.core.spelling import spelled

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SILENT = ContextVar("silent", default=False)


def printable(text: str) -> str:
    """Spell out control characters, so that a question or a response cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


@contextmanager
def silenced() -> Iterator[None]:
    """No messages, in this thread alone."""
    before = _SILENT.set(True)
    try:
        yield
    finally:
        _SILENT.reset(before)


def say(message: str) -> None:
    if not _SILENT.get():
        tqdm.write(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {spelled(message)}")


def progress(description: str, total: int | None, unit: str, done: int = 0, quiet: bool = False) -> tqdm:
    """A bar that redraws rarely when stderr is a batch job's log file. `update(0)` redraws it too."""
    interval = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 15
    return tqdm(
        desc=description,
        total=total,
        initial=done,
        unit=unit if total else f" {unit}s",  # with no total, it follows the count
        mininterval=interval,
        miniters=0,
        smoothing=0,  # a recent rate would leave out the time of the redraws at which nothing had finished
        file=sys.stderr,
        disable=quiet,
    )
