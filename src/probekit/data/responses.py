"""Finding the model's responses in a record, which may hold several."""

import re
from collections.abc import Iterator
from typing import Any

from probekit.core.files import check_version
from probekit.data.columns import ANSWER, LABEL, PREDICTION, QUESTION, RESPONSE, Columns, is_chat, is_list_of_texts
from probekit.data.context import CONTEXT_COLUMNS, cell_text, is_usual_context, texts_in
from probekit.data.options import ColumnOptions
from probekit.data.parts import step_texts
from probekit.data.problems import ALIASES
from probekit.data.records import Record, fold
from probekit.data.traces import FORMAT_VERSION

_STEPS = ("steps", "reasoning_steps", "solution_steps", "response_steps", "model_steps", "cot_steps", "step_list")
_OF_STEPS = re.compile("step|sentences|paragraphs|lines|^thoughts$")  # a column that the user names, by folded name
_KNOWN = {
    fold(name)
    for names in (QUESTION, ANSWER, LABEL, ("id", "trace_id", "problem_id", "model", "body", "system", "reasoning"))
    for name in (*names, "finish_reason", "stop_reason", "choices", "options", "prompt_token_ids", "response_token_ids")
}
_OF_THE_PROMPT = ("history", "tool_turns", "tools", "functions", CONTEXT_COLUMNS)  # lists that all responses share
_NO_RESPONSES = "`extract` also takes questions alone, with --pool prompt, and plain texts, with --text-column."
_ABOUT_THE_PROBLEM = {"doc", "meta", "metadata", "extrainfo", "info", "rewardmodel", "source", "original"}


def _response_column(columns: Columns, named: str | None, reference: str | None, optional: bool) -> str | None:
    """`solution` counts only beside a label or a model's name, and no other text: in most files it is the set's own."""
    if named:
        columns.require("--response-column", named)
        return columns.find(named)
    name, prediction = (
        columns.find(*(each for each in names if fold(each) != fold(reference or "")))
        for names in (RESPONSE, PREDICTION)
    )
    steps = steps_column(columns)
    if steps and prediction and cell_text(columns.rest[prediction]) not in cell_text(columns.rest[steps]):
        steps = None  # they are the set's own
    if name or steps or prediction:
        return name or steps or prediction
    name = columns.find("solution")
    if not name or fold(reference or "") == "solution" or _nested(columns):
        return None
    others = (column for column, cell in columns.rest.items() if fold(column) not in _KNOWN and any(texts_in(cell)))
    other = next(others, None)
    if other or not columns.find(*LABEL, "model"):
        if optional:
            return None
        beside = f", and {other!r} holds text too" if other else ""
        raise columns.record.missing(
            "response column",
            f"{name!r} is usually a data set's own worked solution{beside}. Name the model's replies with "
            f"--response-column, or make some with `probekit generate`. {_NO_RESPONSES}",
        )
    return name


def steps_column(columns: Columns) -> str | None:
    """The column of a list whose items make one response. Beside a list of `labels`, `completions` is one."""
    name = columns.find(*_STEPS)
    if name is None and isinstance(columns.peek("labels"), list) and columns.find("prompt"):
        name = columns.find("completions")
    cell = columns.rest.get(name or "")
    return name if (isinstance(cell, list) or is_list_of_texts(cell)) and not columns.exact else None


def _joined(steps: list[Any]) -> str:
    """Each step is a paragraph."""
    return "\n\n".join(step_texts(steps))


def samples_of(record: Record, named: str | None, options: ColumnOptions, optional: bool = False) -> list[Columns]:
    """One set of columns for each response in the record, which is then named `response`.

    `named` is the user's --response-column. An `optional` response is empty if there is no column for it.
    """
    columns = Columns(record, exact=record.is_native)
    if columns.rest.pop("format_version", None) not in (None, "") and not record.is_native:
        check_version(record.cells, FORMAT_VERSION, record.where)
    name = _response_column(columns, named, options.answer_column, optional)
    if name is None and (_nested(columns) or not optional):
        return list(_nested_samples(columns))
    responses = "" if name is None else _take_responses(columns, name, is_named=bool(named))
    if isinstance(responses, list) and not is_chat(responses):
        return list(_listed_samples(columns, responses, options))
    columns.rest["response"] = responses
    return [columns]


