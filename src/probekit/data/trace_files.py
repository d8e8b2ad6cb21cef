"""Reading files of traces, ours or another tool's, and the checks before one is replaced."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import PLAIN_TEXT
from probekit.data.adapters.base import ReadSettings
from probekit.data.columns import LABEL, QUESTION, RESPONSE, Columns, is_chat
from probekit.data.context import without_context
from probekit.data.ids import ProblemIds, TraceIds
from probekit.data.labels import TRUTH
from probekit.data.notices import Notices
from probekit.data.options import ColumnOptions, TraceOptions
from probekit.data.paths import files_of, would_include
from probekit.data.problem_columns import take_problem
from probekit.data.problems import question_hash, sample_ids
from probekit.data.reader import headings, plain_records
from probekit.data.records import Record, follow
from probekit.data.responses import samples_of
from probekit.data.tables import read_records
from probekit.data.traces import FIELDS, LINE_START, TOOLS_AS_TEXT, Trace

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
    limit, tags, notices = given.sets.limit, given.marks.thinking_tags, Notices(quiet=not announce)
    first_pass = (trace.problem_id for trace in _traces(given, Notices(quiet=True), unanswered))
    kept = sample_ids(first_pass, limit, given.seed) if limit else None
    added = ({"thinking_tags": list(tags)} if tags else {}) | ({TOOLS_AS_TEXT: True} if given.tools_as_text else {})
    empty = True
    for trace in _traces(given, notices, unanswered):
        empty = False
        if kept is None or trace.problem_id in kept:
            yield replace(trace, extra=trace.extra | added) if added else trace
    notices.summarise()
    if empty:
        raise ProbekitError(f"{given.name} holds no traces. Each needs a question and a response.")


def _traces(given: TraceOptions, notices: Notices, unanswered: bool) -> Iterator[Trace]:
    options, response, text = given.sets, given.response_column, given.text_column or _TEXT
    requests = None
    if given.requests:
        requests = plain_records(read_records(given.requests, headings(options)), ReadSettings(True, options, notices))
    settings = ReadSettings(False, options, notices, response, given.text_column, requests)
    problem_ids, ids = ProblemIds(), TraceIds(notices)
    for record in plain_records(read_records(given.traces, (*headings(options), text, response or text)), settings):
        is_plain_text = _is_plain_text(record, given)
        for columns in [Columns(record)] if is_plain_text else samples_of(record, response, options, unanswered):
            trace = _plain_text(columns, text) if is_plain_text else _trace(columns, options, problem_ids)
            notices.describe(columns)
            name = ids.of(record, trace)
            yield trace if name == trace.id else replace(trace, id=name)


def _is_plain_text(record: Record, given: TraceOptions) -> bool:
    if given.text_column:
        return not (record.is_native and record.cells.get(PLAIN_TEXT))
    named = given.response_column or given.sets.question_column
    return not named and not record.find(*QUESTION, *RESPONSE) and bool(record.find(_TEXT))


def _plain_text(columns: Columns, name: str) -> Trace:
    columns.require("--text-column", name)
    text = columns.as_text(columns.take_as("plain text", columns.find(name) or name), "text")
    if not text or not text.strip():
        raise columns.record.error(f"the text ({name!r}) is empty. Fill it in, or remove the row.")
    return Trace(
        id=(columns.text("id", "trace_id") or "").strip(),
        problem_id=(columns.text("problem_id") or question_hash(text)).strip(),
        question=text,
        response=text,
        correct=_label(columns),
        extra=columns.passed_on(FIELDS) | {PLAIN_TEXT: True},
    )


def _trace(columns: Columns, options: ColumnOptions, ids: ProblemIds) -> Trace:
    response = columns.as_text(columns.take("response"), "response") or ""
    given = columns.peek("prompt")
    problem = take_problem(columns, options)
    question, problem_id = problem.question, ids.of_trace(problem, columns.rest)
    if isinstance(given, str) and given != question == given.strip() and question.startswith(("<", "[")):
        columns.rest["source_prompt"] = given  # it may be a rendered prompt, whose closing newline counts
    prompt = None if is_chat(columns.rest.get("prompt")) else columns.text("prompt")
    # A copy of the question has been through no template, unless a tool logged it as the prompt.
    bare = without_context(question, columns.rest, list(columns.rest))
    is_copy = prompt and prompt.strip() in (question, bare) and not columns.exact and not columns.record.from_log
    ending = columns.find("finish_reason")
    if ending and isinstance(columns.rest[ending], dict):  # as in {"type": "length"}
        columns.rest[ending] = follow(columns.rest[ending], "type")
    return Trace(
        id=(columns.text("id", "trace_id") or "").strip(),
        problem_id=problem_id,
        question=question,
        response=response,
        answer=problem.answer,
        correct=_label(columns),
        grade_reason=columns.text("grade_reason"),
        prompt=None if is_copy else prompt,
        reasoning=columns.text("reasoning", "reasoning_content", "thinking"),
        prompt_token_ids=_token_ids(columns, "prompt_token_ids"),
        response_token_ids=_token_ids(columns, "response_token_ids"),
        finish_reason=columns.text("finish_reason", "stop_reason"),
        choices=problem.choices,
        extra=columns.passed_on(FIELDS),
    )


def _label(columns: Columns) -> bool | None:
    name = columns.find(*LABEL)
    value = columns.take_as("label", name) if name else None
    if name is None and not columns.exact:
        value = columns.peek("final_answer_correct")  # which stays a column, since such rows have labels of steps too
    word = "" if value is None else str(value).strip().lower()
    if word and word not in TRUTH:
        raise columns.record.error(
            f"the label {value!r:.40} is not true/false, 1/0 or yes/no. Correct it, or leave it empty."
        )
    if not word:
        columns.read_as.pop("label", None)
    return TRUTH.get(word)


def _token_ids(columns: Columns, name: str) -> list[int] | None:
    ids = columns.as_list(columns.take(name), name)
    if ids and (set(map(type, ids)) != {int} or min(ids) < 0):
        raise columns.record.error(f"{name} must hold whole numbers from 0 up. Correct it, or remove it.")
    return ids
