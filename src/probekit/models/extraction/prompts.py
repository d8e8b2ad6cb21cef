"""The settings that a trace's prompt was built with, in the names that `generate` records them by.

A prompt that came rendered is read back into such settings, so that it can be compared with others and built again.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import PLAIN_TEXT
from probekit.data.prompts import (
    DEFAULT_TEMPLATE,
    PLACEHOLDER,
    Chat,
    Turns,
    fill,
    system_message,
    tool_definitions,
    user_message,
)
from probekit.data.traces import TOOLS_AS_TEXT, Trace
from probekit.models.fingerprints import chat_template_setting
from probekit.models.modes import ThinkingMode
from probekit.models.text import bos_of

Settings = Mapping[str, Any]  # one entry of a store's or a probe's `sampling`
PROMPT_SETTINGS = ("system", "prompt_template", "thinking", "thinking_text", "prefill")
RENDERED = "rendered"  # in place of those: the whole of a prompt that the model's chat template does not give
VARIED = {"varied": True}  # the value of a setting that differs from trace to trace
_MOST_VALUES = 8  # of one setting, before it counts as varied
_SHORTEST_QUESTION = 4  # characters; a shorter one may be found in a prompt by chance
_SYSTEM, _MESSAGE, _REPLY = "SystemTextHere", "UserTextHere", "ReplyTextHere"
_DATE = r"(?:\d{1,2} [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d{1,2}, \d{4}|\d{4}-\d\d-\d\d)"  # as chat templates print today's


def describes_prompt(settings: Settings) -> bool:
    return any(name in settings for name in ("system", "prompt_template", RENDERED, PLAIN_TEXT))


def without_varied_texts(sampling: Sequence[Settings]) -> list[dict[str, Any]]:
    """The first few values of a setting that differs in every trace are those traces' own text, and of no use."""
    varied = {name for each in sampling for name, value in each.items() if value == VARIED}
    found = [{name: VARIED if value and name in varied else value for name, value in x.items()} for x in sampling]
    return [each for place, each in enumerate(found) if each not in found[:place]]


def question_in(message: str, template: str | None) -> str | None:
    """The question, if this template makes this message of one."""
    first, *rest = map(re.escape, _message(_MESSAGE, template, {}).split(_MESSAGE))
    found = re.fullmatch(first + "(.+)" + "(?:\\1)".join(rest), message.strip(), re.DOTALL) if rest else None
    return found[1] if found else None


def _message(question: str, template: str | None, columns: Mapping[str, Any]) -> str:
    try:
        return user_message(question, template, columns).strip()
    except ProbekitError:  # it names a column that is not here
        return ""


class Recognised(NamedTuple):
    settings: dict[str, Any]
    question: str  # empty if it cannot be told


