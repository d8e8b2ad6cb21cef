"""Ids that tell problems apart, and traces, where a file gives none or gives one twice."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from probekit.core.digests import digest
from probekit.data.notices import Notices
from probekit.data.options import PromptOptions
from probekit.data.problem_columns import ParsedProblem
from probekit.data.problems import exact_question, question_hash
from probekit.data.prompts import named_columns, system_message, tool_definitions
from probekit.data.records import Record
from probekit.data.references import final_reference, is_missing
from probekit.data.traces import Trace


def prompt_digest(problem: ParsedProblem, extra: Mapping[str, Any], prompting: PromptOptions = PromptOptions()) -> str:
    """Of all that the model is given."""
    templates = prompting.system, prompting.prompt_template
    named = [extra[name] for template in templates for name in named_columns(template, extra)]
    around = [system_message(extra), extra.get("history") or None, tool_definitions(extra)]
    return digest(exact_question(problem.question), json.dumps([sorted(problem.choices), *around, named]))


def problem_digest(problem: ParsedProblem, prompt: str) -> str:
    """Of all that makes the problem itself: the digest of its prompt, and its reference."""
    reference = "" if is_missing(problem.answer) else final_reference(problem.answer or "")
    by_letter = dict(zip(ascii_uppercase, problem.choices, strict=False))  # since the seed may order the choices
    return digest(prompt, by_letter.get(reference, reference))


class ProblemIds:
    """Keeps apart the problems that a question's hash would join.

    The first keeps that hash, from which stored ids and seeds come. Each other is named by its `problem_digest`.
    """

    def __init__(self) -> None:
        self._first: dict[str, str] = {}  # the digest of the first problem with each hash
        self._tasks: dict[str, str] = {}

    def of(self, problem: ParsedProblem, whole: str) -> str:
        is_first = problem.is_id_given or self._first.setdefault(problem.problem_id, whole) == whole
        return problem.problem_id if is_first else whole

    def of_trace(self, problem: ParsedProblem, extra: Mapping[str, Any]) -> str:
        """The trials of one task are one problem, though each chat takes its own course."""
        if problem.is_id_given:
            return problem.problem_id
        name, task = self.of(problem, problem_digest(problem, prompt_digest(problem, extra))), extra.get("task_id")
        is_a_trial = task not in (None, "") and (extra.get("history") or extra.get("tool_turns") or "trial" in extra)
        return self._tasks.setdefault(str(task), name) if is_a_trial else name


class TraceIds:
    """Another tool's ids may number its problems, and its shards may each count from 0."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._questions: dict[str, tuple[Path | None, str]] = {}  # the first file and hash of each problem
        self._files: dict[str, Path] = {}  # where each id was first seen
        self._problems: dict[str, str] = {}  # the problem of each id that was given
        self._given = Counter[str]()  # how many of those ids each problem has
        self._derived = Counter[str]()

    def of(self, record: Record, trace: Trace) -> str:
        self._require_one_question(record, trace)
        name, path = trace.id, record.path
        if name and path and not record.is_native and self._files.setdefault(name, path) != path:
            self._notices.count(record, "{} id(s) are in an earlier file too, and get their file's name in front")
            name = f"{path.parent.name}/{path.name}/{name}"
        if name and name not in self._problems:
            self._problems[name] = trace.problem_id
            self._given[trace.problem_id] += 1
            return name
        if name and name == record.find("id"):  # a heading that was filled in for a missing id
            self._notices.count(record, "{} id(s) only repeat their column's name, and get a suffix")
        elif name:
            if self._problems[name] != trace.problem_id or self._given[trace.problem_id] > 1 or record.is_native:
                raise record.error(
                    f"the id {name!r} is used twice. Give each trace its own id, or remove the ids "
                    "and probekit will derive them."
                )
            self._notices.count(record, "the ids number problems, not traces, so {} repeated one(s) get a suffix")
        name = f"{name or trace.problem_id}-{digest(trace.reasoning or '', trace.response)[:12]}"
        self._derived[name] += 1
        return name if self._derived[name] == 1 else f"{name}-{self._derived[name]}"

    def _require_one_question(self, record: Record, trace: Trace) -> None:
        if trace.problem_id not in self._questions:
            self._questions[trace.problem_id] = record.path, question_hash(trace.question)
        path, question = self._questions[trace.problem_id]
        if path != record.path and question != question_hash(trace.question) and "task_id" not in trace.extra:
            raise record.error(
                f"the problem_id {trace.problem_id!r} names another question in {path}. Make it unique across the "
                "files, or remove the column."
            )
