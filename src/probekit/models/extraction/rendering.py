"""The text that a model read before a trace's response, where the trace does not hold its token ids."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.data.options import PromptOptions
from probekit.data.prompts import PLACEHOLDER, Turns, chat_for, system_message
from probekit.data.records import fold
from probekit.data.thinking import full_response
from probekit.data.traces import TOOLS_AS_TEXT, Trace
from probekit.data.turns import has_tool_calls, read_turns, with_calls_as_text, with_tools_as_text
from probekit.models.extraction.transcripts import turn_ranges
from probekit.models.modes import without_thinking_span
from probekit.models.text import TODAY, TemplateRefusal, bos_of, chat_messages, render_chat, thinking_format
from probekit.store.migrations.traces import upgraded_system

_SLOT = "probekitslot"  # stands for a message, in a rendering that shows only a template's own text
_OF_THE_QUESTION = ("history", "toolturns", "tools", "functions")  # folded


class ReplayPrompts:
    """`prompting` applies to traces that do not say what their prompt was."""

    def __init__(self, tokenizer: Any, prompting: PromptOptions) -> None:
        self._tokenizer, self._system, self._template = tokenizer, prompting.system, prompting.prompt_template
        self._as_sent = self._template in (None, PLACEHOLDER)
        self._outlines: dict[tuple[bool, int], list[list[str]]] = {}

    def of(self, trace: Trace) -> str:
        if trace.prompt:
            system = None if "sampling" in trace.extra else system_message(trace.extra)
            if system and system.strip() not in trace.prompt and not self._has_special_tokens(trace.prompt):
                # The column holds the user's message, and no rendered prompt.
                return self.of(replace(trace, prompt=None, extra=trace.extra | {"sent_message": trace.prompt}))
            return self._bos(trace, trace.prompt) + trace.prompt
        if trace.question.startswith(self._added_tokens):  # a dump whose only prompt column is already rendered
            return trace.extra.get("source_prompt") or trace.question
        logged = trace.extra.get("stripped_prompt")
        if isinstance(logged, str) and self._as_sent and self._system is None:
            if restored := self._restored(logged):
                return restored
            if "sent_message" not in trace.extra:
                raise ProbekitError(
                    f"The prompt of trace {trace.id} was logged without its special tokens, and it does not fit this "
                    "model's chat template. Use the model that wrote it, or give the whole text in a column `prompt`."
                )
        turns, tools = self._chat(trace)
        if (
            not (self._tokenizer.chat_template or turns[1:] or tools)
            and self._as_sent
            and "sent_message" in trace.extra
        ):
            return bos_of(self._tokenizer) + turns[0]["content"]  # the very text that a tool had the model continue
        return render_chat(self._tokenizer, turns, tools)

    def alone(self, trace: Trace) -> str:
        """The prompt that its question would have without tools and other turns, which shows how it was asked."""
        return self.of(replace(trace, extra={k: v for k, v in trace.extra.items() if fold(k) not in _OF_THE_QUESTION}))

    def earlier_turns(self, trace: Trace, prompt: str) -> list[tuple[int, int]]:
        """The characters in a transcript's prompt of each turn that is part of its response."""
        turns, tools = self._chat(trace)
        replies = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
        chosen = replies[max(0, len(replies) + 1 - trace.response_turns) :]
        if (ranges := turn_ranges(self._tokenizer, turns, tools, chosen, prompt)) is None:
            raise ProbekitError(
                f"The assistant's turns in trace {trace.id} cannot be found in what the model's chat template makes "
                "of them. Try --tools-as-text; or give its last reply in `response`, to pool over that alone."
            )
        return ranges

    def with_tool_calls(self, trace: Trace) -> tuple[str, str]:
        """The prompt and the response, for a reply that calls tools. Only the template knows how those are written."""
        tokenizer, tags, calls = self._tokenizer, trace.thinking_tags, trace.extra.get("tool_calls")
        reply = {"role": "assistant", "content": trace.response, "reasoning_content": trace.reasoning}
        turns, tools = self._chat(trace, reply | ({"tool_calls": calls} if has_tool_calls(calls) else {}))
        prompt = render_chat(tokenizer, turns[:-1], tools)
        whole = render_chat(tokenizer, turns, tools, replied=True)
        prompt = prompt if whole.startswith(prompt) else without_thinking_span(tokenizer, prompt, tags)
        if not whole.startswith(prompt):
            raise ProbekitError(
                f"The model's chat template writes the turns of trace {trace.id} in another way once its tool calls "
                "follow them. Give the reply's own text in `response`, without `tool_calls`."
            )
        text = whole.removeprefix(prompt)
        if trace.reasoning and trace.reasoning.strip() not in text:
            text = full_response(prompt, text, trace.reasoning, tags, thinking_format(tokenizer))
        return prompt, text

    def _chat(self, trace: Trace, reply: Mapping[str, Any] | None = None) -> tuple[Turns, Turns]:
        """Its turns and its tools."""
        chat = chat_for(trace.question, trace.extra, self._system, self._template or PLACEHOLDER)
        sent, where = trace.extra.get("sent_message"), f"trace {trace.id}"
        message = sent if self._as_sent and isinstance(sent, str) else chat.message
        system = upgraded_system(trace, chat.system) if self._system is None else chat.system
        turns = chat_messages(message, system, read_turns(chat.history, where))
        turns += read_turns(trace.extra.get("tool_turns"), where) + read_turns(reply and [reply], where)
        if trace.extra.get(TOOLS_AS_TEXT) is not True:
            return turns, chat.tools
        turns = list(map(with_calls_as_text, turns))
        return (turns, chat.tools) if self._takes_tools else (with_tools_as_text(turns, chat.tools), ())

    @cached_property
    def _takes_tools(self) -> bool:
        """Whether the template writes definitions, and results that follow no call."""
        turns = [{"role": role, "content": _SLOT} for role in ("user", "assistant", "tool")]
        try:
            return bool(render_chat(self._tokenizer, turns, [{"type": "function", "function": {"name": _SLOT}}]))
        except TemplateRefusal:
            return False

    def _bos(self, trace: Trace, prompt: str) -> str:
        """What the tool that logged this text put before it. By default, tools leave that to the tokenizer."""
        token, told = self._tokenizer.bos_token or "", trace.extra.get("add_bos_token")
        if prompt.startswith(token) or told is False or "sampling" in trace.extra:
            return ""
        is_rendered = "doc_id" not in trace.extra and self._has_special_tokens(prompt)
        return token if told else "" if is_rendered else bos_of(self._tokenizer)

    def _has_special_tokens(self, prompt: str) -> bool:
        return any(token in prompt for token in self._special_tokens)

    def _restored(self, logged: str) -> str | None:
        """The logged text with the template's special tokens put back, so that its own date and header stay."""
        if not self._tokenizer.chat_template:
            return bos_of(self._tokenizer) + logged
        earlier = max(0, min(len(re.findall(r"(?:assistant|model)\n", logged)), logged.count("user\n")) - 1)
        for replies in dict.fromkeys((earlier, 0)):
            for outline in (each for system in (False, True) for each in self._outline(system, replies)):
                texts, tokens = outline[::2], [*outline[1::2], ""]
                may_fit = _SLOT in texts[-1] or logged.endswith(texts[-1])  # a match that fails at its end is slow
                found = may_fit and re.fullmatch("".join(map(_pattern, texts)), logged, re.DOTALL)
                if found:
                    return "".join(text + token for text, token in zip(found.groups(), tokens, strict=True))
        return None

    def _outline(self, system: bool, replies: int) -> list[list[str]]:
        """The template's text and its special tokens in turn, for each way in which it may begin the model's turn."""
        if (system, replies) not in self._outlines:
            history = [{"role": role, "content": _SLOT} for role in ("user", "assistant") * replies]
            special = re.compile(f"({'|'.join(map(re.escape, self._special_tokens)) or '(?!)'})")
            texts = dict.fromkeys(self._renderings(chat_messages(_SLOT, _SLOT if system else None, history)))
            self._outlines[system, replies] = [special.split(text) for text in texts]
        return self._outlines[system, replies]

    def _renderings(self, turns: Turns) -> Iterator[str]:
        for switches in (dict[str, Any](), {"enable_thinking": False}, {"enable_thinking": True}):
            try:
                yield render_chat(self._tokenizer, turns, (), **switches)
            except ProbekitError:  # the template has no such role or switch, so it wrote no such log
                continue

    @cached_property
    def _added_tokens(self) -> tuple[str, ...]:
        return tuple(token for token in self._tokenizer.get_added_vocab() if token.strip())

    @cached_property
    def _special_tokens(self) -> list[str]:
        """Those that decoding may skip, the longest first."""
        tokens = (token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special)
        return sorted(tokens, key=len, reverse=True)


def _pattern(text: str) -> str:
    """Of the text between two special tokens. Before a message only the role is fixed, and a date may be another."""
    if _SLOT not in text:
        lines = (r"[^\n]*?" if str(TODAY.year) in line else re.escape(line) for line in text.split("\n"))
        return "(" + "\n".join(lines) + ")"
    role = re.match(r"(?:system|user|assistant|model)\n|\n*", text)
    return f"({re.escape(role[0] if role else '')}.*?{re.escape(text.rpartition(_SLOT)[2])})"
