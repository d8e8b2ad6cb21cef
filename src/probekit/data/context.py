"""The passage, table or other text that a question is about, which goes before it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from probekit.data.columns import Columns
from probekit.data.records import fold

CONTEXT_COLUMNS = "context_columns"  # the key in `extra` of the columns that the question begins with
NO_CONTEXT = "none"
# In the order in which they are put. Columns that may give the answer away, such as `explanation`, are not among them.
_USUAL = (
    *("instruction", "instructions", "background", "situation", "context", "contexts", "ctxs", "retrieved_contexts"),
    *("retrieved_passages", "knowledge", "passage", "passages", "passage_text", "article", "abstract", "story"),
    *("narrative", "document", "documents", "paragraph", "paragraphs", "excerpt", "dialogue", "dialogue_history"),
    *("transcript", "premise", "premises", "schema", "sql_context", "pre_text", "table_title", "table_caption"),
    *("table", "tables", "post_text", "body", "input"),
)
_USUAL_FOLDED = frozenset(map(fold, _USUAL))
_MAY_BE_THE_PROMPT = ("input", "instruction", "transcript", "dialogue", "body")  # if they hold the question
_TEXT_KEYS = ("text", "content", "contents", "page_content", "paragraph_text", "passage_text", "contexts", "sentences")


def is_usual_context(name: str) -> bool:
    return fold(name) in _USUAL_FOLDED


def cell_text(cell: Any) -> str:
    """A list has an item on each line, and a list of lists is a table. An object with a text gives its title and text.

    Its other keys are left out, since sets keep their annotations there, such as `has_answer`.
    """
    if isinstance(cell, dict):
        if text := next((cell[key] for key in _TEXT_KEYS if key in cell), None):
            title = cell.get("title")
            if isinstance(title, list) and isinstance(text, list) and len(title) == len(text):  # by column
                return cell_text([{"title": name, "text": each} for name, each in zip(title, text, strict=True)])
            return "\n".join(filter(None, map(cell_text, (title, text))))
        if "header" in cell and isinstance(cell.get("rows"), list):
            return cell_text([cell["header"], *cell["rows"]])
        return "\n".join(f"{key}: {_in_one_row(value)}" for key, value in cell.items())
    if isinstance(cell, list):
        gap = "\n\n" if any(isinstance(each, dict) for each in cell) else "\n"
        return gap.join(filter(None, map(_in_one_row, cell)))
    return "" if cell is None else str(cell).strip()


def _in_one_row(cell: Any) -> str:
    return " | ".join(map(cell_text, cell)) if isinstance(cell, list) else cell_text(cell)


def texts_in(cell: Any) -> Iterator[str]:
    if isinstance(cell, list | dict):
        for each in cell.values() if isinstance(cell, dict) else cell:
            yield from texts_in(each)
    elif isinstance(cell, str) and cell.strip():
        yield cell


def take_context(columns: Columns, question: str, named: Sequence[str], was_sampled: bool) -> str:
    """The text to put before the question. The columns stay, and `context_columns` lists those that were put there.

    `named` is --context-column. `was_sampled` says that probekit has already put this very question to a model.
    """
    added = _added(columns.rest)
    usual = [] if was_sampled or CONTEXT_COLUMNS in columns.rest else _usual_columns(columns, question)
    chosen = []
    for name in named:
        if column := columns.record.find(name):
            chosen.append(column)
        elif name != NO_CONTEXT:
            raise columns.record.missing(f"column {name!r}", "Give one of them to --context-column.")
    if usual and NO_CONTEXT in named:
        columns.rest[CONTEXT_COLUMNS], usual = added, []
    wanted = dict.fromkeys([*(name for name in usual if name not in chosen), *chosen])
    new = [name for name in wanted if name not in added and cell_text(columns.rest.get(name))]
    if new and was_sampled:
        raise columns.record.error(
            f"this response was sampled without {new[0]!r}. Leave --context-column out, or give it to `generate`."
        )
    if new:
        columns.rest[CONTEXT_COLUMNS] = new + added
        columns.read_as["context"] = repr(", ".join(columns.record.origins.get(name, name) for name in new))
    return _before(columns.rest, new)


def without_context(question: str, columns: Mapping[str, Any], names: Sequence[str]) -> str:
    """The question without these columns, for a template that puts them elsewhere."""
    added = _added(columns)
    opening = _before(columns, added)
    if not question.startswith(opening):
        return question
    return _before(columns, [name for name in added if name not in names]) + question.removeprefix(opening)


def _added(columns: Mapping[str, Any]) -> list[str]:
    return list(texts_in(columns.get(CONTEXT_COLUMNS)))


def _before(columns: Mapping[str, Any], names: Sequence[str]) -> str:
    return "".join(f"{cell_text(columns.get(name))}\n\n" for name in names)


def _usual_columns(columns: Columns, question: str) -> list[str]:
    """Those that hold text which the question, or the chat around it, does not."""
    found = {fold(name): name for name in columns.rest if is_usual_context(name)}
    if not found:
        return []
    around = [columns.rest.get(name) for name in ("system", "history", "tool_turns")]
    seen, new = " ".join(" ".join(texts_in([question, *around])).split()), []
    for name in filter(None, (found.get(fold(each)) for each in _USUAL)):
        cell = columns.rest[name]
        text = cell_text(cell)
        is_ids = not re.search(r"[^\d\s.,\[\]]", text) and "table" not in fold(name)  # a passage's, or tokens'
        is_the_prompt = fold(name) in _MAY_BE_THE_PROMPT and question.partition("\n\n")[0] in text
        is_seen = all(" ".join(line.split()) in seen for line in text.splitlines())
        if not (is_ids or isinstance(cell, bool) or is_the_prompt or is_seen):
            new.append(name)
            seen += " " + " ".join(text.split())
    return new