def _take_responses(columns: Columns, name: str, is_named: bool) -> Any:
    """One response, or a list of them."""
    has_steps = name == steps_column(columns) or (is_named and _OF_STEPS.search(fold(name)))
    responses = columns.take_as("response", name)
    if has_steps and (isinstance(responses, list) or _is_listing(responses)):
        columns.rest["steps"] = steps = columns.as_list(responses, name) or []
        is_several = bool(steps) and all(isinstance(each, list) for each in steps)
        responses = list(map(_joined, steps)) if is_several else _joined(steps)
    elif fold(name).endswith("s") and _is_listing(responses):  # as a CSV cell holds a list
        responses = columns.as_list(responses, name)
        for label in (columns.find(*LABEL), columns.find("score", "scores"), columns.find("finish_reason")):
            if label and _is_listing(columns.rest[label]):
                columns.rest[label] = columns.as_list(columns.rest[label], label)
    if other := columns.find("response"):  # the user named another
        columns.rest["source_response"] = columns.rest.pop(other)
        columns.take("response_token_ids")
    return responses


def _listed_samples(columns: Columns, responses: list[Any], options: ColumnOptions) -> Iterator[Columns]:
    """Any other list of the same length is dealt out among them, unless it belongs to the problem."""
    shared = {columns.find("choices", "options"), columns.find(*QUESTION), columns.find(ALIASES), *_OF_THE_PROMPT}
    shared.add(columns.find(options.answer_column) if options.answer_column else columns.find(*ANSWER))
    shared.update(options.context_column or ())
    parallel = {
        name: cell
        for name, cell in columns.rest.items()
        if isinstance(cell, list) and len(cell) == len(responses) and not (name in shared or is_usual_context(name))
        if not (name == "prompt_token_ids" and cell and isinstance(cell[0], int))
    }
    scores = parallel.get(columns.find("score", "scores") or "")
    if scores and not columns.find(*LABEL) and all(isinstance(score, int) and score in (0, 1) for score in scores):
        parallel["correct"] = scores
    for index, response in enumerate(responses):
        sample = {name: cell[index] for name, cell in parallel.items()} | {"response": response}
        yield _sample(columns, sample, None if columns.find("id") in parallel else index)


def _is_listing(cell: Any) -> bool:
    return isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]")


def _nested(columns: Columns) -> dict[str, Columns]:
    cells = {name: cell for name, cell in columns.rest.items() if isinstance(cell, dict)}
    inner = {name: Columns(Record(columns.record.where, cell)) for name, cell in cells.items()}
    return {
        name: each
        for name, each in inner.items()
        if fold(name) not in _KNOWN
        if each.find(*RESPONSE) or (each.find("solution") and fold(name) not in _ABOUT_THE_PROBLEM)
    }


def _nested_samples(columns: Columns) -> Iterator[Columns]:
    """Records such as {"question": ..., "small_model": {"solution": ..., "is_correct": ...}, ...}."""
    nested = _nested(columns)
    if not nested:
        raise columns.record.missing(
            "response column",
            f"Name it with --response-column, or make traces with `probekit generate`. {_NO_RESPONSES}",
        )
    for name in nested:
        del columns.rest[name]
    for name, inner in nested.items():
        key = inner.find(*RESPONSE, "solution") or ""
        columns.read_as["response"] = repr(f"{name}.{key}")
        yield _sample(columns, {"response": inner.take(key), "sample": name} | inner.rest, name)


def _sample(shared: Columns, cells: dict[str, Any], suffix: int | str | None) -> Columns:
    columns = Columns(shared.record, shared.exact)
    columns.rest, columns.read_as = shared.rest | cells, dict(shared.read_as)
    record_id = None if suffix is None else columns.text("id")
    if record_id:
        columns.rest["id"] = f"{record_id}-{suffix}"
    return columns