class PromptReader:
    """`known` are the settings that are looked for first, such as those of a probe's traces."""

    def __init__(self, tokenizer: Any, known: Sequence[Settings] = ()) -> None:
        self._tokenizer, self._known = tokenizer, known
        self._seen: dict[str, list[Any]] = defaultdict(list)
        self._patterns = lru_cache(64)(self._patterns_with)

    def settings(self, trace: Trace, prompt: str, template: str | None = None) -> dict[str, Any]:
        """What a store records of a trace that is read with this prompt. `template` is for traces that have none."""
        own = trace.extra.get("sampling")
        has_prompt = bool(trace.prompt or trace.prompt_token_ids)
        settings = dict(own) if isinstance(own, dict) else {}
        if trace.is_plain_text:
            settings = {PLAIN_TEXT: True}
        elif not (describes_prompt(settings) and has_prompt):
            settings = {name: value for name, value in settings.items() if name not in PROMPT_SETTINGS}
            settings |= self.recognise(prompt, trace.question, trace.extra).settings
            if template and not has_prompt:  # which may name columns
                settings["prompt_template"] = template
        elif "system" in settings and settings["system"] is None:
            system = system_message(trace.extra)
            settings["system"] = system and escaped(system)
        if trace.thinking_tags:  # a probe's monitor then knows them too
            settings["thinking_tags"] = list(trace.thinking_tags)
        settings |= {TOOLS_AS_TEXT: True} if trace.extra.get(TOOLS_AS_TEXT) is True else {}
        return settings | {name: self._bounded(name, settings[name]) for name in self._varying(settings)}

    def recognise(self, prompt: str, question: str = "", columns: Mapping[str, Any] | None = None) -> Recognised:
        """Tools and the other turns of a chat belong to its question, and not to these settings."""
        question = question.strip()
        tools = json.dumps(tool_definitions(columns or {}), default=str)
        patterns = [each for listed in dict.fromkeys((tools, "[]")) for each in self._patterns(listed)]
        matches = [(mode, found) for mode, pattern in patterns if (found := pattern.fullmatch(prompt))]
        if not self._tokenizer.chat_template:  # then any line may pass for the end of the message
            matches = [(mode, found) for mode, found in matches if question in found["message"]]
        if not matches:
            text = prompt.removeprefix(bos_of(self._tokenizer))
            around, question = self._template(text, question, RENDERED, {})
            return Recognised({RENDERED: around or PLACEHOLDER}, question)
        mode, found = min(matches, key=lambda each: len(each[1]["prefill"]))
        message, (before, after) = found["message"], self._turn_breaks
        if before and after:
            turns = [each.partition(after)[0] for each in message.split(before)]
            message = next((each for each in reversed(turns) if question in each), turns[-1])
        template, question = self._template(message, question, "prompt_template", columns or {})
        system = found.groupdict().get("system")
        settings = {"system": system and escaped(system)} | ({"prompt_template": template} if template else {})
        prefill = _with_placeholder(found["prefill"], question) or escaped(found["prefill"])
        settings |= {name: value for name, value in (("thinking", mode), ("prefill", prefill)) if value}
        return Recognised(settings | chat_template_setting(self._tokenizer), question)

    def _template(self, text: str, question: str, name: str, columns: Mapping[str, Any]) -> tuple[str | None, str]:
        """The template that made this text, if that can be told, and the question in it."""
        own = _with_placeholder(text, question)
        known = {each[name] or DEFAULT_TEMPLATE: each[name] for each in self._known if each.get(name, VARIED) != VARIED}
        for template in sorted(known, key=len, reverse=True):
            asked = question_in(text, template) if own in (None, PLACEHOLDER) else None  # a question may hold it
            if asked or _message(question or text, known[template], columns) == text.strip():
                return template, question if own else asked or question or text
        return (own, question) if own or question else (PLACEHOLDER, text)

    @staticmethod
    def _varying(settings: Settings) -> list[str]:
        return [name for name in (*PROMPT_SETTINGS, RENDERED) if settings.get(name)]

    def _bounded(self, name: str, value: Any) -> Any:
        """Few-shot examples or passages may differ in every prompt, and a store would then list them all."""
        seen = self._seen[name]
        if value not in seen and len(seen) < _MOST_VALUES:
            seen.append(value)
        return value if value in seen else VARIED

    def _patterns_with(self, tools: str) -> list[tuple[str | None, re.Pattern[str]]]:
        """For each thinking mode, without a system message and with one. `tools` is JSON."""
        patterns: dict[str, str | None] = {}
        for mode in (None, "none", "full"):
            for system in (None, _SYSTEM):
                text = self._rendered(mode, system, tools=json.loads(tools))
                if text.count(_MESSAGE) == 1 and text.count(_SYSTEM) == bool(system):
                    pattern = _DATE.join(map(re.escape, re.split(_DATE, text))) + "(?P<prefill>.*)"
                    pattern = pattern.replace(_SYSTEM, "(?P<system>.*?)").replace(_MESSAGE, "(?P<message>.*)")
                    patterns.setdefault(pattern, mode)
        return [(mode, re.compile(pattern, re.DOTALL)) for pattern, mode in patterns.items()]

    @cached_property
    def _turn_breaks(self) -> tuple[str, str]:
        """What stands before a user's message that follows a reply, and after one that a reply follows."""
        history = [{"role": "user", "content": _SYSTEM}, {"role": "assistant", "content": _REPLY}]
        text = self._rendered(None, None, history) if self._tokenizer.chat_template else ""
        return text.partition(_REPLY)[2].partition(_MESSAGE)[0], text.partition(_SYSTEM)[2].partition(_REPLY)[0]

    def _rendered(self, mode: str | None, system: str | None, history: Turns = (), tools: Turns = ()) -> str:
        try:
            return ThinkingMode(mode).render(self._tokenizer, Chat(_MESSAGE, system, history, tools))[0]
        except ProbekitError:  # some chat templates have no system role
            return ""


def _with_placeholder(text: str, question: str) -> str | None:
    if text.strip() == question:
        return PLACEHOLDER if question else None
    before, found, after = text.rpartition(question) if len(question) >= _SHORTEST_QUESTION else ("", "", "")
    return escaped(before) + PLACEHOLDER + escaped(after) if found else None


def escaped(text: str) -> str:
    """As a template, in which a word in braces would name a column."""
    return fill(text, {name: f"{{{{{name}}}}}" for name in re.findall(r"\{(\w\w+)\}", text)})
