"""From rows in any layout to the parts of a problem, and telling the user how they were read."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any

from probekit.core.console import say, warn
from probekit.core.digests import digest
from probekit.data.chats import whole_question
from probekit.data.choices import Choices, shuffled, take_choices, wrong_options
from probekit.data.columns import ANSWER, Columns, is_chat, is_list_of_texts, take_question
from probekit.data.context import take_context
from probekit.data.logs import Logs
from probekit.data.options import ColumnOptions, PromptOptions
from probekit.data.problems import ALIASES, exact_question, question_hash
from probekit.data.prompts import named_columns, system_message, tool_definitions
from probekit.data.records import Record, fold, follow
from probekit.data.references import are_parts, final_reference, is_missing
from probekit.data.sheets import DateCell

# 2,5 or 1.250, but not 1,250.
_CONTINENTAL = re.compile(r"-?(?:(?![1-9]\d{0,2},\d{3}$)[\d.\s]+,\d+|[1-9]\d{0,2}(?:\.\d{3})+)")
_ANSWER_OBJECT = ("value", "text", "target", "answer", "ground_truth", "aliases")  # TriviaQA's, SQuAD's and verl's
_TASK = ("task_id", "instance_id", "episode_id", "conversation_id")  # rows that share one stay in one fold
_NESTED = {"question": "question.stem", "choices": "question.choices"}  # AI2's


@dataclass(frozen=True)
class Asked:
    problem_id: str
    question: str  # the whole text, with any context and choices
    answer: str | None  # as the file gives it, or a choice's letter
    choices: tuple[str, ...]
    has_own_id: bool


class ProblemIds:
    """Keeps apart the problems that a question's hash would join.

    The first keeps that hash, from which stored ids and seeds come. Each other is named by all that makes it itself.
    """

    def __init__(self, prompting: PromptOptions = PromptOptions()) -> None:
        self._templates = prompting.system, prompting.prompt_template
        self._first: dict[str, str] = {}

    def prompt(self, asked: Asked, extra: Mapping[str, Any]) -> str:
        """A digest of all that the model is given."""
        named = [extra[name] for template in self._templates for name in named_columns(template, extra)]
        parts = [
            sorted(asked.choices),
            system_message(extra),
            extra.get("history") or None,
            tool_definitions(extra),
            named,
        ]
        return digest(exact_question(asked.question), json.dumps(parts))

    def identity(self, asked: Asked, extra: Mapping[str, Any]) -> str:
        reference = "" if is_missing(asked.answer) else final_reference(asked.answer or "")
        by_letter = dict(zip(ascii_uppercase, asked.choices, strict=False))  # since the seed may order the choices
        return digest(self.prompt(asked, extra), by_letter.get(reference, reference))

    def of(self, asked: Asked, identity: str) -> str:
        if asked.has_own_id or self._first.setdefault(asked.problem_id, identity) == identity:
            return asked.problem_id
        return identity


def flattened(rows: Iterable[Record], named: Sequence[str | None], as_problems: bool) -> Iterator[Record]:
    """Other tools' records become plain rows, and each dotted path that the user `named` becomes a column."""
    logs = Logs(as_problems)
    for row in rows:
        if "format_version" in row.cells:
            yield replace(row, cells=row.cells | _followed(row, named))
            continue
        chosen = _followed(row, named)
        for plain in logs.rows(row) or [_unnested(row)]:
            origins = {name: origin for name, origin in plain.origins.items() if name not in chosen}
            yield replace(plain, cells=plain.cells and plain.cells | chosen, origins=origins)


def _followed(row: Record, paths: Iterable[str | None]) -> dict[str, Any]:
    """A path whose last step is missing in some rows is empty there, like a column."""
    found = {}
    for path in filter(None, paths):
        parent, _, last = path.rpartition(".")
        if path in row.cells:
            found[path] = row.cells[path]
        elif parent and (value := follow(row.cells, path)) is not None:
            found[path] = value
            holders = (path.rsplit(".", steps)[0] for steps in (1, 2))  # as of choices.0.message.content
            if ending := next(filter(None, (follow(row.cells, f"{each}.finish_reason") for each in holders)), None):
                found["finish_reason"] = ending
        elif parent and isinstance(holder := follow(row.cells, parent), dict) and fold(last) in map(fold, holder):
            found[path] = None
    return found


def _unnested(row: Record) -> Record:
    if isinstance(follow(row.cells, _NESTED["question"]), str):
        return replace(row, cells=row.cells | {k: follow(row.cells, v) for k, v in _NESTED.items()}, origins=_NESTED)
    return replace(row, cells=row.cells | _followed(row, (name for name in ANSWER if "." in name)))


