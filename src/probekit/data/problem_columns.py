"""The columns of a record that make its problem: the question, its context and choices, and the reference."""

import re
from dataclasses import dataclass
from typing import Any

from probekit.core.spelling import spelled
from probekit.data.chats import whole_question
from probekit.data.choices import Choices, shuffled, take_choices, take_wrong_options
from probekit.data.columns import ANSWER, Columns, DateCell, is_chat, is_list_of_texts, take_question
from probekit.data.context import take_context
from probekit.data.options import ColumnOptions
from probekit.data.problems import ALIASES, question_hash
from probekit.data.records import fold, follow
from probekit.data.references import are_parts, final_reference, is_missing

# 2,5 or 1.250, but not 1,250.
_CONTINENTAL = re.compile(r"-?(?:(?![1-9]\d{0,2},\d{3}$)[\d.\s]+,\d+|[1-9]\d{0,2}(?:\.\d{3})+)")
_ANSWER_OBJECT = ("value", "text", "target", "answer", "ground_truth", "aliases")  # the keys of accepted answers
_INDEX = ("gold", "label", "answerindex")  # folded names under which a number counts the choices from 0
_TASK = ("task_id", "instance_id", "episode_id", "conversation_id")  # records that share one stay in one fold


@dataclass(frozen=True)
class ParsedProblem:
    problem_id: str  # the file's, or else a hash that several problems may share
    question: str  # the whole text, with any context and choices
    answer: str | None  # as the file gives it, or a choice's letter
    choices: tuple[str, ...]
    is_id_given: bool


def take_problem(columns: Columns, options: ColumnOptions, seed: int | None = None) -> ParsedProblem:
    """`seed` orders options that a set gives with the right one first. Traces have none: their order is not known."""
    columns.require("--question-column", options.question_column)
    columns.require("--answer-column", options.answer_column)
    # The answer goes first, so that a column named for it is never read as part of the question.
    name = columns.find(options.answer_column) if options.answer_column else columns.find(*ANSWER)
    cell = None if name is None else columns.take_as("reference", name)
    question = take_question(columns, options.question_column)
    choices = take_choices(columns, name is not None)
    if choices.texts and name is None and re.fullmatch("[A-Z]", str(columns.peek("correct"))):  # so it is no label
        cell = columns.take_as("reference", columns.find("correct") or "")
    accepted = _references(columns, cell)
    if choices.texts and not columns.exact:
        accepted = _letters(columns, choices, accepted, cell, fold(name or "") in _INDEX)
    if accepted[1:] and _are_parts(columns, accepted, cell, question, options.answer_lists):
        accepted = [", ".join(accepted)]
    accepted = list(dict.fromkeys(accepted))
    answer = next(iter(accepted), None)
    is_open = bool(answer) and not (columns.exact or choices.texts)  # the file lists no choices for it
    wrong = take_wrong_options(columns) if is_open and seed is not None else []
    if accepted[1:]:
        columns.rest[ALIASES] = accepted[1:] + _references(columns, columns.take(ALIASES))
    elif is_open and not wrong:
        _take_aliases(columns)
    elif options.answer_column and columns.exact and ALIASES in columns.rest:  # they are those of another column
        columns.rest[ALIASES] = []

    hashed = question  # the text that the id comes from, which no seed may change
    if answer and wrong:
        choices, answer = shuffled([answer, *wrong], question, seed or 0)
        hashed, question = Choices(tuple(sorted(choices.texts))).added_to(question), choices.added_to(question)
        columns.read_as["options"] = "the right and the wrong answers, shuffled by the seed"
    elif choices.texts and not columns.exact:
        hashed = question = choices.added_to(question)
    if task := columns.find(*_TASK):
        columns.rest.setdefault(_TASK[0], columns.rest[task])

    was_sampled = seed is None and columns.exact and bool(columns.peek("prompt") or columns.peek("prompt_token_ids"))
    context = take_context(columns, question, options.context_column or (), was_sampled)
    given, history = (columns.text("problem_id") or "").strip(), columns.rest.get("history")
    if context and columns.exact and given == question_hash(whole_question(hashed, history)):
        given = ""  # it was derived without the context
    problem_id = given or question_hash(whole_question(context + hashed, history))
    return ParsedProblem(problem_id, context + question, answer, choices.texts, bool(given))


def _take_aliases(columns: Columns) -> None:
    if name := columns.find(ALIASES, "answer_aliases"):
        aliases = _references(columns, columns.take_as("other accepted answers", name))
        columns.rest[ALIASES] = list(dict.fromkeys(aliases))


def _letters(columns: Columns, choices: Choices, texts: list[str], cell: Any, is_index: bool) -> list[str]:
    """Of the right choices, in order. A text such as "None" or "N/A" may well be one of them."""
    integers = all(isinstance(each, int) for each in (cell if isinstance(cell, list) else [cell]))
    is_index = is_index or columns.record.answer_is_index
    given = (text for text in texts if text in choices.texts or not is_missing(text))
    return sorted({choices.letter(columns.record, final_reference(text), integers, is_index) for text in given})


def _are_parts(columns: Columns, texts: list[str], cell: Any, question: str, told: str | None) -> bool:
    """An answer that is an object lists accepted answers."""
    if told:
        return told == "all"
    found = not isinstance(cell, dict) and are_parts(question, texts)
    meaning = "the parts of one answer" if found else "accepted answers, of which any one is right"
    columns.read_as["lists"] = meaning + spelled(" (see --answer-lists)")
    return found


def _references(columns: Columns, value: Any) -> list[str]:
    """The texts in a cell of references, of which the first is the one to show."""
    if isinstance(value, DateCell):
        raise columns.record.error(
            f"Excel holds this answer as a date or a time ({value}), which it makes of 1/2 too. "
            "Format the column as text, and type the answer again."
        )
    if isinstance(value, dict) and not set(map(fold, value)).isdisjoint(map(fold, _ANSWER_OBJECT)):
        parts = (follow(value, key) for key in _ANSWER_OBJECT)
        return list(dict.fromkeys(each for part in parts for each in _references(columns, part)))
    if is_list_of_texts(value) and not columns.exact:
        value = columns.as_list(value, "answer")
    if isinstance(value, list) and not is_chat(value):
        if any(isinstance(part, list) for part in value) and len(value) > 1:
            raise columns.record.error("the answer is a list of lists. Give one list of accepted answers.")
        return [each for part in value for each in _references(columns, part)]
    text = columns.as_text(value, "answer")
    if columns.record.semicolons and text and _CONTINENTAL.fullmatch(text.strip()):
        raise columns.record.error(
            f"the answer {text!r} has two readings in a file with semicolons. Write numbers as 1234.5 and "
            "lists as '1, 2', or save the file with commas between the cells."
        )
    return [text] if text and text.strip() else []
