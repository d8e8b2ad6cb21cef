"""How a problem becomes the chat that a model reads, and the template files of every other prompt."""

import re
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

from probekit.core.errors import ProbekitError
from probekit.core.files import create
from probekit.data.columns import ANSWER, is_chat
from probekit.data.context import cell_text, without_context
from probekit.data.records import fold
from probekit.data.text import parse_json, read_text

PLACEHOLDER = "{question}"
DEFAULT_TEMPLATE = PLACEHOLDER + "\n\nWork it out step by step, then give the final answer inside \\boxed{}."
TEMPLATES = sorted(Path(__file__).parents[1].glob("*/templates/*.txt"))  # each package keeps the prompts that it uses
_SOLVE_IT = re.compile(r"Please reason step by step,? and put your final answer within \\boxed\{\}\.?\s*$")
_LATEX = r"(?:\\[a-zA-Z]{2,}\*?(?:\[[^\]]*\])?|(?<=\w)[\^_])(?:\{(?:[^{}]|\{[^{}]*\})*\})+"
_FIELD = re.compile(rf"{_LATEX}|\{{\{{(?!question\}})(?P<typed>\w+)\}}\}}|(?<!\\)\{{(?P<name>\w[\w .-]*)\}}")
_SYSTEM = ("system", "system_prompt", "system_message")
_MEDIA = re.compile(r"(?:decoded)?(?:image|img|audio|video)s?(?:\d+|url|path|file)?")

Turns = Sequence[Mapping[str, Any]]  # each has a role and content, and may have tool calls


class Chat(NamedTuple):
    """All that goes through a model's chat template, in the order of `render_prompt`'s arguments."""

    message: str
    system: str | None = None
    history: Turns = ()
    tools: Sequence[Mapping[str, Any]] = ()
    tool_turns: Turns = ()  # the calls and results that follow the message
    variables: Mapping[str, Any] | None = None  # the template's own, and `today` if the date is not to be pinned


def chat_for(question: str, columns: Mapping[str, Any], system: str | None, template: str | None) -> Chat:
    """The one way from a problem or a trace, with the `columns` in its `extra`, to a prompt.

    `system` and `template` are the user's options. The system message takes the place of the row's own.
    """
    if media := next((name for name in columns if _MEDIA.fullmatch(fold(name)) and columns[name]), None):
        raise ProbekitError(
            f"The problem that begins {question[:60]!r} comes with {media!r}, and probekit gives a model text alone. "
            "Remove such rows, or remove that column to ask without it."
        )
    history = columns.get("history")
    question = without_context(question, columns, named_columns(system, columns) + named_columns(template, columns))
    return Chat(
        user_message(question, template, columns),
        system_message(columns) if system is None else fill_columns(system, question, columns),
        history if history and is_chat(history) else (),
        tool_definitions(columns),
    )


def system_message(columns: Mapping[str, Any]) -> str | None:
    """The row's own, which may be a list of parts with a `text` each."""
    for cell in _cells(_SYSTEM, columns):
        is_parts = isinstance(cell, list) and all(isinstance(part, dict) and "text" in part for part in cell)
        text = cell_text(cell) if is_parts else cell
        if isinstance(text, str) and text.strip():
            return text
    return None


