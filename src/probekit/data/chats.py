"""Records that hold a chat, as records with a column for each of its parts."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from probekit.data.columns import BESIDE_A_CHAT, PREDICTION, Columns, is_chat, is_one_text
from probekit.data.context import cell_text
from probekit.data.records import Record
from probekit.data.traces import RESPONSE_TURNS
from probekit.data.turns import read_turns

CHAT = ("messages", "conversations", "conversation", "traj", "trajectory")
_LATER = "later_turns"  # after the assistant's last, on whose tokens they can have no effect
_PAIR = ("user", "assistant")
_OF_A_REPLY = {"reasoning_content": "reasoning", "tool_calls": "tool_calls"}  # a turn's key, and its column


def unpack_chat(record: Record, question_column: str | None, replies: Sequence[str] | None) -> Record:
    """`replies` names the columns that may hold a response, and a chat's reply goes into the first if they are empty.

    It is None for a set, in which that reply is the worked solution.
    """
    if record.is_native:  # whose history is text if it was exported to CSV
        return _with_history(record) if isinstance(record.cells.get("history"), str) else record
    is_set, replies = replies is None, replies or ["solution"]
    record, given = _with_whole_chat(record, question_column, replies)
    return _with_history(_with_chat_parts(record, question_column, replies, is_set, given))


def _with_whole_chat(record: Record, question_column: str | None, replies: Sequence[str]) -> tuple[Record, int | None]:
    """A response that is itself some turns is joined to its prompt. It then gives the number of the prompt's turns."""
    reply = record.find(*replies)
    turns = record.cells[reply] if reply else []
    if not is_chat(turns) or is_one_text(turns):
        return record, None
    name = record.find(*([question_column] if question_column else (*CHAT, *BESIDE_A_CHAT))) or "messages"
    prompt = [] if turns[0]["role"] in ("system", "user") else record.cells.get(name)  # the turns may repeat it
    chat = prompt + turns if isinstance(prompt, list) else [{"role": "user", "content": prompt}, *turns]
    cells = {key: cell for key, cell in record.cells.items() if key != reply} | {name: chat}
    return replace(record, cells=cells), len(chat) - len(turns)


def _with_chat_parts(
    record: Record, question_column: str | None, replies: Sequence[str], is_set: bool, given: int | None
) -> Record:
    """A record's own question and response come before its chat's. If the chat asks that question, the rest counts.

    `given` is how many of the turns are the prompt's, if that is known.
    """
    cells = record.cells
    filled = [name for name, cell in cells.items() if cell not in (None, "")]
    prompt_column = record.find(*([question_column] if question_column else BESIDE_A_CHAT), among=filled)
    reply_column = record.find(*replies, among=filled) if given is None else None
    chat_column = prompt_column if prompt_column and is_chat(cells[prompt_column]) else record.find(*CHAT, among=filled)
    question = str(cells[prompt_column]).strip() if prompt_column and prompt_column != chat_column else None
    if chat_column is None or (question is not None and not is_chat(cells[chat_column])):
        return record

    turns = Columns(record).as_list(cells[chat_column], chat_column) or []
    is_same_reply = reply_column and is_chat(turns) and cells[reply_column] == turns[-1].get("content")
    asked = [] if question is None else turns
    asking = [i for i, t in enumerate(asked) if t["role"] == "user" and str(question) in cell_text(t.get("content"))]
    if question is not None and (reply_column or is_set):
        if not asking:
            return record
        turns = turns if is_same_reply and not is_set else turns[: asking[-1] + 1]
    else:
        cells = {name: cell for name, cell in cells.items() if name != chat_column}

    own, turns = (read_turns(each, record.where) for each in (turns[given or min(asking, default=0) :], turns))
    is_open = given is None and turns and turns[-1]["role"] != "assistant"
    awaits_reply = is_open and (record.find(*replies, *PREDICTION) or record.find(*BESIDE_A_CHAT, among=[chat_column]))
    is_prompt = is_set or (not is_same_reply if reply_column else awaits_reply)
    transcript = {} if is_prompt else _transcript_cells(own)
    parts = chat_parts(record, turns[: len(turns) - len(transcript.get(_LATER, ()))], chat_column) | transcript
    last_turn, reply = parts.pop("question"), parts.pop("reply", None)
    if reply is not None and not reply_column:
        parts[replies[0]] = reply
    if is_set or (reply_column and not is_same_reply):
        parts = {name: cell for name, cell in parts.items() if name not in _OF_A_REPLY.values()}
    kept = {name: cell for name, cell in cells.items() if name in filled or name not in parts}
    if parts.get("system") and kept.get("system", parts["system"]) != parts["system"]:
        kept["source_system"] = kept.pop("system")  # the chat shows what the model was told
    origins = dict.fromkeys(parts, chat_column)
    if question is None:
        kept[prompt_column or "question"], origins[prompt_column or "question"] = last_turn, chat_column
    elif question != last_turn.strip() and not is_set:
        is_asked = question in whole_question(last_turn, parts.get("history"))
        parts |= {"sent_message": last_turn} if is_asked or transcript else {}
    return replace(record, cells=parts | kept, origins=origins | dict(record.origins))


