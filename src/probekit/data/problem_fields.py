"""The fields that a sampled trace takes from its problem, which may be edited long after the sampling."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import dropwhile, takewhile
from typing import Any

from probekit.data.problems import ALIASES, Problem
from probekit.data.traces import FIELDS, Trace

_SAMPLED = (  # a set that is itself a file of traces has columns of these names, which sampling replaces
    *("sample", "sampling", "chosen_priority", "warnings", "prompt_digest"),
    *("score", "scores", "confidences", "thinking_tokens", "abandoned", "thinking_closed_at", "budget_reached"),
    *("stopped_thinking", "discarded_tokens"),
)
_GRADED = ("extracted_answer", "graded_with", "labelled_by", "judge_reply", "judge_probability")


def with_problem_fields(record: dict[str, Any], problem: Problem) -> dict[str, Any]:
    """The record of a trace, as if it had been sampled for this problem. Columns that were added to it since stay.

    So does a label, unless the reference has changed.
    """
    trace, earlier = Trace.from_record(record), _problem_columns(record)
    columns = {name: cell for name, cell in problem.extra.items() if name not in _SAMPLED}
    added = {name: cell for name, cell in trace.extra.items() if name not in earlier and name not in columns}
    present = replace(
        trace, question=problem.question, answer=problem.answer, choices=problem.choices, extra=columns | added
    )
    if reference_of(present) != reference_of(trace):
        ungraded = {name: cell for name, cell in added.items() if name not in _GRADED}
        present = replace(present, correct=None, grade_reason=None, extra=columns | ungraded)
    return present.to_record()


def reference_of(trace: Trace) -> list[object]:
    """All that says which answers are right."""
    return [trace.accepted, trace.extra.get("unit")]


def _problem_columns(record: Mapping[str, Any]) -> set[str]:
    """They are written after a trace's own fields, and before `sampling`."""
    between = takewhile("sampling".__ne__, dropwhile("finish_reason".__ne__, record))
    return {ALIASES, *between}.difference(FIELDS, _SAMPLED)
