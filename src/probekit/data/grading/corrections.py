"""What a user has changed by hand in the graded file of a `run`: corrected labels, and columns of their own."""

from dataclasses import replace
from typing import Any

from probekit.core.cache import Cache, cache_key
from probekit.data.problem_fields import reference_of
from probekit.data.traces import Trace


class Corrections:
    """For each response and reference, the cache has every label and column that probekit has ever written.

    Any other in the file is the user's. It stays for as long as that response and that reference do.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def note(self, found: Trace) -> None:
        """A trace as it is in the file."""
        known = self._cache.get(_key(found))
        if known:
            label = [found.correct, found.grade_reason]
            columns = {name: cell for name, cell in found.extra.items() if name not in known["columns"]}
            self._update(found, known, own_label=None if label in known["labels"] else label, own_columns=columns)

    def applied(self, graded: Trace) -> Trace:
        """A trace as the grader gave it, with the user's changes."""
        known = self._cache.get(_key(graded)) or {"labels": [], "columns": [], "own_label": None, "own_columns": {}}
        label: list[Any] = [graded.correct, graded.grade_reason]
        labels = known["labels"] + [label] * (label not in known["labels"])
        self._update(graded, known, labels=labels, columns=sorted({*known["columns"], *graded.extra}))
        correct, reason = known["own_label"] or label
        columns = {name: cell for name, cell in known["own_columns"].items() if name not in graded.extra}
        return replace(graded, correct=correct, grade_reason=reason, extra=graded.extra | columns)

    def _update(self, trace: Trace, known: dict[str, Any], **changes: object) -> None:
        if known | changes != known:
            self._cache.put(_key(trace), known | changes)


def _key(trace: Trace) -> str:
    return cache_key(id=trace.id, question=trace.question, response=trace.response, reference=reference_of(trace))
