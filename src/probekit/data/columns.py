"""What the columns of a row mean: their usual names, and the forms that their values take."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from probekit.data.options import SetOptions
from probekit.data.references import final_reference
from probekit.data.tables import Row, fold

# In order of preference.
QUESTION = ("question", "problem", "question_text", "problem_text", "query", "instruction", "input", "prompt")
ANSWER = (
    *("answer", "final_answer", "reference_answer", "correct_answer", "expected_answer", "gold_answer"),
    *("ground_truth", "gt", "gold", "reference", "target", "answer_key", "solution"),
)
# 2,5 or 1.250, but not 1,250.
_CONTINENTAL = re.compile(r"-?(?:(?![1-9]\d{0,2},\d{3}$)[\d.\s]+,\d+|[1-9]\d{0,2}(?:\.\d{3})+)")


class Columns:
    """Hands out the cells of a row by name, and keeps the others in `rest`."""

    def __init__(self, row: Row, exact: bool = False) -> None:
        self.row = row
        self.rest = dict(row.cells)
        self.exact = exact  # in probekit's own files, a column that passes through is never a synonym

    def find(self, *names: str) -> str | None:
        if self.exact:
            return names[0] if names[0] in self.rest else None
        folded = [(fold(column), column) for column in self.rest]
        for name in names:
            if name in self.rest:
                return name
            matches = [column for key, column in folded if key == fold(name)]
            if len(matches) > 1:
                raise self.row.error(f"the columns {matches} could each be the {names[0]}. Rename one.")
            if matches:
                return matches[0]
        return None

    def peek(self, *names: str) -> Any:
        column = self.find(*names)
        return None if column is None else self.rest[column]

    def take(self, *names: str) -> Any:
        column = self.find(*names)
        return None if column is None else self.rest.pop(column)

    def text(self, *names: str) -> str | None:
        """The cell as text, or None if it is missing or blank."""
        text = self.as_text(self.take(*names), names[0])
        return text if text and text.strip() else None

    def as_text(self, value: Any, name: str) -> str | None:
        if is_chat(value):
            role = "user" if name == "question" else "assistant"
            value = next((turn["content"] for turn in reversed(value) if turn["role"] == role), None)
        if isinstance(value, list | dict):
            raise self.row.error(f"the {name} must be text, not {value!r:.40}.")
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            return str(int(value))
        return None if value is None else str(value)

    def as_list(self, value: Any, name: str) -> list[Any] | None:
        """A list, which a CSV file holds as text."""
        if isinstance(value, str):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):  # it is refused below
                value = _literal(value.strip()) if value.strip() else None
        if value is not None and not isinstance(value, list):
            raise self.row.error(f"{name} must be a list in brackets, not {value!r:.40}.")
        return value

    def missing(self, what: str, remedy: str) -> Exception:
        return self.row.error(f"no {what}. The columns are: {', '.join(self.row.cells)}. {remedy}")

    def passed_on(self, reserved: Iterable[str]) -> dict[str, Any]:
        """The columns not taken, renamed where they would be mistaken for one of `reserved`."""
        clashes = set(reserved)
        return {f"source_{name}" if name in clashes else name: cell for name, cell in self.rest.items()}


def _literal(text: str) -> Any:
    """As `json.dumps` or as pandas writes it."""
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text)


def headings(question_column: str | None) -> tuple[str, ...]:
    """The names by which a header line is told from a title."""
    return (*QUESTION, *ANSWER, "messages", question_column or "question")


def is_chat(value: Any) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in turns)


def take_problem(columns: Columns, options: SetOptions) -> tuple[str, str | None, tuple[str, ...]]:
    """The whole question, the reference as the file gives it (or a choice's letter), and the choices."""
    for option, name in (("--question-column", options.question_column), ("--answer-column", options.answer_column)):
        if name and columns.find(name) is None:
            raise columns.missing(f"column {name!r}", f"Give one of them to {option}.")
    # The answer goes first, so that a column named for it is never read as part of the question.
    name = columns.find(options.answer_column) if options.answer_column else columns.find(*ANSWER)
    answer = None if name is None else columns.rest.pop(name)
    question = _take_question(columns, options.question_column)
    choices = _take_choices(columns)
    if choices and name is None and re.fullmatch("[A-Z]", str(columns.peek("correct"))):
        answer = columns.take("correct")  # AQuA
    if isinstance(answer, list) and not is_chat(answer):
        answer = ", ".join(columns.as_text(part, "answer") or "" for part in answer)
    text = columns.as_text(answer, "answer")
    text = text if text and text.strip() else None
    if columns.row.semicolons and text and _CONTINENTAL.fullmatch(text.strip()):
        raise columns.row.error(
            f"the answer {text!r} has two readings in a file with semicolons. Write numbers as 1234.5 and "
            "lists as '1, 2', or save the file with commas between the cells."
        )
    if choices and not columns.exact:
        text = text and _letter(columns, final_reference(text), choices, isinstance(answer, int))
        if not all(re.search(rf"\b{letter}[).:]", question) for letter in ascii_uppercase[: len(choices)]):
            question += "\n" + "".join(f"\n{ascii_uppercase[i]}) {choice}" for i, choice in enumerate(choices))
    return question, text, choices


def _take_question(columns: Columns, question_column: str | None) -> str:
    name = columns.find(*([question_column] if question_column else QUESTION))
    if name is None:
        raise columns.missing("question column", "Name it with --question-column.")
    question = columns.as_text(columns.rest.pop(name), "question")
    if not question or not question.strip():
        raise columns.row.error(f"the question ({name!r}) is empty. Fill it in, or remove the row.")
    if columns.exact:
        return question
    question = question.strip()
    if fold(name) == "question" and (body := columns.text("body")) and body.strip() not in question:
        body = body.strip()
        # SVAMP's bodies may lack their full stop, or run on into a question that starts in lower case.
        return f"{body}{'.' if body[-1].isalnum() and question[0].isupper() else ''} {question}"
    if fold(name) == "instruction" and (details := columns.text("input")):
        return f"{question}\n\n{details.strip()}"
    return question


def _take_choices(columns: Columns) -> tuple[str, ...]:
    value = columns.take("choices", "options")
    if isinstance(value, dict):  # ARC's {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
        value = value.get("text", [value[key] for key in sorted(value)])
    choices = [(columns.as_text(item, "choice") or "").strip() for item in columns.as_list(value, "choices") or []]
    if len(choices) > len(ascii_uppercase):
        raise columns.row.error(f"{len(choices)} choices are more than there are letters. Keep at most 26.")
    labels = [re.match(rf"\(?{ascii_uppercase[i]}\s?[).:]\s*", text, re.I) for i, text in enumerate(choices)]
    if all(labels) and not columns.exact:
        return tuple(text[label.end() :] for text, label in zip(choices, labels, strict=True) if label)
    return tuple(choices)


def _letter(columns: Columns, answer: str, choices: tuple[str, ...], integer: bool) -> str:
    letters = ascii_uppercase[: len(choices)]
    if integer and answer.isdigit() and int(answer) < len(choices):
        if answer in choices and choices.index(answer) != int(answer):
            raise columns.row.error(f"the answer {answer} may be a choice or its index. Give the letter.")
        return letters[int(answer)]
    if answer in choices and answer not in set(letters):
        return letters[choices.index(answer)]
    if (match := re.fullmatch(r"\(?([A-Za-z])(?:[).:].*)?", answer)) and match[1].upper() in letters:
        return match[1].upper()
    raise columns.row.error(f"the answer {answer!r:.40} is none of the choices. Give a letter, A to {letters[-1]}.")
