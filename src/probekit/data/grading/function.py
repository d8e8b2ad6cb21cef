"""A user's Python function as the grader."""

import inspect
import pkgutil
import runpy
import sys
import uuid
from collections.abc import Callable, Sequence
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from probekit.core.cache import cache_key
from probekit.core.errors import ProbekitError
from probekit.data.grading.grader import Grader, Verdict
from probekit.data.grading.rules import RuleGrader, read_answer
from probekit.data.traces import Trace


class FunctionGrader(Grader):
    needs_references = False

    def __init__(self, given: str | Callable[..., Any]) -> None:
        """`given` is the function, `file.py:name` or `module:name`."""
        if isinstance(given, str):
            self._function, self.name = _imported(given), given
            source = getattr(inspect.unwrap(self._function), "__code__", None)
            path = Path(source.co_filename if source else "")
            self.identity = _identity(given, path) if path.is_file() else uuid.uuid4().hex
        else:  # what it closes over cannot be known, so its labels are never reused
            self._function, self.identity = given, uuid.uuid4().hex
            self.name = getattr(given, "__qualname__", type(given).__name__)
        try:
            inspect.signature(self._function).bind({})
        except (TypeError, ValueError):
            raise ProbekitError(f"The grader {self.name} must be a function of one argument, the trace.") from None

    @property
    def notes(self) -> list[str]:
        return [f"Answers were graded by your own function, {self.name}."]

    def answer(self, trace: Trace) -> str | None:
        return read_answer(trace)

    def verdicts(self, finished: Sequence[Trace]) -> list[Verdict]:
        return list(map(self._verdict, finished))

    def _verdict(self, trace: Trace) -> Verdict:
        answer = self.answer(trace)
        shown = {"answer": trace.answer, "accepted": trace.accepted, "reply": trace.reply, "extracted_answer": answer}
        where = f"the reply {trace.response[-60:]!r} to {trace.question[:60]!r}"
        try:
            verdict = self._function(trace.to_record() | shown)
        except Exception as error:
            raise ProbekitError(
                f"The grader {self.name} raised {error!r} on {where}. Mend it, or have it return None there."
            ) from error
        if verdict is None:
            return Verdict(None, f"{self.name} gave no label", answer)
        if getattr(verdict, "shape", ()) != () or verdict not in (0, 1):
            raise ProbekitError(f"The grader {self.name} gave {verdict!r:.60} for {where}. Return True, False or None.")
        return Verdict(bool(verdict), f"{'right' if verdict else 'wrong'} by {self.name}", answer)


def _identity(given: str, path: Path) -> str:
    """Of its file, the user's modules that this imports, and the rules that find the answer which it is shown."""
    finder = ModuleFinder([str(path.parent), *([] if ".py:" in given else [str(Path.cwd())])])
    finder.run_script(str(path))
    files = {name: getattr(module, "__file__", None) for name, module in finder.modules.items()}
    sources = {name: Path(file).read_bytes() for name, file in files.items() if file}
    return cache_key(given=given, sources=sources, rules=RuleGrader().identity)


def _imported(given: str) -> Any:
    place, _, name = given.rpartition(":")
    path = Path(place).expanduser()
    folder = str(path.parent.absolute() if place.endswith(".py") else Path.cwd())
    sys.path.append(folder)  # so that it finds the modules beside it
    try:
        return (
            runpy.run_path(str(path), run_name=path.stem)[name]
            if place.endswith(".py")
            else pkgutil.resolve_name(given)
        )
    except Exception as error:
        raise ProbekitError(
            f"The grader {given} cannot be loaded ({error!r}). Give file.py:function or module:function."
        ) from error