def _transcript_cells(turns: list[dict[str, Any]]) -> dict[str, Any]:
    """None if all that the assistant wrote is one text at the end, whose steps are then its paragraphs."""
    replies = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    later = turns[replies[-1] + 1 :] if replies else []
    if not (replies[1:] or later or any(turn.get("tool_calls") for turn in turns)):
        return {}
    return {RESPONSE_TURNS: len(replies)} | ({_LATER: later} if later else {})


def _with_history(record: Record) -> Record:
    """A column of earlier turns may be in any layout of chats, or list pairs of a question and its reply."""
    name = record.find("history", "chat_history")
    if name is None:
        return record
    turns = record.cells[name]
    if isinstance(turns, str) and re.match(r"""\s*\[\s*[\[{(]\s*["']""", turns):
        turns = Columns(record).as_list(turns, name)
    if not turns or not isinstance(turns, list):
        return record
    if all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in turns):
        turns = [{"role": role, "content": text} for pair in turns for role, text in zip(_PAIR, pair, strict=True)]
    elif all(isinstance(turn, dict) and {"from", "value"} <= turn.keys() for turn in turns):
        turns = read_turns(turns, record.where)
    return replace(record, cells=record.cells | {"history": turns}) if is_chat(turns) else record


def chat_parts(record: Record, chat: list[Any], name: str) -> dict[str, Any]:
    """Its last user's turn as `question`, and any `system`, `history`, `tool_turns` and `reply`.

    `history` comes before the question, and `tool_turns` after it. A reply may have `reasoning` and `tool_calls`.
    """
    turns, found = read_turns(chat, record.where), dict[str, Any]()
    if turns and turns[0]["role"] == "system":
        found["system"] = turns.pop(0)["content"]
    if turns and turns[-1]["role"] == "assistant":
        found |= _reply_parts(turns.pop(), "reply")
    asking = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
    if asking is None:
        raise record.error(f"{name} has no user's turn before its last reply. Add the one that gave the task.")
    around = {"history": turns[:asking], "tool_turns": turns[asking + 1 :]}
    return found | {"question": turns[asking]["content"]} | {name: part for name, part in around.items() if part}


def response_cells(record: Record, message: dict[str, Any]) -> dict[str, Any]:
    """A model's message as `response`, with any `reasoning` and `tool_calls`."""
    return _reply_parts(read_turns([message | {"role": "assistant"}], record.where)[-1], "response")


def _reply_parts(turn: dict[str, Any], name: str) -> dict[str, Any]:
    return {name: turn["content"]} | {column: turn[key] for key, column in _OF_A_REPLY.items() if key in turn}


def whole_question(question: str, history: Any) -> str:
    """What tells problems apart: two chats may well end with the same words."""
    if not is_chat(history):
        return question
    return "\n\n".join([*(str(turn.get("content") or "") for turn in history), question])
