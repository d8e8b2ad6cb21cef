"""From traces to the exact token ids that are replayed."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.data.chats import whole_question
from probekit.data.grading.answers import answer_lead
from probekit.data.options import PromptOptions
from probekit.data.parts import listed_step_ends
from probekit.data.thinking import Thinking, ThinkingFormat, find_thinking, full_response
from probekit.data.traces import TOOLS_AS_TEXT, Trace
from probekit.data.turns import has_tool_calls, read_turns
from probekit.models.extraction.rendering import ReplayPrompts
from probekit.models.model import Model
from probekit.models.signals.spans import Spans, Transcript
from probekit.models.text import bos_of, decode, encode, response_end, thinking_format, token_offsets
from probekit.store.layout import Entry


@dataclass(frozen=True)
class Encoded:
    entry: Entry
    text: tuple[str, str]  # question, response
    spans: Spans
    thinking: Thinking | None  # as replayed, where the template may have opened the span
    prompt: str = ""  # as rendered for the replay. Of a transcript, it is that of its question alone


@dataclass(frozen=True)
class Encoder:
    """`prompting` applies to traces that do not say what their prompt was."""

    model: Model
    first_tokens: int
    prompting: PromptOptions = PromptOptions()

    def __call__(self, trace: Trace) -> Encoded:
        tokenizer = self.model.tokenizer
        if trace.extra.get("thinking_removed"):
            raise ProbekitError(
                f"The thinking of trace {trace.id} was removed, so a replay would not give the model's own signals. "
                "Run lm-eval without think_end_token."
            )
        if _is_transcript(trace):
            return self._transcript(trace)
        if trace.is_plain_text:  # the model reads the text alone, and its first token stands for the prompt
            ids = encode(tokenizer, bos_of(tokenizer)) + encode(tokenizer, trace.response)
            rendered, text, prompt, response = "", trace.response, ids[:1], ids[1:]
        else:
            rendered, prompt = self._prompt(trace)
            text = full_response(rendered, trace.response, trace.reasoning, trace.thinking_tags, self._thinking_format)
            if has_tool_calls(trace.extra.get("tool_calls")):
                before_calls, text = self._prompts.with_tool_calls(trace)
                if not (trace.prompt or trace.prompt_token_ids):
                    rendered, prompt = before_calls, encode(tokenizer, before_calls)
            response = trace.response_token_ids or encode(tokenizer, text)
        end = response_end(tokenizer, self.model.stop_ids, response)
        prompt_ids, response_ids = self._checked(prompt, trace), self._checked(response[:end], trace)
        question = whole_question(trace.question, trace.extra.get("history"))
        spans = Spans(
            tokenizer,
            prompt_ids,
            response_ids,
            self.first_tokens,
            trace.choices,
            answer_lead(trace.prefill),
            trace.thinking_tags,
            trace.question,
            question,
        )
        spans = _with_listed_steps(spans, listed_step_ends(trace, text), text)
        thinking = None if trace.is_plain_text else find_thinking(rendered, text, trace.thinking_tags)
        if trace.extra.get(TOOLS_AS_TEXT) and not (trace.is_plain_text or trace.prompt or trace.prompt_token_ids):
            rendered = self._prompts.alone(trace)
        return Encoded(Entry(trace.id, _digest(spans), len(prompt), end), (question, text), spans, thinking, rendered)

    def _transcript(self, trace: Trace) -> Encoded:
        """Its entry counts the assistant's tokens as the response's, and all others as the prompt's."""
        tokenizer, tags, rendered = self.model.tokenizer, trace.thinking_tags, self._prompts.of(trace)
        text = full_response(rendered, trace.response, trace.reasoning, tags, self._thinking_format)
        thinking = find_thinking(rendered, text, tags)
        lacks_thinking = thinking and not thinking.closed and not trace.cut_off  # the template writes an empty span
        if has_tool_calls(trace.extra.get("tool_calls")) or lacks_thinking or not text:
            rendered, text = self._prompts.with_tool_calls(trace)
        before = tokenizer(rendered, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, (starts, ends) = before.input_ids + encode(tokenizer, text), np.array(before.offset_mapping).T
        closed = [
            (max(int(np.searchsorted(ends, start, "right")), 1), int(np.searchsorted(starts, end)))
            for start, end in self._prompts.earlier_turns(trace, rendered)
        ]
        turns = [  # an empty turn has the token that closes it
            (start, start + max(response_end(tokenizer, self.model.stop_ids, ids[start:end]), 1))
            for start, end in (*closed, (len(starts), len(ids)))
        ]
        if turns[-1][1] > len(ids):
            raise ProbekitError(f"The assistant's last turn in trace {trace.id} has no tokens. Remove that turn.")
        prompt, response = np.split(self._checked(ids[: turns[-1][1]], trace), [turns[0][0]])
        asked = [turn["content"] for turn in read_turns(trace.extra.get("history"), trace.id) if turn["role"] == "user"]
        asked.append(trace.question)
        spans = Transcript(
            tokenizer, prompt, response, self.first_tokens, trace.choices, "", tags, trace.question, asked[0], (), turns
        )
        own = sum(end - start for start, end in turns)
        entry, texts = Entry(trace.id, _digest(spans), len(spans) - own, own), ("\n\n".join(asked), spans.text)
        return Encoded(entry, texts, spans, find_thinking(rendered, text, tags), self._prompts.alone(trace))

    def _prompt(self, trace: Trace) -> tuple[str, list[int]]:
        tokenizer = self.model.tokenizer
        if ids := trace.prompt_token_ids:
            return trace.prompt or decode(tokenizer, self._checked(ids, trace).tolist()), ids
        rendered = self._prompts.of(trace)
        return rendered, encode(tokenizer, rendered)

    @cached_property
    def _prompts(self) -> ReplayPrompts:
        return ReplayPrompts(self.model.tokenizer, self.prompting)

    @cached_property
    def _thinking_format(self) -> ThinkingFormat | None:
        return thinking_format(self.model.tokenizer)

    def _checked(self, ids: list[int], trace: Trace) -> np.ndarray:
        if ids and max(ids) >= self.model.config.vocab_size:
            raise ProbekitError(
                f"Trace {trace.id} has the token id {max(ids)}, but {self.model.name} knows only "
                f"{self.model.config.vocab_size} tokens. Use the model that wrote it, or remove its token ids."
            )
        return np.array(ids, dtype=np.int64)


def _is_transcript(trace: Trace) -> bool:
    """A row's own prompt or token ids say where its response begins, whatever chat it has."""
    is_logged = trace.prompt or trace.prompt_token_ids or trace.response_token_ids or "stripped_prompt" in trace.extra
    return bool(trace.response_turns) and not (is_logged or trace.is_plain_text)


def _with_listed_steps(spans: Spans, ends: list[int], text: str) -> Spans:
    """From the characters at which they end. Most lists are the response's paragraphs, and change nothing."""
    if not (ends and len(spans.response)):
        return spans
    starts = token_offsets(spans.tokenizer, spans.response.tolist(), text)[:, 0]
    last_tokens = [*(np.searchsorted(starts, ends[:-1]) - 1).tolist(), len(starts) - 1]
    if starts[0] < 0 or last_tokens == (spans.positions("steps") - len(spans.prompt)).tolist():
        return spans
    return replace(spans, step_ends=tuple(last_tokens))


def _digest(spans: Spans) -> str:
    """A trace's own tags and steps decide which tokens some pools cover, so values made with others are not reused."""
    hashed = hashlib.sha256(spans.question.encode() + b"\0" + len(spans.prompt).to_bytes(4, "little"))
    hashed.update(np.concatenate([spans.prompt, spans.response]).astype("<i4").tobytes())
    of_tokens = hashed.hexdigest()[:16]
    own = [*spans.thinking_tags, *spans.step_ends, *spans.turns]
    return digest(of_tokens, *own) if own else of_tokens
