"""A trace: one response to one problem, and one line of a JSONL file."""

import json
from dataclasses import dataclass, field, fields
from typing import Any

from probekit.core.vocabulary import PLAIN_TEXT
from probekit.data.problems import ALIASES
from probekit.data.thinking import BLOCK, Tags, Thinking, format_of, with_channels_restored

FORMAT_VERSION = 2  # version 1 has the same fields, but no tools, calls or settings of a log among its columns
LONGEST_LABEL = 80  # characters of a cell that a store keeps
_LONGEST = dict.fromkeys(("answer", "extracted_answer"), 1000)  # a report shows these
RESPONSE_TURNS = "response_turns"  # a column of a transcript
TOOLS_AS_TEXT = "tools_as_text"  # a column and a recorded setting, from the option of that name
LINE_START = b'{"format_version"'  # of every trace that probekit writes
# The finish reasons, from any server or tool, of a response that did not end by itself.
_TOKEN_LIMIT = (
    *("length", "max_tokens", "max_output_tokens", "max_new_tokens", "max_completion_tokens", "max_length"),
    *("model_length", "model_context_window_exceeded"),
)
_INTERRUPTED = (
    *("abort", "aborted", "cancelled", "canceled", "timeout", "error", "incomplete", "repetition", "pause_turn"),
    *("content_filter", "content_filtered", "safety", "recitation", "tool_calls", "tool_use", "function_call"),
)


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
        return str(self._sampling.get("prefill") or "")

    @property
    def is_plain_text(self) -> bool:
        """Its question and its response are then one text, which no model was asked for."""
        return self.extra.get(PLAIN_TEXT) is True

    @property
    def response_turns(self) -> int:
        """In a transcript, how many of the assistant's turns make the response, which holds the last. Otherwise 0."""
        count = str(self.extra.get(RESPONSE_TURNS)).removesuffix(".0")  # as a CSV file may have it
        return int(count) if count.isdecimal() and len(count) < 9 else 0

    @property
    def accepted(self) -> list[str]:
        """The reference, and then any other answers that count as right."""
        others = self.extra.get(ALIASES)
        listed = [self.answer, *(others if isinstance(others, list) else ())] if self.answer else []
        return list(dict.fromkeys(filter(_is_text, listed)))

    @property
    def cut_off(self) -> bool:
        return self.why_cut_off is not None

    @property
    def why_cut_off(self) -> str | None:
        ending = (self.finish_reason or "").strip().lower().rpartition(".")[2]  # as in FinishReason.MAX_TOKENS
        if self.reply is None and not self.is_plain_text:
            return "cut off while thinking"
        if ending in _TOKEN_LIMIT:
            return "cut off at the token limit"
        return f"cut off: {ending}" if ending in _INTERRUPTED else None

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
        tags = self.extra.get("thinking_tags") or self._sampling.get("thinking_tags")
        return tuple(tags) if isinstance(tags, list) and len(tags) == 2 and all(map(_is_text, tags)) else ()

    @property
    def _sampling(self) -> dict[str, Any]:
        settings = self.extra.get("sampling")
        return settings if isinstance(settings, dict) else {}

    def _parts(self) -> tuple[str, Thinking | None]:
        prompt, response = self.prompt or "", with_channels_restored(self.response)
        marks = format_of(prompt, response, self.thinking_tags)
        opened = marks.is_opened_by(prompt) and not self.extra.get("thinking_removed")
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


def label_columns(trace: Trace) -> dict[str, bool | float | str | None]:
    """Its cells that could be a label, also one level down in an object. Any but a number or a short text is None."""
    cells = {name: cell for name, cell in (("answer", trace.answer), ("finish_reason", trace.finish_reason)) if cell}
    for name, cell in trace.extra.items():
        if name not in ("sampling", PLAIN_TEXT):
            cells |= {f"{name}.{key}": each for key, each in cell.items()} if isinstance(cell, dict) else {name: cell}
    labels: dict[str, bool | float | str | None]
    labels = {name: cell if _could_be_a_label(name, cell) else None for name, cell in cells.items()}
    task = trace.extra.get("task_id")
    if isinstance(task, str) and task.strip():  # it keeps a task's trials in one fold, so it stays whatever its length
        labels["task_id"] = task
    return labels


def _could_be_a_label(name: str, cell: object) -> bool:
    if isinstance(cell, str):
        return 0 < len(cell.strip()) <= _LONGEST.get(name, LONGEST_LABEL)
    return isinstance(cell, int | float) and abs(cell) < 1e300
