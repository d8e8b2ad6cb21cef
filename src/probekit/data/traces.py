"""A trace: one response to one problem, and one line of a JSONL file."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from probekit.core.console import warn
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.files import check_version
from probekit.data.chats import plain_rows, take_problem_id
from probekit.data.columns import QUESTION, Columns, headings, is_chat, take_problem
from probekit.data.labels import TRUTH
from probekit.data.options import SetOptions, TraceOptions
from probekit.data.problems import sample_ids
from probekit.data.tables import Row, fold, read_rows
from probekit.data.thinking import BLOCK, Tags, Thinking, format_of, with_channels_restored

FORMAT_VERSION = 1
LINE_START = b'{"format_version"'  # of every trace that probekit writes
_RESPONSE = (
    *("response", "responses", "completion", "completions", "generation", "generations", "model_response"),
    *("model_output", "generated_text", "output", "outputs", "solution"),
)
_LABEL = ("correct", "is_correct", "correctness")


@dataclass(frozen=True)
class Trace:
    """`prompt` is the rendered prompt. `reasoning` holds thinking that a file keeps apart from `response`."""

    id: str
    problem_id: str
    question: str
    response: str
    answer: str | None = None
    correct: bool | None = None
    grade_reason: str | None = None
    prompt: str | None = None
    reasoning: str | None = None
    prompt_token_ids: list[int] | None = None
    response_token_ids: list[int] | None = None
    finish_reason: str | None = None
    choices: tuple[str, ...] = ()
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def prefill(self) -> str:
        """The text that `--prefill` began the reply with. It is in the prompt, and not in the response."""
        sampling = self.extra.get("sampling")
        return str(sampling.get("prefill") or "") if isinstance(sampling, dict) else ""

    @property
    def cut_off(self) -> bool:
        """Whether it stopped at the token limit, or while still thinking."""
        return (self.finish_reason or "").strip().lower() in ("length", "max_tokens") or self.reply is None

    @property
    def reply(self) -> str | None:
        """The response without its thinking or metacognition, or None if the thinking never ends."""
        text, thinking = self._parts()
        if thinking is None:
            return text.rpartition(f"</{BLOCK}>")[2].lstrip() if f"</{BLOCK}>" in text else text
        return text[thinking.after :] if thinking.closed else None

    @property
    def thinking(self) -> str:
        text, span = self._parts()
        return text[span.start : span.end].strip() if span else ""

    @property
    def thinking_tags(self) -> Tags:
        """Those that `--thinking-tags` gave, when the trace was sampled or read."""
        sampling = self.extra.get("sampling")
        tags = self.extra.get("thinking_tags") or (
            sampling.get("thinking_tags") if isinstance(sampling, dict) else None
        )
        return tuple(tags) if isinstance(tags, list) and len(tags) == 2 and all(map(_is_text, tags)) else ()

    def _parts(self) -> tuple[str, Thinking | None]:
        prompt, response = self.prompt or "", with_channels_restored(self.response)
        marks = format_of(prompt, response, self.thinking_tags)
        opened = marks.is_opened_by(prompt)
        text = marks.joined(marks.open if opened else "", response, self.reasoning)
        return text, marks.find(text, opened)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Trace":
        """Of a line that probekit has just written. `read_traces` is for any other."""
        known = {name: record[name] for name in FIELDS[1:] if name in record and name != "choices"}
        extra = {name: value for name, value in record.items() if name not in FIELDS}
        return cls(**known, choices=tuple(record.get("choices", ())), extra=extra)

    def to_line(self) -> bytes:
        return json.dumps(self.to_record()).encode() + b"\n"

    def to_record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"format_version": FORMAT_VERSION}
        for name in FIELDS[1:]:
            value = getattr(self, name)
            if value not in (None, ()) or (name == "correct" and self.grade_reason is not None):
                record[name] = value
        return record | {f"source_{name}" if name in FIELDS else name: value for name, value in self.extra.items()}


FIELDS = ("format_version", *(item.name for item in fields(Trace) if item.name != "extra"))


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value)


def require_jsonl(out: Path) -> None:
    if out.suffix.lower() != ".jsonl":
        raise ProbekitError(f"Traces are written as JSON lines, so --out must end in .jsonl, unlike {out}.")


def require_replaceable(given: TraceOptions, out: Path, command: str, field: str) -> None:
    """`out` must be new, or the input itself, or from an earlier call, which `field` shows."""
    require_jsonl(out)
    if isinstance(given.traces, Path) and out.resolve() == given.traces.resolve():
        if given.sets.limit:
            raise ProbekitError(f"With --limit, writing {out} in place would lose traces. Give a new --out.")
    elif out.exists():
        with out.open("rb") as file:
            line = file.readline()
        if line and not (line.startswith(LINE_START) and f'"{field}": '.encode() in line):
            raise ProbekitError(f"{out} exists, and `probekit {command}` did not write it. Give a new --out.")


def read_traces(source: Path | TraceOptions) -> Iterator[Trace]:
    """Stream a file's traces in order. `limit` samples problems, with all their traces, in a first pass."""
    given = source if isinstance(source, TraceOptions) else TraceOptions(traces=source)
    sets, tags = given.sets, given.marks.thinking_tags
    replies = [name for name in _RESPONSE if name != sets.answer_column]

    def read() -> Iterator[tuple[Row, Trace]]:
        rows = read_rows(given.traces, headings(sets.question_column))
        for row in plain_rows(rows, replies, sets.question_column, given.requests):
            for columns in _samples(row, replies):
                yield row, _trace(columns, sets)

    kept = sample_ids((trace.problem_id for _, trace in read()), sets.limit, given.seed) if sets.limit else None
    empty = True
    for trace in _with_unique_ids(read()):
        empty = False
        if kept is None or trace.problem_id in kept:
            yield replace(trace, extra=trace.extra | {"thinking_tags": list(tags)}) if tags else trace
    if empty:
        raise ProbekitError(f"{given.traces} holds no traces. Each needs a question and a response.")