def tool_definitions(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Of the tools that the model may call. A list of bare names defines none."""
    tools = next(filter(None, map(_definitions, _cells(("tools", "functions"), columns))), [])
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _definitions(cell: Any) -> list[dict[str, Any]]:
    """A cell holds one or a list, and either may be JSON text."""
    if isinstance(cell, str) and re.match(r"""\s*(?:\[\s*["']?)?\{""", cell):
        try:
            cell = parse_json(cell)
        except (ValueError, RecursionError):
            raise ProbekitError(f"The tools {cell!r:.60} are not valid JSON. Give a list of definitions.") from None
    if isinstance(cell, list):
        return [tool for item in cell for tool in ([item] if isinstance(item, dict) else _definitions(item))]
    return [cell] if isinstance(cell, dict) and ("name" in cell or "function" in cell) else []


def _cells(names: Sequence[str], columns: Mapping[str, Any]) -> list[Any]:
    found = (_column(name, columns) for name in names)
    return [columns[name] for name in found if name]


def user_message(question: str, template: str | None, columns: Mapping[str, Any] | None = None) -> str:
    """The default template is left off a question that already asks for a box."""
    if template is None:
        template = PLACEHOLDER if "\\boxed{}" in question else DEFAULT_TEMPLATE
    return fill_columns(template, question, columns or {})


def fill_columns(template: str, question: str, columns: Mapping[str, Any]) -> str:
    """With `{question}` and each `{column}` filled in. LaTeX stays as typed, and `{{name}}` gives `{name}`."""
    question = without_context(question, columns, named_columns(template, columns))

    def filled(field: re.Match[str]) -> str:
        if field["typed"]:
            return field[0][1:-1]
        if field["name"] in (None, "question"):
            return field[0].replace(PLACEHOLDER, question)
        column = _column(field["name"], columns)
        return cell_text(columns[column]) if column else field[0]

    return _FIELD.sub(filled, template)


def named_columns(template: str | None, columns: Mapping[str, Any]) -> list[str]:
    """Those of `columns` that the template names. Any other word in braces is refused, but for a single letter."""
    found = []
    for name in _fields(template or ""):
        if name == "question":
            continue
        if column := _column(name, columns):
            found.append(column)
        elif name.isidentifier() and len(name) > 1:
            remedy = f"The other columns are: {', '.join(columns) or 'none'}."
            if fold(name) in map(fold, ANSWER):
                remedy = "The reference is never filled in; to show it, copy it to a column of another name."
            raise ProbekitError(
                f"The prompt names {{{name}}}, which is no column that can be filled in. {remedy} "
                f"{PLACEHOLDER} holds the question with its context and choices. {{{{{name}}}}} keeps the braces."
            )
    return found


def _fields(template: str) -> list[str]:
    return [field["name"] for field in _FIELD.finditer(template) if field["name"]]


def _column(name: str, columns: Mapping[str, Any]) -> str | None:
    """A column that shares its name with a trace's field, as `id` does, has a prefix by now."""
    if name in columns:
        return name
    return next((each for each in columns if fold(each) in (fold(name), fold(f"source_{name}"))), None)


def fill(template: str, values: Mapping[str, str]) -> str:
    """In one pass, so that braces within a value stay text."""
    return _FIELD.sub(lambda field: values.get(field["name"], field[0]), template)


class Templates:
    """probekit's prompts, but for those that a file of the same name in `folder` replaces."""

    def __init__(self, folder: Path | None = None) -> None:
        self.texts = {path.stem: read_text(path).strip() for path in TEMPLATES}
        self.replaced: dict[str, str] = {}
        if folder is None:
            return
        paths = sorted(folder.glob("[!.]*.[tT][xX][tT]"))
        if not paths:
            raise ProbekitError(f"{folder} holds no .txt files. Fill it with `probekit templates --out {folder}`.")
        for path in paths:
            name = path.stem.lower()
            if name not in self.texts:
                listed = ", ".join(f"{name}.txt" for name in sorted(self.texts))
                raise ProbekitError(f"{path} is no template's name. Remove it, or use one of: {listed}.")
            text = read_text(path).strip()
            needed, given = set(_fields(self.texts[name])), set(_fields(text))
            if lost := needed - given:
                raise ProbekitError(f"{path} lacks {{{min(lost)}}}. Put it where that text should go.")
            if unknown := [each for each in given - needed if each.isidentifier() and len(each) > 1]:
                raise ProbekitError(
                    f"{path} names {{{min(unknown)}}}, which nothing fills in. Remove it. To show the model a column, "
                    f"give it to --context-column, which makes it part of {PLACEHOLDER}."
                )
            if text != self.texts[name]:
                self.texts[name] = self.replaced[name] = text

    def only(self, names: Iterable[str]) -> "Templates":
        """A copy in which no other can be used."""
        kept = copy(self)
        kept.texts = {name: self.texts[name] for name in names}
        return kept

    def __call__(self, name: str, **values: str) -> str:
        """A set's own request for a solution is left off the question, since it may contradict the prompt."""
        if "question" in values:
            values["question"] = _SOLVE_IT.sub("", values["question"]).rstrip()
        return fill(self.texts[name], values)


def copy_templates(out: Path) -> Path:
    for path in TEMPLATES:
        create(out / path.name, path.read_bytes())
    return out
