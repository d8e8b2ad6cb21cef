"""The tool calls in a model's text. transformers parses them, given a response template that describes their form."""

import json
import re
import uuid
from dataclasses import dataclass
from typing import Any, Literal, Self, TypedDict

from probekit.inference.serving.protocol import ApiError

_NAME = r"(?P<name>[\w.:-]+)"
_STRAY = r"|\S"  # anything between the arguments. It has no key, so the call is malformed, and not short of one


def _named(opening: str, closing: str, content: str = "json", **arguments: Any) -> dict[str, Any]:
    """Calls whose name is in their opening, and whose arguments follow."""
    field = {"open_pattern": opening, "close_pattern": closing, "content": content, "content_args": arguments}
    return field | {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}


# For tokenizers with no response template of their own: by the first of these signs that the chat template holds.
_FORMS = {
    "<function=": _named(  # Qwen3.5, Nemotron 3, Seed
        rf"<(?:seed:)?tool_call>\s*<function={_NAME}>",
        r"</function>\s*(?:</(?:seed:)?tool_call>|\Z)",
        "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)(?:\n?</parameter>|\n(?=<parameter=))" + _STRAY,
    ),
    "<arg_key>": _named(  # GLM
        rf"<tool_call>{_NAME}",
        "</tool_call>",
        "xml-inline",
        tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>" + _STRAY,
    ),
    "<tool_call>": _named("<tool_call>", "</tool_call>") | {"transform": {"function": "{content}"}},  # Qwen3, SmolLM3
    "<|tool_call>": _named(  # Gemma 4
        rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>'] * 2]
    ),
    "<|call|>": _named(rf"(?:<\|channel\|>\w+ )?to=functions\.{_NAME}.{{0,40}}?<\|message\|>", r"\Z"),  # gpt-oss
    "[ARGS]": _named(rf"\[TOOL_CALLS\]{_NAME}\[ARGS\]", r"(?=\[TOOL_CALLS\])"),  # Mistral
    '"parameters": dictionary': _named(rf'(?:<\|python_tag\|>)?\{{"name": "{_NAME}", "parameters":', r"\}\Z"),  # Llama
}


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: dict[str, str]  # its name, and its arguments as JSON


@dataclass(frozen=True)
class CallParser:
    tokenizer: Any
    template: dict[str, Any]
    tools: list[dict[str, Any]]  # whose schemas give the types of arguments that are written as plain text

    @classmethod
    def of(cls, tokenizer: Any, tools: list[dict[str, Any]]) -> Self:
        if "tool_calls" in (tokenizer.response_template or {}).get("fields", ()):
            return cls(tokenizer, tokenizer.response_template, tools)
        for sign, form in _FORMS.items():
            if sign in tokenizer.get_chat_template(tools=tools):
                content = {"repeats": True, "content_args": {"strip": False}}
                fields = {"tool_calls": form | {"repeats": True}, "content": content}
                return cls(tokenizer, {"start_anchor_pattern": r"\A", "fields": fields}, tools)
        raise ApiError(
            400,
            "This server cannot tell how the model writes tool calls. Set tool_choice to none, and read them from the "
            "content; or add a response_template, as transformers defines it, to the model's tokenizer_config.json.",
            "tools",
        )

    @property
    def opening(self) -> str:
        """The pattern that begins a call."""
        field = self.template["fields"]["tool_calls"]
        literals = [field["open"]] if isinstance(field.get("open"), str) else field.get("open", ())
        return field.get("open_pattern") or "|".join(map(re.escape, literals))

    def __call__(self, text: str, closing: str) -> tuple[str, list[ToolCall]]:
        """Any content and the calls, in a reply from its first call on. If one is malformed, all is content.

        `closing` is the token that ended the reply, which a tokenizer's own template expects.
        """
        whole = text + closing if self.template is self.tokenizer.response_template else text
        try:
            found = self.tokenizer.parse_response(whole, self.template, prefix="", tools=self.tools)
            return "".join(found.get("content", ())).rstrip(), [_call(each["function"]) for each in found["tool_calls"]]
        except (ValueError, LookupError, TypeError, RecursionError):
            return text, []


def _call(function: dict[str, Any]) -> ToolCall:
    if "arguments" not in function and len(function) > 1:
        raise TypeError("the call's arguments go by another name")
    name, arguments = function["name"], function.get("arguments") or {}
    if not (isinstance(name, str) and isinstance(arguments, dict | str)):
        raise TypeError("the call is not a name and its arguments")
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    key = uuid.uuid4().hex[:9]  # Mistral's templates take no other length
    return ToolCall(id=key, type="function", function={"name": name, "arguments": arguments})


def with_calls_in_content(turn: dict[str, Any], template: str) -> dict[str, Any]:
    """SmolLM3's template asks for calls, and then reads only a turn's content. So they go there, as it wrote them."""
    if "tool_calls" not in turn or "tool_calls" in template or "<tool_call>" not in template:
        return turn
    rest = dict(turn)
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in rest.pop("tool_calls"))
    parts = turn["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    return rest | {"content": "\n".join(filter(None, parts))}