def _samples(row: Row, replies: list[str]) -> Iterator[Columns]:
    """One set of columns for each response in the row, which is then named `response`."""
    version = row.cells.get("format_version")
    columns = Columns(row, exact=version not in (None, ""))
    if columns.exact:
        check_version({"format_version": 1 if version == "1" else version}, FORMAT_VERSION, row.where)
    columns.rest.pop("format_version", None)
    name = columns.find(*replies)
    if name is None:
        yield from _nested_samples(columns)
        return
    responses = columns.rest.pop(name)
    if fold(name).endswith("s") and _is_listing(responses):  # as a CSV cell holds a list
        responses = columns.as_list(responses, name)
        for label in (columns.find(*_LABEL), columns.find("score", "scores"), columns.find("finish_reason")):
            if label and _is_listing(columns.rest[label]):
                columns.rest[label] = columns.as_list(columns.rest[label], label)
    if not isinstance(responses, list) or is_chat(responses):
        columns.rest["response"] = responses
        yield columns
        return
    shared = {columns.find("choices", "options"), columns.find("answer"), columns.find(*QUESTION)}
    parallel = {
        name: cell
        for name, cell in columns.rest.items()
        if isinstance(cell, list) and len(cell) == len(responses) and name not in shared
        if not (name == "prompt_token_ids" and cell and isinstance(cell[0], int))
    }
    scores = parallel.get(columns.find("score", "scores") or "")
    if scores and not columns.find(*_LABEL) and all(isinstance(score, int) and score in (0, 1) for score in scores):
        parallel["correct"] = scores
    for index, response in enumerate(responses):
        sample = {name: cell[index] for name, cell in parallel.items()} | {"response": response}
        yield _sample(columns, sample, None if columns.find("id") in parallel else index)


def _is_listing(cell: Any) -> bool:
    return isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]")


def _nested_samples(columns: Columns) -> Iterator[Columns]:
    """Rows such as {"question": ..., "small_model": {"solution": ..., "is_correct": ...}, ...}."""
    samples = {}
    for name, cell in list(columns.rest.items()):
        inner = Columns(Row(columns.row.where, cell if isinstance(cell, dict) else {}))
        if inner.find(*_RESPONSE):
            samples[name] = {"response": inner.take(*_RESPONSE), "sample": name} | inner.rest
            del columns.rest[name]
    if not samples:
        raise columns.missing("response column", "Name it 'response', or make traces with `probekit generate`.")
    for name, sample in samples.items():
        yield _sample(columns, sample, name)


def _sample(shared: Columns, cells: dict[str, Any], suffix: int | str | None) -> Columns:
    columns = Columns(shared.row, shared.exact)
    columns.rest = shared.rest | cells
    if suffix is not None and (row_id := columns.text("id")):
        columns.rest["id"] = f"{row_id}-{suffix}"
    return columns


def _trace(columns: Columns, options: SetOptions) -> Trace:
    response = columns.as_text(columns.take("response"), "response") or ""
    given = columns.peek("prompt")
    question, answer, choices = take_problem(columns, options)
    if isinstance(given, str) and given != question == given.strip() and question.startswith(("<", "[")):
        columns.rest["source_prompt"] = given  # it may be a rendered prompt, whose closing newline counts
    prompt = None if is_chat(columns.rest.get("prompt")) else columns.text("prompt")
    return Trace(
        id=(columns.text("id", "trace_id") or "").strip(),
        problem_id=take_problem_id(columns, question),
        question=question,
        response=response,
        answer=answer,
        correct=_label(columns),
        grade_reason=columns.text("grade_reason"),
        # A copy of the question has been through no template.
        prompt=None if prompt and not columns.exact and prompt.strip() == question else prompt,
        reasoning=columns.text("reasoning", "reasoning_content", "thinking"),
        prompt_token_ids=_token_ids(columns, "prompt_token_ids"),
        response_token_ids=_token_ids(columns, "response_token_ids"),
        finish_reason=columns.text("finish_reason", "stop_reason"),
        choices=choices,
        extra=columns.passed_on(FIELDS),
    )


def _label(columns: Columns) -> bool | None:
    value = columns.take(*_LABEL)
    word = "" if value is None else str(value).strip().lower()
    if word and word not in TRUTH:
        raise columns.row.error(
            f"the label {value!r:.40} is not true/false, 1/0 or yes/no. Correct it, or leave it empty."
        )
    return TRUTH.get(word)


def _token_ids(columns: Columns, name: str) -> list[int] | None:
    ids = columns.as_list(columns.take(name), name)
    if ids and (set(map(type, ids)) != {int} or min(ids) < 0):
        raise columns.row.error(f"{name} must hold whole numbers from 0 up. Correct it, or remove it.")
    return ids


def _with_unique_ids(traces: Iterator[tuple[Row, Trace]]) -> Iterator[Trace]:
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
