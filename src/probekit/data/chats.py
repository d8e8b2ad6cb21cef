"""Rows that hold a chat, or a line of an OpenAI batch, as rows with plain columns."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from probekit.core.console import warn
from probekit.data.columns import BESIDE_A_CHAT, QUESTION, Columns, headings, is_chat
from probekit.data.memory import MemoryTable
from probekit.data.rows import Row
from probekit.data.tables import read_rows

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
WORKED = ("solution",)
_CHATS = ("messages", "conversations", "conversation")


def plain_rows(
    rows: Iterable[Row], replies: Sequence[str], question: str | None = None, requests: Path | MemoryTable | None = None
) -> Iterator[Row]:
    """`replies` names the columns that may hold a reply, and a chat's goes into the first if they are empty.

    `question` is the column that the user named, and `requests` has the questions of a batch's output.
    """
    asked = _by_id(requests) if requests else {}

    def with_question(row: Row) -> Row:
        if requests:
            if (name := str(row.cells["custom_id"])) not in asked:
                raise row.error(f"{requests} has no request {name!r}. Give the file that this batch was made from.")
            return replace(row, cells=asked[name].cells | row.cells)
        row = _unchat(row, ("response",), question)
        if Columns(row).find(*QUESTION, question or "") is None:
            raise row.error(
                "a batch's output holds no questions. Give its input file, or a table with custom_id, question and "
                "answer, as --requests."
            )
        return row

    failed = []
    for row in rows:
        cells = row.cells
        if "format_version" in cells or not cells:
            yield row
        elif "custom_id" not in cells or not (isinstance(cells.get("response"), dict) or cells.get("error")):
            yield _unchat(row, replies, question)
        elif answers := _batch_answers(row):
            yield from (with_question(replace(row, cells=each)) for each in answers)
        else:
            failed.append(row.where)
    if failed:
        warn(f"left out {len(failed)} request(s) of the batch that failed, the first at {failed[0]}.")


def _unchat(row: Row, replies: Sequence[str], question: str | None) -> Row:
    """A row's own columns come before what its chat says."""
    cells = row.cells
    if isinstance(body := cells.get("body"), dict) and "custom_id" in cells:  # a line of a batch's input
        turns = body.get("messages") or body.get("input") or body.get("prompt")
        cells = {name: cell for name, cell in cells.items() if name not in ("body", "method", "url")}
        cells["messages"] = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    filled = Columns(replace(row, cells={name: cell for name, cell in cells.items() if cell not in (None, "")}))
    prompt, replied = filled.find(*([question] if question else BESIDE_A_CHAT)), filled.find(*replies)
    chat = prompt if prompt and is_chat(cells[prompt]) else filled.find(*_CHATS)
    if chat is None or (prompt not in (None, chat) and (replied or replies == WORKED or not is_chat(cells[chat]))):
        return row
    found = chat_parts(row, filled.as_list(cells[chat], chat) or [], chat)
    if (reply := found.pop("reply", None)) is not None and not replied:
        found[replies[0]] = reply
    else:
        found.pop("reasoning", None)
    last_turn = found.pop("question")
    kept = {name: cell for name, cell in cells.items() if name != chat and (name in filled.rest or name not in found)}
    if prompt in (None, chat):
        kept[prompt or "question"] = last_turn
    origins = dict.fromkeys([*found, *([prompt or "question"] if prompt in (None, chat) else [])], chat)
    return replace(row, cells=found | kept, origins=origins | dict(row.origins))


def chat_parts(row: Row, chat: list[Any], name: str) -> dict[str, Any]:
    """Its `question`, and any `system`, `history`, `reply` and `reasoning`."""
    turns, found = [_turn(row, turn) for turn in chat], dict[str, Any]()
    if turns and turns[0]["role"] == "system":
        found["system"] = turns.pop(0)["content"]
    if turns and turns[-1]["role"] == "assistant":
        last = turns.pop()
        found |= {"reply": last["content"]} | ({"reasoning": last["reasoning"]} if last["reasoning"] else {})
    if not turns or turns[-1]["role"] != "user":
        raise row.error(f"{name} must end with a user's turn, or with one and the reply to it.")
    found["question"] = turns.pop()["content"]
    return found | ({"history": [{key: turn[key] for key in ("role", "content")} for turn in turns]} if turns else {})


def whole_question(question: str, history: Any) -> str:
    """What tells problems apart: two chats may well end with the same words."""
    return "\n\n".join([*(turn["content"] for turn in history), question]) if is_chat(history) else question


def _turn(row: Row, turn: Any) -> dict[str, str]:
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(role, str):
        raise row.error(f"each turn of a chat needs a role and content, unlike {turn!r:.40}.")
    content = turn.get("content", turn.get("value")) or ""
    parts = content if isinstance(content, list) else [{"text": content}]
    thoughts = [part for part in parts if isinstance(part, dict) and part.get("type") in ("reasoning", "thinking")]
    thinking = "".join(str(part.get(part["type"]) or "") for part in thoughts if not part.get("redacted"))
    parts = [part for part in parts if part not in thoughts]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise row.error("a turn of the chat holds something other than text, which probekit cannot replay. Remove it.")
    return {
        "role": _ROLES.get(role.lower(), role.lower()),
        "content": "".join(part["text"] for part in parts),
        "reasoning": turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking") or thinking,
    }


def _batch_answers(row: Row) -> list[dict[str, Any]]:
    """The cells of each choice. There are none if the request failed."""
    response = row.cells.get("response") or {}
    if row.cells.get("error") or not response or response.get("status_code", 200) != 200:
        return []
    body = response.get("body") or response
    choices = body.get("choices")
    if isinstance(output := body.get("output"), list):  # of the Responses API
        parts = [part for item in output if item.get("type") == "message" for part in item["content"] if "text" in part]
        choices = [{"text": parts, "finish_reason": "length" if body.get("status") == "incomplete" else "stop"}]
    if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
        raise row.error("the response has no choices. probekit reads batches of chats, completions and responses.")
    shared = {name: cell for name, cell in row.cells.items() if name not in ("id", "response", "error")}
    answers = []
    for index, choice in enumerate(choices):
        turn = _turn(row, {"role": "assistant", "content": choice.get("text")} | (choice.get("message") or {}))
        own = {"id": f"{shared['custom_id']}{f'-{index}' if choices[1:] else ''}", "response": turn["content"]}
        answers.append(shared | own | {"reasoning": turn["reasoning"], "finish_reason": choice.get("finish_reason")})
    return answers


def _by_id(path: Path | MemoryTable) -> dict[str, Row]:
    asked: dict[str, Row] = {}
    for row in plain_rows(read_rows(path, headings(None)), WORKED):
        if (name := Columns(row).text("custom_id", "id", "problem_id")) is None or name in asked:
            raise row.error("each request needs a custom_id of its own.")
        asked[name] = row
    return asked
