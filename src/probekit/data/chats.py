"""Rows that hold a chat, or a line of an OpenAI batch, as rows with plain columns."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from probekit.console import warn
from probekit.data.columns import QUESTION, Columns, headings
from probekit.data.tables import Row, read_rows
from probekit.errors import ProbekitError

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_CHATS = ("messages", "conversations", "conversation")


def plain_rows(rows: Iterable[Row], reply: str, requests: Path | None = None) -> Iterator[Row]:
    """A chat's last reply goes into the column `reply`. `requests` has the questions of a batch's output."""
    asked, failed = _by_id(requests) if requests else None, []
    for row in rows:
        if "format_version" in row.cells:
            yield row
        elif "custom_id" not in row.cells or not isinstance(row.cells.get("response", ""), dict | None):
            yield _unchat(row, reply)
        elif answers := _batch_answers(row):
            yield from (_with_question(replace(row, cells=cells), asked, requests) for cells in answers)
        else:
            failed.append(row.where)
    if failed:
        warn(f"left out {len(failed)} request(s) of the batch that failed, the first at {failed[0]}.")


def _unchat(row: Row, reply: str) -> Row:
    cells = row.cells
    if isinstance(body := cells.get("body"), dict) and "custom_id" in cells:  # a line of a batch's input
        kept = {name: cell for name, cell in cells.items() if name not in ("body", "method", "url")}
        cells = kept | {"messages": body.get("messages") or body.get("input") or body.get("prompt")}
        if isinstance(cells["messages"], str):
            cells["messages"] = [{"role": "user", "content": cells["messages"]}]
    columns = Columns(replace(row, cells=cells))
    if (name := columns.find(*_CHATS)) is None or cells[name] in (None, ""):
        return row
    turns = [_turn(row, turn) for turn in columns.as_list(columns.rest.pop(name), name) or ()]
    found: dict[str, Any] = {}
    if turns and turns[0]["role"] == "system":
        found["system"] = turns.pop(0)["content"]
    if turns and turns[-1]["role"] == "assistant":
        last = turns.pop()
        found |= {reply: last["content"]} | ({"reasoning": last["reasoning"]} if last["reasoning"] else {})
    if not turns or turns[-1]["role"] != "user":
        raise row.error(f"{name} must end with a user's turn, or with one and the reply to it.")
    question = turns.pop()["content"]
    if turns:
        found["history"] = [{"role": turn["role"], "content": turn["content"]} for turn in turns]
    # The chat is what the model saw, so it takes the place of a column that holds the bare problem.
    rest = {f"source_{key}" if key == columns.find("question") else key: cell for key, cell in columns.rest.items()}
    return replace(row, cells={"question": question} | {k: v for k, v in found.items() if not columns.find(k)} | rest)


def _turn(row: Row, turn: Any) -> dict[str, str]:
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(role, str):
        raise row.error(f"each turn of a chat needs a role and content, unlike {turn!r:.40}.")
    content = turn.get("content", turn.get("value")) or ""
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise row.error("a turn of the chat holds something other than text, which probekit cannot replay. Remove it.")
    return {
        "role": _ROLES.get(role.lower(), role.lower()),
        "content": "".join(part["text"] for part in parts),
        "reasoning": turn.get("reasoning_content") or turn.get("reasoning") or "",
    }


def _batch_answers(row: Row) -> list[dict[str, Any]]:
    """The cells of each choice. There are none if the request failed."""
    response = row.cells["response"] or {}
    if row.cells.get("error") or not response or response.get("status_code", 200) != 200:
        return []
    choices = (response.get("body") or response).get("choices")
    if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
        raise row.error("the response has no choices. probekit reads batches of chat completions and of completions.")
    shared = {name: cell for name, cell in row.cells.items() if name not in ("id", "response", "error")}
    answers = []
    for index, choice in enumerate(choices):
        turn = _turn(row, {"role": "assistant", "content": choice.get("text")} | (choice.get("message") or {}))
        own = {"id": f"{shared['custom_id']}{f'-{index}' if choices[1:] else ''}", "response": turn["content"]}
        answers.append(shared | own | {"reasoning": turn["reasoning"], "finish_reason": choice.get("finish_reason")})
    return answers


def _with_question(row: Row, asked: dict[str, Row] | None, requests: Path | None) -> Row:
    name = str(row.cells["custom_id"])
    if asked is not None:
        if name not in asked:
            raise row.error(f"{requests} has no request {name!r}. Give the file that this batch was made from.")
        return replace(row, cells=asked[name].cells | row.cells)
    row = _unchat(row, "solution")
    if Columns(row).find(*QUESTION) is None:
        raise row.error(
            "a batch's output holds no questions. Give its input file, or a table with custom_id, question and "
            "answer, as --requests."
        )
    return row


def _by_id(path: Path) -> dict[str, Row]:
    asked: dict[str, Row] = {}
    for row in plain_rows(read_rows(path, headings(None)), "solution"):
        if (name := Columns(row).text("custom_id", "id", "problem_id")) is None or name in asked:
            raise ProbekitError(f"{row.where}: each request needs a custom_id of its own.")
        asked[name] = row
    return asked
