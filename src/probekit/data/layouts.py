"""From rows in any layout to the parts of a problem, and telling the user how they were read."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from probekit.core.console import say, warn
from probekit.data.chats import whole_question
from probekit.data.choices import Choices, shuffled, take_choices, wrong_options
from probekit.data.columns import ANSWER, Columns, is_chat, is_list_of_texts, take_question
from probekit.data.context import take_context
from probekit.data.logs import Logs
from probekit.data.options import ColumnOptions
from probekit.data.problems import ALIASES, question_hash
from probekit.data.references import final_reference
from probekit.data.rows import Row, fold, follow
from probekit.data.sheets import DateCell

# 2,5 or 1.250, but not 1,250.
_CONTINENTAL = re.compile(r"-?(?:(?![1-9]\d{0,2},\d{3}$)[\d.\s]+,\d+|[1-9]\d{0,2}(?:\.\d{3})+)")
_ANSWER_OBJECT = ("value", "text", "target", "answer", "ground_truth", "aliases")  # TriviaQA's, SQuAD's and verl's
_NESTED = {"question": "question.stem", "choices": "question.choices"}  # AI2's


@dataclass(frozen=True)
class Asked:
    problem_id: str
    question: str  # the whole text, with any choices
    answer: str | None  # as the file gives it, or a choice's letter
    choices: tuple[str, ...]
    has_own_id: bool


def flattened(rows: Iterable[Row], named: Sequence[str | None], as_problems: bool) -> Iterator[Row]:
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


def _followed(row: Row, paths: Iterable[str | None]) -> dict[str, Any]:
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


def _unnested(row: Row) -> Row:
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
    accepted = _references(columns, value, options.answer_lists or ("all" if choices.texts else None))
    answer, others = next(iter(accepted), None), accepted[1:]
    if others and columns.find(ALIASES):
        others += _references(columns, columns.take(ALIASES), "any")
    if others or (options.answer_column and columns.exact and ALIASES in columns.rest):
        columns.rest[ALIASES] = others
    if columns.exact:
        pass
    elif choices.texts:
        is_index = bool(columns.find("subject")) or fold(name or "") in ("gold", "label", "answerindex")  # MMLU, ARC
        if answer and not (isinstance(value, list) and value[1:]):
            answer = choices.letter(columns, final_reference(answer), isinstance(value, int), is_index)
        stem = question = choices.added_to(question)
    elif answer and seed is not None and (wrong := list(filter(None, map(columns.text, wrong_options(columns))))):
        choices, letter = shuffled([answer, *wrong], question, seed)
        stem = Choices(tuple(sorted(choices.texts))).added_to(question)
        question, answer = choices.added_to(question), letter
        columns.read_as["options"] = "the right and the wrong answers, shuffled by the seed"
    elif answer and not others and (listing := columns.find(ALIASES, "answer_aliases")):
        aliases = _references(columns, columns.take_as("other accepted answers", listing), "any")
        columns.rest[ALIASES] = aliases
    was_asked = seed is None and columns.exact and bool(columns.peek("prompt") or columns.peek("prompt_token_ids"))
    context = take_context(columns, question, options.context_column or (), was_asked)
    given, history = (columns.text("problem_id") or "").strip(), columns.rest.get("history")
    if context and columns.exact and given == question_hash(whole_question(stem, history)):
        given = ""  # it was derived without the context
    problem_id = given or question_hash(whole_question(context + stem, history))
    return Asked(problem_id, context + question, answer, choices.texts, bool(given))


def _references(columns: Columns, value: Any, lists: str | None) -> list[str]:
    """The accepted answers, of which the first is the one to show."""
    if isinstance(value, DateCell):
        raise columns.row.error(
            f"Excel holds this answer as a date or a time ({value}), which it makes of 1/2 too. "
            "Format the column as text, and type the answer again."
        )
    if isinstance(value, dict) and not set(map(fold, value)).isdisjoint(map(fold, _ANSWER_OBJECT)):
        parts = (follow(value, key) for key in _ANSWER_OBJECT)
        return list(dict.fromkeys(each for part in parts for each in _references(columns, part, "any")))
    if is_list_of_texts(value) and not columns.exact:
        value = columns.as_list(value, "answer")
    if isinstance(value, list) and not is_chat(value):
        if any(isinstance(part, list) for part in value) and len(value) > 1:
            raise columns.row.error("the answer is a list of lists. Give one list of accepted answers.")
        texts = [each for part in value for each in _references(columns, part, lists)]
        if lists == "all":
            return [", ".join(texts)] if texts else []
        if texts[1:] and not lists:
            columns.read_as["lists"] = "accepted answers, of which any one is right (see --answer-lists)"
            if not any(re.search(r"[^\W\d]{3}", re.sub(r"\\[a-z]+", "", text)) for text in texts):
                columns.warnings.append(
                    "a list of numbers or formulas is read as accepted answers, so any one of them is right. If they "
                    "are the parts of one answer, such as an equation's roots, pass --answer-lists all."
                )
        return list(dict.fromkeys(texts))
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
