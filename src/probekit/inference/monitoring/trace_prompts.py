"""The prompts with which `score` replays traces."""

from dataclasses import replace
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.data.options import PromptOptions
from probekit.data.problems import Problem
from probekit.data.prompts import PLACEHOLDER, chat_for, system_message, user_message
from probekit.data.traces import RESPONSE_TURNS, TOOLS_AS_TEXT, Trace
from probekit.data.turns import has_tool_calls, read_turns
from probekit.inference.monitoring.checks import prompt_settings, prompting_of, trained_settings
from probekit.models.extraction.prompts import RENDERED, PromptReader, describes_prompt, escaped, question_in
from probekit.models.text import bos_of, decode
from probekit.probes.saved import Probe


class TracePrompts:
    """What neither the user nor a trace says of its prompt is as it was for the probe's traces."""

    def __init__(self, probe: Probe, tokenizer: Any, prompting: PromptOptions) -> None:
        self._probe, self._tokenizer = probe, tokenizer
        self._given = {name: value for name, value in prompting.keywords().items() if value is not None}
        self._tags = trained_settings(probe, {}).get("thinking_tags")
        self._as_text = {TOOLS_AS_TEXT: True} if any(each.get(TOOLS_AS_TEXT) for each in probe.sampling) else {}
        self._reader = PromptReader(tokenizer, probe.sampling)
        self._added_tokens = tuple(token for token in tokenizer.get_added_vocab() if token.strip())

    def __call__(self, trace: Trace) -> Trace:
        if trace.is_plain_text:
            return trace
        if trace.response_token_ids and not (trace.response or trace.reasoning or trace.extra.get("tool_calls")):
            trace = self._from_ids(trace)
        if self._tags and not trace.thinking_tags:
            trace = _with(trace, thinking_tags=self._tags)
        trace = _with(trace, **self._as_text, **({} if self._probe.reads_turns else {RESPONSE_TURNS: 0}))
        is_logged = any(isinstance(trace.extra.get(name), str) for name in ("sent_message", "stripped_prompt"))
        if trace.prompt or trace.prompt_token_ids or is_logged or trace.question.startswith(self._added_tokens):
            return trace
        settings = self._settings(trace)
        has_turns = trace.response_turns or trace.extra.get(TOOLS_AS_TEXT) or trace.extra.get("tool_turns")
        has_turns = has_turns or has_tool_calls(trace.extra.get("tool_calls"))
        if RENDERED in settings and not (has_turns or trace.extra.get("history")):
            prompt = bos_of(self._tokenizer) + user_message(trace.question, settings[RENDERED])
            return _with(replace(trace, prompt=prompt), sampling=settings)
        generation = prompting_of(settings | {"thinking_tags": trace.thinking_tags})
        question = trace.question
        if generation.template != PLACEHOLDER:  # a chat's message may hold it already
            question = question_in(question, generation.template) or question
        chat = chat_for(question, trace.extra, generation.system, generation.template)
        if has_turns:
            return _with(trace, system=chat.system, sent_message=chat.message)  # only the replay can render those
        columns = {name: value for name, value in trace.extra.items() if name != "history"}
        problem, history = Problem("", question, None, trace.choices, columns), read_turns(chat.history, trace.id)
        prompt, _ = generation.request(self._tokenizer, problem, history=history)
        response = trace.response.removeprefix(generation.prefill)
        if response != trace.response and self._probe.unit == "token":
            raise ProbekitError(
                f"Trace {trace.id} begins with the probe's prefill, {generation.prefill!r}, which is part of its "
                "prompt. Remove it from the response, or the spans would count from the wrong character."
            )
        ids = trace.response_token_ids if response == trace.response else None
        trace = replace(trace, prompt=prompt, response=response, response_token_ids=ids)
        return _with(trace, sampling=prompt_settings(generation, self._tokenizer))

    def _from_ids(self, trace: Trace) -> Trace:
        """Of a trace that is only token ids, as `serve` returns them. The answer is found by the question asked."""
        prompt, question = decode(self._tokenizer, trace.prompt_token_ids or []), trace.question
        if prompt and question not in prompt:
            question = self._reader.recognise(prompt).question or question
        return replace(trace, question=question, response=decode(self._tokenizer, trace.response_token_ids or []))

    def _settings(self, trace: Trace) -> dict[str, Any]:
        sampled, system = trace.extra.get("sampling"), system_message(trace.extra)
        if isinstance(sampled, dict) and describes_prompt(sampled):
            return sampled | self._given
        said = ({"system": escaped(system)} if system else {}) | self._given
        settings = trained_settings(self._probe, said) | said
        if said:
            settings.pop(RENDERED, None)
        if settings.get("thinking") == "none" and trace.thinking:  # so it was not asked in that way
            del settings["thinking"]
        return settings


def _with(trace: Trace, **extra: Any) -> Trace:
    return replace(trace, extra=trace.extra | extra)
