"""The turns of a chat, from any tool's layout to the one that chat templates take."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.data.text import parse_json

_ROLES = {
    **{"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"},
    **{"function": "tool", "observation": "tool", "ipython": "tool", "function_response": "tool"},
}
_TOOLS = "These tools are available. To call one, write its name and arguments as JSON, inside <tool_call> tags."
_MEDIA = ("image", "images", "audio", "video", "videos", "files")


def read_turns(chat: Any, where: str) -> list[dict[str, Any]]:
    """Each has a `role` and a text as its `content`, and may have `tool_calls` and `reasoning_content`."""
    try:
        return [each for turn in chat or () for each in _turns(turn, where)]
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise ProbekitError(
            f"{where}: a turn or a tool call lacks a part, or has another form ({error!r:.60}). "
            "Write it as OpenAI's chat completions do."
        ) from None


def has_tool_calls(cell: Any) -> bool:
    """A column of this name may also count the calls, or name them."""
    if isinstance(cell, str):
        return "".join(cell.split()).startswith("[{")
    return bool(cell) and isinstance(cell, list) and isinstance(cell[0], dict)


def with_calls_as_text(turn: Mapping[str, Any]) -> dict[str, Any]:
    """In the tags that Hermes, Qwen and SmolLM models are trained to call tools with."""
    calls = [
        _tagged("tool_call", json.dumps(each["function"], ensure_ascii=False)) for each in turn.get("tool_calls", ())
    ]
    plain = {name: value for name, value in turn.items() if name != "tool_calls"}
    return plain | {"content": "\n".join(filter(None, [turn["content"], *calls]))}


def with_tools_as_text(turns: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The definitions end the system message, and results are the user's. Those in a row share a turn."""
    written = list[dict[str, Any]]()
    for turn in turns:
        if turn["role"] == "tool":
            turn = {"role": "user", "content": _tagged("tool_response", turn["content"])}
        if written and turn["role"] == written[-1]["role"] == "user":
            written[-1]["content"] += "\n" + turn["content"]
        else:
            written.append(dict(turn))
    if tools:
        listed = _tagged("tools", "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
        system = written.pop(0)["content"] + "\n\n" if written[0]["role"] == "system" else ""
        written.insert(0, {"role": "system", "content": f"{system}{_TOOLS}\n{listed}"})
    return written


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _turns(turn: Any, where: str) -> list[dict[str, Any]]:
    """One, unless it holds tools' results as parts."""
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(role, str):
        raise ProbekitError(f"{where}: each turn of a chat needs a role and content, unlike {turn!r:.40}.")
    role, content = _ROLES.get(role.lower(), role.lower()), turn.get("content", turn.get("value"))
    calls = _listed(turn.get("tool_calls") or turn.get("function_call"))
    if role in ("function_call", "tool_call"):  # a turn that is only a call
        role, content, calls = "assistant", None, _listed(content)
    if role == "tool" and not isinstance(content, str | None) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    content = turn.get("refusal") or "" if content is None else content
    texts, thoughts, results = list[Any](), [], []
    for part in content if isinstance(content, list) else [{"text": content}]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("reasoning", "thinking", "redacted_thinking"):
            thoughts.append("" if part.get("redacted") else str(part.get(kind) or ""))
        elif kind == "tool_use":
            calls.append(part)
        elif kind == "tool_result":
            results += _turns({"role": "tool", "tool_call_id": part.get("tool_use_id"), **part}, where)
        else:
            texts.append(part.get("text") if isinstance(part, dict) else part)
    if not all(isinstance(text, str) for text in texts) or any(turn.get(name) for name in _MEDIA):
        raise ProbekitError(
            f"{where}: a turn of the chat holds something other than text, which probekit cannot replay. Remove it."
        )
    reasoning = turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking") or "".join(thoughts)
    others = {"tool_calls": list(map(_call, calls)), "reasoning_content": isinstance(reasoning, str) and reasoning}
    others |= {name: turn.get(name) for name in ("name", "tool_call_id")}
    plain = {"role": role, "content": "".join(texts)} | {name: value for name, value in others.items() if value}
    return [*results, plain] if texts or not results else results


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and all(isinstance(p, dict) and "type" in p for p in content)


def _listed(calls: Any) -> list[Any]:
    calls = parse_json(calls) if calls and isinstance(calls, str) else calls
    return list(calls) if isinstance(calls, list) else [calls] if calls else []


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """Its arguments are an object, unless the model wrote them as something else."""
    function = call["function"] if isinstance(call.get("function"), dict) else call
    name = function.get("name") or function["function"]
    arguments: Any = next(
        (function[key] for key in ("arguments", "input", "args", "parameters") if function.get(key)), {}
    )
    if isinstance(arguments, str):
        with suppress(ValueError):
            parsed = parse_json(arguments)
            arguments = parsed if isinstance(parsed, dict) else arguments
    arguments = arguments if isinstance(arguments, dict | str) else json.dumps(arguments)
    key = call.get("call_id") or call.get("id")
    named = {"id": str(key)} if key else {}
    return named | {"type": "function", "function": {"name": str(name), "arguments": arguments}}
