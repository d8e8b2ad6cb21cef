"""Rows that hold a chat, or a line of an OpenAI batch, as rows with plain columns."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from probekit.core.console import warn
from probekit.data.columns import BESIDE_A_CHAT, QUESTION, Columns, headings, is_chat, is_one_text
from probekit.data.context import cell_text
from probekit.data.memory import MemoryTable
from probekit.data.records import Record, follow
from probekit.data.tables import read_rows
from probekit.data.turns import read_turns

WORKED = ("solution",)
_CHATS = ("messages", "conversations", "conversation", "traj", "trajectory")
_PAIR = ("user", "assistant")
_OF_A_REPLY = {"reasoning_content": "reasoning", "tool_calls": "tool_calls"}  # a turn's key, and its column
_OF_A_REQUEST = {"tools": "tools", "functions": "tools", "instructions": "system"}


def plain_rows(
    rows: Iterable[Record],
    replies: Sequence[str],
    question: str | None = None,
    requests: Path | MemoryTable | None = None,
) -> Iterator[Record]:
    """`replies` names the columns that may hold a reply, and a chat's goes into the first if they are empty.

    `question` is the column that the user named, and `requests` has the questions of a batch's output.
    """
    asked = _by_id(requests) if requests else {}

    def with_question(row: Record) -> Record:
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
            yield _with_history(_unchat(row, replies, question))
        elif answers := _batch_answers(row):
            yield from (with_question(replace(row, cells=each)) for each in answers)
        else:
            failed.append(row.where)
    if failed:
        warn(f"left out {len(failed)} request(s) of the batch that failed, the first at {failed[0]}.")


def _unchat(row: Record, replies: Sequence[str], question: str | None) -> Record:
    """A row's own question and response come before its chat's. If the chat asks that question, the rest counts."""
    cells = _with_whole_chat(replace(row, cells=_request_cells(row.cells)), replies, question)
    filled = Columns(replace(row, cells={name: cell for name, cell in cells.items() if cell not in (None, "")}))
    prompt, replied = filled.find(*([question] if question else BESIDE_A_CHAT)), filled.find(*replies)
    chat = prompt if prompt and is_chat(cells[prompt]) else filled.find(*_CHATS)
    own = None if prompt is None or prompt == chat else str(cells[prompt]).strip()
    if chat is None or (own is not None and not is_chat(cells[chat])):
        return row
    turns, is_set = filled.as_list(cells[chat], chat) or [], replies == WORKED
    needs_no_chat = own is not None and (replied or is_set)
    is_same_reply = bool(replied) and is_chat(turns) and cells[replied or ""] == turns[-1].get("content")
    if needs_no_chat and own is not None:
        asking = [i for i, turn in enumerate(turns) if turn["role"] == "user" and own in cell_text(turn.get("content"))]
        if not asking:
            return row
        turns = turns if is_same_reply and not is_set else turns[: asking[-1] + 1]
    found = chat_parts(row, turns, chat)
    last_turn, reply = found.pop("question"), found.pop("reply", None)
    if reply is not None and not replied:
        found[replies[0]] = reply
    if is_set or (replied and not is_same_reply):
        found = {name: cell for name, cell in found.items() if name not in _OF_A_REPLY.values()}
    kept = {name: cell for name, cell in cells.items() if name in filled.rest or name not in found}
    kept = {name: cell for name, cell in kept.items() if name != chat or needs_no_chat}
    if found.get("system") and kept.get("system", found["system"]) != found["system"]:
        kept["source_system"] = kept.pop("system")  # the chat shows what the model was told
    if own is None:
        kept[prompt or "question"] = last_turn
    elif own != last_turn.strip() and own in whole_question(last_turn, found.get("history")) and not is_set:
        found["sent_message"] = last_turn
    origins = dict.fromkeys([*found, *([prompt or "question"] if own is None else [])], chat)
    return replace(row, cells=found | kept, origins=origins | dict(row.origins))


def _with_history(record: Record) -> Record:
    """A column of earlier turns may be in any layout of chats, or list pairs of a question and its reply."""
    columns = Columns(record)
    name = columns.find("history", "chat_history")
    if name is None:
        return record
    turns = record.cells[name]
    if isinstance(turns, str) and re.match(r"""\s*\[\s*[\[{(]\s*["']""", turns):
        turns = columns.as_list(turns, name)
    if not turns or not isinstance(turns, list):
        return record
    if all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in turns):
        turns = [{"role": role, "content": text} for pair in turns for role, text in zip(_PAIR, pair, strict=True)]
    elif all(isinstance(turn, dict) and {"from", "value"} <= turn.keys() for turn in turns):
        turns = read_turns(turns, record.where)
    return replace(record, cells=record.cells | {"history": turns}) if is_chat(turns) else record


def _request_cells(cells: dict[str, Any]) -> dict[str, Any]:
    """A line of a batch's input has its chat in `body`."""
    if not (isinstance(body := cells.get("body"), dict) and "custom_id" in cells):
        return cells
    turns = body.get("messages") or body.get("input") or body.get("prompt")
    cells = {name: cell for name, cell in cells.items() if name not in ("body", "method", "url")}
    cells["messages"] = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    return cells | {name: body[key] for key, name in _OF_A_REQUEST.items() if body.get(key)}


def _with_whole_chat(row: Record, replies: Sequence[str], question: str | None) -> dict[str, Any]:
    """A response that is itself some turns, with tool calls or thinking in them, is joined to its prompt."""
    columns = Columns(row)
    reply = columns.find(*replies)
    if not reply or not is_chat(turns := row.cells[reply]) or is_one_text(turns):
        return row.cells
    name = columns.find(*([question] if question else (*_CHATS, *BESIDE_A_CHAT))) or "messages"
    asked = row.cells.get(name)
    if turns[0]["role"] in ("system", "user"):  # it repeats the prompt
        asked = []
    asked = asked if isinstance(asked, list) else [{"role": "user", "content": asked}]
    return {key: cell for key, cell in row.cells.items() if key != reply} | {name: [*asked, *turns]}


def chat_parts(row: Record, chat: list[Any], name: str) -> dict[str, Any]:
    """Its last user's turn as `question`, and any `system`, `history`, `tool_turns` and `reply`.

    `history` comes before the question, and `tool_turns` after it. A reply may have `reasoning` and `tool_calls`.
    """
    turns, found = read_turns(chat, row.where), dict[str, Any]()
    if turns and turns[0]["role"] == "system":
        found["system"] = turns.pop(0)["content"]
    if turns and turns[-1]["role"] == "assistant":
        found |= _reply_parts(turns.pop(), "reply")
    asking = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
    if asking is None or turns[-1]["role"] not in ("user", "tool"):
        raise row.error(f"{name} must end with a user's turn or a tool's result, or with one and the reply to it.")
    around = {"history": turns[:asking], "tool_turns": turns[asking + 1 :]}
    return found | {"question": turns[asking]["content"]} | {name: part for name, part in around.items() if part}


def whole_question(question: str, history: Any) -> str:
    """What tells problems apart: two chats may well end with the same words."""
    if not is_chat(history):
        return question
    return "\n\n".join([*(str(turn.get("content") or "") for turn in history), question])


def _reply_parts(turn: dict[str, Any], name: str) -> dict[str, Any]:
    return {name: turn["content"]} | {column: turn[key] for key, column in _OF_A_REPLY.items() if key in turn}


def _batch_answers(row: Record) -> list[dict[str, Any]]:
    """The cells of each choice. There are none if the request failed."""
    response = row.cells.get("response") or {}
    if row.cells.get("error") or not response or response.get("status_code", 200) != 200:
        return []
    body = response.get("body") or response
    choices = follow(body, "choices")
    if isinstance(output := follow(body, "output"), list):  # of the Responses API
        messages, calls = (
            [item for item in output if follow(item, "type") == kind] for kind in ("message", "function_call")
        )
        parts = [part for item in messages if isinstance(item.get("content"), list) for part in item["content"]]
        message = {"content": [follow(part, "refusal") or part for part in parts], "tool_calls": calls}
        choices = [{"message": message, "finish_reason": "length" if body.get("status") == "incomplete" else "stop"}]
    if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
        raise row.error("the response has no choices. probekit reads batches of chats, completions and responses.")
    shared = {name: cell for name, cell in row.cells.items() if name not in ("id", "response", "error")}
    answers = []
    for index, choice in enumerate(choices):
        message = choice["message"] if isinstance(choice.get("message"), dict) else {"content": choice.get("text")}
        turn = read_turns([message | {"role": "assistant"}], row.where)[-1]
        own = {"id": f"{shared['custom_id']}{f'-{index}' if choices[1:] else ''}", **_reply_parts(turn, "response")}
        answers.append(shared | own | {"finish_reason": choice.get("finish_reason")})
    return answers


def _by_id(path: Path | MemoryTable) -> dict[str, Record]:
    asked: dict[str, Record] = {}
    for row in plain_rows(read_rows(path, headings(None)), WORKED):
        if (name := Columns(row).text("custom_id", "id", "problem_id")) is None or name in asked:
            raise row.error("each request needs a custom_id of its own.")
        asked[name] = row
    return asked
