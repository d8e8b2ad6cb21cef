"""The cells of a record by name, and the forms that their values take."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from probekit.data.records import Record, fold
from probekit.data.text import parse_json
from probekit.data.traces import RESPONSE_TURNS

# In order of preference.
BESIDE_A_CHAT = ("question", "problem", "question_text", "problem_text", "query", "instruction", "input", "prompt")
QUESTION = (*BESIDE_A_CHAT, "question_stem", "context", "user_query")
ANSWER = (
    *("answer", "final_answer", "reference_answer", "correct_answer", "expected_answer", "gold_answer"),
    *("ground_truth", "gt", "gold", "reference", "target", "answer_key", "reward_model.ground_truth"),
    *("solution", "answers", "golden_answers", "gold_answers", "correct_answers", "possible_answers"),
    *("accepted_answers", "targets", "references", "true_answer", "golden_answer", "gt_answer", "target_answer"),
    *("ground_truth_answer", "ground_truths", "expected"),
)
RESPONSE = (
    *("response", "responses", "completion", "completions", "generation", "generations", "model_response"),
    *("model_output", "generated_text", "output", "outputs"),
)
# These come after a chat's reply, since they may hold the final answer alone.
PREDICTION = (
    *("raw_response", "raw_output", "llm_response", "llm_output", "reply", "prediction", "predictions"),
    *("model_prediction", "model_answer", "generated_answer", "generated_solution", "model_solution"),
    "chatgpt_response",
)
LABEL = ("correct", "is_correct", "correctness")
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_NUMPY_LIST = re.compile(rf"\[(?:{_STRING}\s+)++{_STRING}\]")  # Python would join its strings into one
_LIST_OF_TEXTS = re.compile(rf"\[\s*(?:{_STRING},?\s*)*+\]")


class DateCell(str):
    """Excel makes a date of 1/2 or 3-4, and keeps no trace of what was typed."""


class Columns:
    """Hands out the cells of a record by name, and keeps the others in `rest`."""

    def __init__(self, record: Record, exact: bool = False) -> None:
        self.record = record
        self.rest = dict(record.cells)
        self.read_as: dict[str, str] = {}  # to tell the user: what was read as the question, the reference and so on
        self.exact = exact  # in probekit's own files, a column that passes through is never a synonym

    def find(self, *names: str) -> str | None:
        if self.exact:
            return names[0] if names[0] in self.rest else None
        return self.record.find(*names, among=self.rest)

    def peek(self, *names: str) -> Any:
        column = self.find(*names)
        return None if column is None else self.rest[column]

    def take(self, *names: str) -> Any:
        column = self.find(*names)
        return None if column is None else self.rest.pop(column)

    def take_as(self, meaning: str, column: str) -> Any:
        self.read_as[meaning] = repr(self.record.origins.get(column, column))
        return self.rest.pop(column)

    def require(self, option: str, name: str | None) -> None:
        if name and self.find(name) is None:
            raise self.record.missing(f"column {name!r}", f"Give one of them to {option}.")

    def text(self, *names: str) -> str | None:
        """The cell as text, or None if it is missing or blank."""
        text = self.as_text(self.take(*names), names[0])
        return text if text and text.strip() else None

    def as_text(self, value: Any, name: str) -> str | None:
        if is_chat(value):
            if name == "response" and not is_one_text(value):
                raise self.record.error(
                    "a response holds several turns, or tool calls. Give each such chat its own row."
                )
            role = "user" if name == "question" else "assistant"
            value = next((turn.get("content") for turn in reversed(value) if turn["role"] == role), None)
        if isinstance(value, list | dict):
            raise self.record.error(f"the {name} must be text, not {value!r:.40}.")
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            return str(int(value))
        return None if value is None else str(value)

    def as_list(self, value: Any, name: str) -> list[Any] | None:
        """A list, which a CSV file holds as text."""
        if isinstance(value, str):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):  # it is refused below
                value = parse_literal(value.strip()) if value.strip() else None
        if value is not None and not isinstance(value, list):
            raise self.record.error(f"{name} must be a list in brackets, not {value!r:.40}.")
        return value

    def passed_on(self, reserved: Iterable[str]) -> dict[str, Any]:
        """The columns not taken, renamed where they would be mistaken for one of `reserved`."""
        clashes = set(reserved)
        return {f"source_{name}" if name in clashes else name: cell for name, cell in self.rest.items()}


def parse_literal(text: str) -> Any:
    """As `json.dumps` or as pandas writes it."""
    try:
        return parse_json(text)
    except ValueError:
        value = ast.literal_eval(f"[{','.join(re.findall(_STRING, text))}]" if _NUMPY_LIST.fullmatch(text) else text)
        return parse_json(json.dumps(value))


def is_list_of_texts(cell: Any) -> bool:
    """As a CSV cell holds one. [1, 2] is no such list, since it may be an interval."""
    return isinstance(cell, str) and bool(_LIST_OF_TEXTS.fullmatch(cell.strip()))


def is_chat(value: Any) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(
        isinstance(turn, dict) and "role" in turn and ("content" in turn or "tool_calls" in turn) for turn in turns
    )


def is_one_text(chat: list[dict[str, Any]]) -> bool:
    """Whether it is a single turn, of which nothing is lost if its content alone is taken."""
    others = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
    return len(chat) == 1 and isinstance(chat[0].get("content"), str | None) and not any(map(chat[0].get, others))


def take_question(columns: Columns, question_column: str | None) -> str:
    name = columns.find(*([question_column] if question_column else QUESTION))
    if name is None:
        raise columns.record.missing("question column", "Name it with --question-column.")
    question = columns.as_text(columns.take_as("question", name), "question")
    if not question or not question.strip():
        raise columns.record.error(f"the question ({name!r}) is empty. Fill it in, or remove the row.")
    if columns.exact or RESPONSE_TURNS in columns.rest:  # a transcript is replayed letter for letter
        return question
    question = question.strip()
    body = (columns.text("body") or "").strip() if fold(name) == "question" else ""
    if body not in question:
        # It may lack its full stop, or run on into a question that starts in lower case.
        return f"{body}{'.' if body[-1].isalnum() and question[0].isupper() else ''} {question}"
    details = columns.text("input") if fold(name) == "instruction" else None
    if details:
        return f"{question}\n\n{details.strip()}"
    between_cues = re.fullmatch("Question: (.+)\nAnswer:", question)
    return between_cues[1] if between_cues and fold(name) == "context" and not question_column else question
