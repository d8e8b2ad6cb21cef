"""Reading files of traces, ours or another tool's, and the checks before one is replaced."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from probekit.core.console import warn
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import PLAIN_TEXT
from probekit.data.chats import plain_rows
from probekit.data.columns import QUESTION, Columns, headings, is_chat
from probekit.data.context import without_context
from probekit.data.labels import TRUTH
from probekit.data.layouts import Announcer, Asked, ProblemIds, flattened, take_problem
from probekit.data.options import ColumnOptions, TraceOptions
from probekit.data.own_results import without_own_results
from probekit.data.paths import files_of, would_include
from probekit.data.problems import question_hash, sample_ids
from probekit.data.records import Record, follow
from probekit.data.responses import LABEL, RESPONSE, samples_of
from probekit.data.tables import read_rows
from probekit.data.traces import FIELDS, LINE_START, Trace

_TEXT = "text"  # the column that is read as plain text, in a file with no questions


def require_jsonl(out: Path) -> None:
    if out.suffix.lower() != ".jsonl":
        raise ProbekitError(f"Traces are written as JSON lines, so --out must end in .jsonl, unlike {out}.")


def require_replaceable(given: TraceOptions, out: Path, command: str, field: str) -> None:
    """`out` must be new, or the input itself, or from an earlier call, which `field` shows."""
    require_jsonl(out)
    paths = [source for source in given.traces if isinstance(source, Path)]
    if source := next((each for each in paths if would_include(each, out)), None):
        raise ProbekitError(f"{out} would be read as part of {source} next time. Give an --out elsewhere.")
    if out.resolve() in {file.resolve() for path in paths for file in files_of(path)}:
        if len(given.traces) > 1:
            raise ProbekitError(f"{out} is one of several inputs, so it cannot be the output too. Give a new --out.")
        if given.sets.limit:
            raise ProbekitError(f"With --limit, writing {out} in place would lose traces. Give a new --out.")
    elif out.exists():
        with out.open("rb") as file:
            line = file.readline()
        if line and not (line.startswith(LINE_START) and f'"{field}": '.encode() in line):
            raise ProbekitError(f"{out} exists, and `probekit {command}` did not write it. Give a new --out.")


def read_traces(source: Path | TraceOptions, announce: bool = False, unanswered: bool = False) -> Iterator[Trace]:
    """Stream traces in order. `limit` samples problems, with all their traces, in a first pass.

    `announce` says which columns are read, for a job's first pass over a user's files. `unanswered` lets a question
    have no response.
    """
    given = source if isinstance(source, TraceOptions) else TraceOptions(traces=(source,))
    sets, tags, named = given.sets, given.marks.thinking_tags, given.response_column
    replies = [named] if named else [name for name in RESPONSE if name != sets.answer_column]

    def read(announcer: Announcer) -> Iterator[tuple[Record, Trace]]:
        texts, ids = given.text_column, _TraceProblemIds()
        rows = read_rows(given.traces, (*headings(sets.question_column), texts or _TEXT, *filter(None, [named])))
        rows = flattened(rows, (*sets.named, named, texts), as_problems=False)
        rows = rows if texts else plain_rows(rows, replies, sets.question_column, given.requests)
        for row in rows if texts or sets.answer_column else without_own_results(rows, named):
            if row.cells and _is_plain_text(columns := Columns(row), given):
                yield row, _plain_text(columns, texts or _TEXT)
                announcer(columns)
                continue
            for columns in samples_of(row, named, sets, unanswered) if row.cells else [Columns(row)]:
                trace = _trace(columns, sets, ids) if row.cells else None
                announcer(columns)
                if trace:
                    yield row, trace

    kept = None
    if sets.limit:
        kept = sample_ids((trace.problem_id for _, trace in read(Announcer(quiet=True))), sets.limit, given.seed)
    empty = True
    for trace in _with_unique_ids(_apart_by_file(read(Announcer(quiet=not announce)))):
        empty = False
        if kept is None or trace.problem_id in kept:
            yield replace(trace, extra=trace.extra | {"thinking_tags": list(tags)}) if tags else trace
    if empty:
        raise ProbekitError(f"{given.name} holds no traces. Each needs a question and a response.")


class _TraceProblemIds:
    """The trials of one task are one problem, though each chat takes its own course."""

    def __init__(self) -> None:
        self._ids, self._tasks = ProblemIds(), dict[str, str]()

    def of(self, asked: Asked, extra: dict[str, Any]) -> str:
        if asked.has_own_id:
            return asked.problem_id
        name, task = self._ids.of(asked, self._ids.identity(asked, extra)), extra.get("task_id")
        is_a_trial = task not in (None, "") and (extra.get("history") or extra.get("tool_turns") or "trial" in extra)
        return self._tasks.setdefault(str(task), name) if is_a_trial else name


def _is_plain_text(columns: Columns, given: TraceOptions) -> bool:
    if given.text_column:
        return not ("format_version" in columns.rest and columns.rest.get(PLAIN_TEXT))
    named = given.response_column or given.sets.question_column
    return not named and not columns.find(*QUESTION, *RESPONSE) and bool(columns.find(_TEXT))


def _plain_text(columns: Columns, name: str) -> Trace:
    columns.require("--text-column", name)
    text = columns.as_text(columns.take_as("plain text", columns.find(name) or name), "text")
    if not text or not text.strip():
        raise columns.row.error(f"the text ({name!r}) is empty. Fill it in, or remove the row.")
    return Trace(
        id=(columns.text("id", "trace_id") or "").strip(),
        problem_id=(columns.text("problem_id") or question_hash(text)).strip(),
        question=text,
        response=text,
        correct=_label(columns),
        extra=columns.passed_on(FIELDS) | {PLAIN_TEXT: True},
    )


def _trace(columns: Columns, options: ColumnOptions, ids: _TraceProblemIds) -> Trace:
    response = columns.as_text(columns.take("response"), "response") or ""
    given = columns.peek("prompt")
    asked = take_problem(columns, options)
    question, problem_id = asked.question, ids.of(asked, columns.rest)
    if isinstance(given, str) and given != question == given.strip() and question.startswith(("<", "[")):
        columns.rest["source_prompt"] = given  # it may be a rendered prompt, whose closing newline counts
    prompt = None if is_chat(columns.rest.get("prompt")) else columns.text("prompt")
    # A copy of the question has been through no template, unless a tool logged it as the prompt.
    bare = without_context(question, columns.rest, list(columns.rest))
    is_copy = prompt and prompt.strip() in (question, bare) and not columns.exact and not columns.row.from_log
    if (ending := columns.find("finish_reason")) and isinstance(columns.rest[ending], dict):  # SGLang's
        columns.rest[ending] = follow(columns.rest[ending], "type")
    return Trace(
        id=(columns.text("id", "trace_id") or "").strip(),
        problem_id=problem_id,
        question=question,
        response=response,
        answer=asked.answer,
        correct=_label(columns),
        grade_reason=columns.text("grade_reason"),
        prompt=None if is_copy else prompt,
        reasoning=columns.text("reasoning", "reasoning_content", "thinking"),
        prompt_token_ids=_token_ids(columns, "prompt_token_ids"),
        response_token_ids=_token_ids(columns, "response_token_ids"),
        finish_reason=columns.text("finish_reason", "stop_reason"),
        choices=asked.choices,
        extra=columns.passed_on(FIELDS),
    )


def _label(columns: Columns) -> bool | None:
    value = columns.take_as("label", name) if (name := columns.find(*LABEL)) else None
    if name is None and not columns.exact:
        value = columns.peek("final_answer_correct")  # ProcessBench's, which stays a column too
    word = "" if value is None else str(value).strip().lower()
    if word and word not in TRUTH:
        raise columns.row.error(
            f"the label {value!r:.40} is not true/false, 1/0 or yes/no. Correct it, or leave it empty."
        )
    if not word:
        columns.read_as.pop("label", None)
    return TRUTH.get(word)


def _token_ids(columns: Columns, name: str) -> list[int] | None:
    ids = columns.as_list(columns.take(name), name)
    if ids and (set(map(type, ids)) != {int} or min(ids) < 0):
        raise columns.row.error(f"{name} must hold whole numbers from 0 up. Correct it, or remove it.")
    return ids


def _apart_by_file(traces: Iterator[tuple[Record, Trace]]) -> Iterator[tuple[Record, Trace]]:
    """Another tool's shards may each count from 0."""
    files: dict[str, Path | None] = {}  # where each id was first seen
    problems: dict[str, tuple[Path | None, str]] = {}
    warned = False
    for row, trace in traces:
        if trace.problem_id not in problems:
            problems[trace.problem_id] = row.path, question_hash(trace.question)
        path, question = problems[trace.problem_id]
        if path != row.path and question != question_hash(trace.question) and "task_id" not in trace.extra:
            raise row.error(
                f"the problem_id {trace.problem_id!r} names another question in {path}. Make it unique across the "
                "files, or remove the column."
            )
        if (
            trace.id
            and row.path
            and "format_version" not in row.cells
            and files.setdefault(trace.id, row.path) != row.path
        ):
            if not warned:
                warn(
                    f"{row.where}: an id is in {files[trace.id]} too, so repeated ones get their file's name in front."
                )
            trace, warned = replace(trace, id=f"{row.path.parent.name}/{row.path.name}/{trace.id}"), True
        yield row, trace


def _with_unique_ids(traces: Iterator[tuple[Record, Trace]]) -> Iterator[Trace]:
    problems: dict[str, str] = {}  # the problem of each id that the file gave
    names = Counter[str]()  # how many of those ids each problem has
    repeats = Counter[str]()
    warned = False
    for row, trace in traces:
        if trace.id and trace.id not in problems:
            problems[trace.id] = trace.problem_id
            names[trace.problem_id] += 1
            yield trace
            continue
        if trace.id:
            if problems[trace.id] != trace.problem_id or names[trace.problem_id] > 1 or "format_version" in row.cells:
                raise row.error(
                    f"the id {trace.id!r} is used twice. Give each trace its own id, or remove the ids "
                    "and probekit will derive them."
                )
            if not warned:
                warn(f"{row.where}: the ids number problems, not traces, so repeated ones get a suffix.")
                warned = True
        name = f"{trace.id or trace.problem_id}-{digest(trace.reasoning or '', trace.response)[:12]}"
        repeats[name] += 1
        yield replace(trace, id=name if repeats[name] == 1 else f"{name}-{repeats[name]}")
