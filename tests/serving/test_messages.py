"""Splitting a response into thinking, content and tool calls, however it is cut into chunks."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.tiny import CHAT, make_tokenizer

from probekit.inference.serving.messages import MessageParser
from probekit.inference.serving.protocol import ApiError
from probekit.inference.serving.tools import CallParser
from probekit.models.text import render_chat

TOKENIZER = make_tokenizer()
TYPES = {"city": "string", "code": "string", "days": "integer"}
SCHEMA = {"type": "object", "properties": {name: {"type": kind, "description": ""} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks.", "parameters": SCHEMA}}]
ARGUMENTS = {"city": "São Paulo", "code": "01000", "days": 3}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"days": 3}}\n</tool_call>'
ANALYSIS, FINAL, NEXT = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|><|start|>assistant"


def split(template, prompt, text, finish="stop", closing="", tools=TOOLS):
    """The same whole, and a character at a time."""
    TOKENIZER.chat_template, found = template, []
    for chunks in ([text], [*text, ""]):
        parser = MessageParser(TOKENIZER, prompt, (), CallParser.of(TOKENIZER, tools) if tools else None)
        reasoning, content, calls = zip(
            *map(parser.add, chunks[:-1]), parser.add(chunks[-1], finish, closing), strict=True
        )
        calls = [(each["function"]["name"], json.loads(each["function"]["arguments"])) for each in calls[-1]]
        found.append(("".join(reasoning), "".join(content), calls))
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize(
    ("sign", "prompt", "text", "reasoning", "content"),
    [
        ("", "assistant\n", "\n<think>\nA < b\n</think>\n\nSo. ", "A < b", "So. "),
        ("", "assistant\n<think>\n", "Hm.\n</think>\n\nSo.", "Hm.", "So."),
        ("", "assistant\n<think>\n", "<think>\nHm.</think>So.", "Hm.", "So."),
        ("", "assistant\n<think>\n", "Hm. </thi", "Hm. </thi", ""),
        ("", "assistant\n<think>\n\n</think>\n", " So.", "", " So."),
        ("", "assistant\n<think>\n", "Hm.</think><plan>Add.</plan> So.", "Hm.", "<plan>Add.</plan> So."),
        ("", "assistant\n", "<think>Hm.</think>\n\n    return 1", "Hm.", "    return 1"),
        ("", "assistant\n", "Write <think> first.", "", "Write <think> first."),
        (
            "",
            "assistant\n<meta_cognition>\n[Task]",
            " Add.\n</meta_cognition>\n<think>Hm.</think>So.",
            "Add.\nHm.",
            "So.",
        ),
        ("[THINK]", "[/INST]", "[THINK]Hm.[/THINK]So.", "Hm.", "So."),
        ("<|channel>", "<|turn>model\n", "<|channel>thought\nHm.<channel|>So.", "Hm.", "So."),
        ("<|channel|>", "<|start|>assistant", f"{ANALYSIS}Hm.{NEXT}{FINAL}So.", "Hm.", "So."),
        ("<|channel|>", "<|start|>assistant", f"{FINAL}So.", "", "So."),
    ],
)
def test_thinking_is_apart_from_the_content(sign, prompt, text, reasoning, content):
    assert split(sign, prompt, text, tools=None) == (reasoning, content, [])


@pytest.mark.parametrize(
    ("name", "closing", "count"),
    [
        ("qwen2_5", "<|im_end|>", 2),
        ("qwen3", "<|im_end|>", 2),
        ("qwen3_5_think", "<|im_end|>", 2),
        ("nemotron_3_nano", "<|im_end|>", 2),
        ("glm4moe", "<|observation|>", 2),
        ("glm5", "<|observation|>", 2),
        ("gemma4", "<|tool_response>", 2),
        ("mistral_medium_3_5", "</s>", 2),
        ("gptoss", "<|call|>", 1),
        ("llama3_1", "<|eot_id|>", 1),
    ],
)
def test_calls_are_read_back_as_a_real_template_writes_them(name, closing, count):
    trl = find_spec("trl") or pytest.skip("TRL holds these templates")
    TOKENIZER.chat_template = template = (Path(trl.origin).parent / f"chat_templates/{name}.jinja").read_text()
    call = {"id": "123456789", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    turns = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "", "tool_calls": [call] * count}]
    marks = {"bos_token": "", "eos_token": closing}
    prompt = render_chat(TOKENIZER, turns[:1], TOOLS, **marks).removesuffix("<think>\n").removesuffix("<think>")
    whole = render_chat(TOKENIZER, turns, TOOLS, replied=True, **marks)
    assert whole.startswith(prompt)
    text = whole.removeprefix(prompt).partition(closing)[0]
    assert split(template, prompt, text, closing=closing) == ("", "", [("weather", ARGUMENTS)] * count)


@pytest.mark.parametrize(
    ("between", "content"),
    [
        ("<|channel|>commentary", ""),
        ("<|channel|>analysis", ""),
        (f"<|channel|>commentary<|message|>I will look.{NEXT}<|channel|>commentary", "I will look."),
    ],
)
def test_gpt_oss_calls_straight_from_its_thinking(between, content):
    text = f'{ANALYSIS}Hm.{NEXT}{between} to=functions.weather <|constrain|>json<|message|>{{"days":3}}'
    assert split("<|channel|><|call|>", "<|start|>assistant", text) == ("Hm.", content, [("weather", {"days": 3})])


def test_the_text_around_calls_is_kept():
    assert split("<tool_call>", "", "Use <tool_call> tags.") == ("", "Use <tool_call> tags.", [])
    assert split("<tool_call>", "", f"One\n{CALL}\ntwo{CALL}\nthree")[1] == "One\n\ntwo\nthree"


def test_no_call_is_made_without_some_of_its_arguments():
    begun = "<tool_call>\n<function=weather>\n<parameter=days>\n3\n</parameter>\n<parameter=city>\nSão"
    for sign, text in (
        ("<function=", begun),  # as after a stop string
        ("<arg_key>", "<tool_call>weather<arg_key>city</arg_key><arg_value>São</tool_call>"),
        ("<tool_call>", CALL.replace("arguments", "parameters")),
    ):
        assert split(sign, "", text) == ("", text, [])
    unclosed = begun.replace("</parameter>\n", "") + "\n</parameter>\n</function>\n"
    assert split("<function=", "", unclosed) == ("", "", [("weather", {"days": 3, "city": "São"})])


def test_only_a_whole_call_outside_the_thinking_is_one():
    text = f"<think>{CALL}</think>Wait.\n{CALL}"
    assert split("<tool_call>", "", text) == (CALL, "Wait.", [("weather", {"days": 3})])
    assert split("<tool_call>", "", CALL, "length") == ("", CALL, [])
    for broken in (CALL.replace("}}", "}"), "<tool_call>[1]</tool_call>", '<tool_call>{"name": 1}</tool_call>'):
        assert split("<tool_call>", "", broken) == ("", broken, [])


def test_a_tokenizers_own_response_template_is_used_and_an_unknown_form_is_refused(monkeypatch):
    with pytest.raises(ApiError, match="response_template"):
        split(CHAT, "", "")
    calls = {"open": "<do>", "close": "<|end|>", "content": "json", "repeats": True}
    fields = {"tool_calls": calls | {"transform": {"function": "{content}"}}}
    monkeypatch.setattr(TOKENIZER, "response_template", {"start_anchor": "assistant\n", "fields": fields})
    assert split(CHAT, "", 'So <do>{"name": "f"}', closing="<|end|>") == ("", "So", [("f", {})])