def take_problem(columns: Columns, options: ColumnOptions, seed: int | None = None) -> Asked:
    """`seed` orders options that a set gives with the right one first. Traces have none: their order is not known."""
    columns.require("--question-column", options.question_column)
    columns.require("--answer-column", options.answer_column)
    # The answer goes first, so that a column named for it is never read as part of the question.
    name = columns.find(options.answer_column) if options.answer_column else columns.find(*ANSWER)
    value = None if name is None else columns.take_as("reference", name)
    stem = question = take_question(columns, options.question_column)
    choices = take_choices(columns, name is not None)
    if choices.texts and name is None and re.fullmatch("[A-Z]", str(columns.peek("correct"))):
        value = columns.take_as("reference", columns.find("correct") or "")  # AQuA
    accepted = _references(columns, value)
    if choices.texts and not columns.exact:
        is_index = bool(columns.find("subject")) or fold(name or "") in ("gold", "label", "answerindex")  # MMLU, ARC
        accepted = _letters(columns, choices, accepted, value, is_index)
    if accepted[1:] and _are_parts(columns, accepted, value, question, options.answer_lists):
        accepted = [", ".join(accepted)]
    accepted = list(dict.fromkeys(accepted))
    answer, others = next(iter(accepted), None), accepted[1:]
    if others and columns.find(ALIASES):
        others += _references(columns, columns.take(ALIASES))
    if others or (options.answer_column and columns.exact and ALIASES in columns.rest):
        columns.rest[ALIASES] = others
    if columns.exact:
        pass
    elif choices.texts:
        stem = question = choices.added_to(question)
    elif answer and seed is not None and (wrong := list(filter(None, map(columns.text, wrong_options(columns))))):
        choices, letter = shuffled([answer, *wrong], question, seed)
        stem = Choices(tuple(sorted(choices.texts))).added_to(question)
        question, answer = choices.added_to(question), letter
        columns.read_as["options"] = "the right and the wrong answers, shuffled by the seed"
    elif answer and not others and (listing := columns.find(ALIASES, "answer_aliases")):
        aliases = _references(columns, columns.take_as("other accepted answers", listing))
        columns.rest[ALIASES] = list(dict.fromkeys(aliases))
    if task := columns.find(*_TASK):
        columns.rest.setdefault(_TASK[0], columns.rest[task])
    was_asked = seed is None and columns.exact and bool(columns.peek("prompt") or columns.peek("prompt_token_ids"))
    context = take_context(columns, question, options.context_column or (), was_asked)
    given, history = (columns.text("problem_id") or "").strip(), columns.rest.get("history")
    if context and columns.exact and given == question_hash(whole_question(stem, history)):
        given = ""  # it was derived without the context
    problem_id = given or question_hash(whole_question(context + stem, history))
    return Asked(problem_id, context + question, answer, choices.texts, bool(given))


def _letters(columns: Columns, choices: Choices, texts: list[str], value: Any, is_index: bool) -> list[str]:
    """Of the right choices, in order. A text such as "None" or "N/A" may well be one of them."""
    integers = all(isinstance(each, int) for each in (value if isinstance(value, list) else [value]))
    given = (text for text in texts if text in choices.texts or not is_missing(text))
    return sorted({choices.letter(columns, final_reference(text), integers, is_index) for text in given})


def _are_parts(columns: Columns, texts: list[str], value: Any, question: str, told: str | None) -> bool:
    """An answer that is an object, as TriviaQA's is, lists accepted answers."""
    if told:
        return told == "all"
    found = not isinstance(value, dict) and are_parts(question, texts)
    meaning = "the parts of one answer" if found else "accepted answers, of which any one is right"
    columns.read_as["lists"] = f"{meaning} (see --answer-lists)"
    return found


def _references(columns: Columns, value: Any) -> list[str]:
    """The texts in a cell of references, of which the first is the one to show."""
    if isinstance(value, DateCell):
        raise columns.row.error(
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
            raise columns.row.error("the answer is a list of lists. Give one list of accepted answers.")
        return [each for part in value for each in _references(columns, part)]
    text = columns.as_text(value, "answer")
    if columns.row.semicolons and text and _CONTINENTAL.fullmatch(text.strip()):
        raise columns.row.error(
            f"the answer {text!r} has two readings in a file with semicolons. Write numbers as 1234.5 and "
            "lists as '1, 2', or save the file with commas between the cells."
        )
    return [text] if text and text.strip() else []


class Announcer:
    """Says how rows were read. Each thing is said once, at the first row that it holds for."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet, self._said = quiet, set[object]()

    def __call__(self, columns: Columns) -> None:
        if self._quiet:
            return
        where, new = columns.row.where, [each for each in columns.read_as.items() if each not in self._said]
        if new and not columns.exact:
            new.sort(key=lambda each: each[0] != "question")
            parts = (f"{meaning}: {name if meaning in ('lists', 'options') else repr(name)}" for meaning, name in new)
            say(f"From {where}, reading " + "; ".join(parts) + ".")
        for warning in columns.warnings:
            if warning not in self._said:
                warn(f"{where}: {warning}")
        self._said.update(new, columns.warnings)
