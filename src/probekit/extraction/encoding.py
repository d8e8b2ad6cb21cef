"""From traces to the exact token ids that are replayed, and the first pass over a file, which checks each."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import PLAIN_TEXT
from probekit.data.chats import whole_question
from probekit.data.columns import is_chat
from probekit.data.options import PromptOptions
from probekit.data.prompts import PLACEHOLDER, user_message
from probekit.data.thinking import Thinking, ThinkingFormat, find_thinking, full_response
from probekit.data.traces import Trace, label_columns
from probekit.extraction.batching import BatchItem
from probekit.grading.answers import answer_lead
from probekit.grading.grader import answer_key
from probekit.models.model import Model
from probekit.models.prefixes import PrefixFinder
from probekit.models.text import bos_of, decode, encode, render_prompt, response_end, spellings, thinking_format
from probekit.signals.spans import Spans
from probekit.store.labels import LabelRow
from probekit.store.layout import Entry


@dataclass(frozen=True)
class Encoded:
    entry: Entry
    text: tuple[str, str]  # question, response
    spans: Spans
    thinking: Thinking | None  # as replayed, where the template may have opened the span
    shared: int = 0  # tokens that begin every prompt of its batch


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
        if trace.is_plain_text:  # the model reads the text alone, and its first token stands for the prompt
            ids = encode(tokenizer, bos_of(tokenizer)) + encode(tokenizer, trace.response)
            rendered, text, prompt, response = "", trace.response, ids[:1], ids[1:]
        else:
            rendered, prompt = self._prompt(trace)
            text = full_response(rendered, trace.response, trace.reasoning, trace.thinking_tags, self._thinking_format)
            response = trace.response_token_ids or encode(tokenizer, text)
        end = response_end(tokenizer, self.model.stop_ids, response)
        prompt_ids, response_ids = self._checked(prompt, trace), self._checked(response[:end], trace)
        digest = hashlib.sha256(trace.question.encode() + b"\0" + len(prompt).to_bytes(4, "little"))
        digest.update(np.concatenate([prompt_ids, response_ids]).astype("<i4").tobytes())
        return Encoded(
            Entry(trace.id, digest.hexdigest()[:16], len(prompt), end),
            (whole_question(trace.question, trace.extra.get("history")), text),
            Spans(
                tokenizer,
                prompt_ids,
                response_ids,
                self.first_tokens,
                trace.choices,
                answer_lead(trace.prefill),
                trace.thinking_tags,
            ),
            None if trace.is_plain_text else find_thinking(rendered, text, trace.thinking_tags),
        )

    def _prompt(self, trace: Trace) -> tuple[str, list[int]]:
        tokenizer = self.model.tokenizer
        if ids := trace.prompt_token_ids:
            return trace.prompt or decode(tokenizer, self._checked(ids, trace).tolist()), ids
        rendered = trace.prompt or self._render(trace)
        return rendered, encode(tokenizer, rendered)

    @cached_property
    def _thinking_format(self) -> ThinkingFormat | None:
        return thinking_format(self.model.tokenizer)

    @cached_property
    def _special_tokens(self) -> tuple[str, ...]:
        return tuple(token for token in self.model.tokenizer.get_added_vocab() if token.strip())

    def _render(self, trace: Trace) -> str:
        if trace.question.startswith(self._special_tokens):  # a dump whose only prompt column is already rendered
            return trace.extra.get("source_prompt") or trace.question
        system = self.prompting.system if self.prompting.system is not None else trace.extra.get("system")
        message = user_message(trace.question, self.prompting.prompt_template or PLACEHOLDER)
        if self.prompting.prompt_template is None and isinstance(sent := trace.extra.get("sent_message"), str):
            message = sent
        system, history = system if isinstance(system, str) and system else None, trace.extra.get("history")
        return render_prompt(self.model.tokenizer, message, system, history if history and is_chat(history) else ())

    def _checked(self, ids: list[int], trace: Trace) -> np.ndarray:
        if ids and max(ids) >= self.model.config.vocab_size:
            raise ProbekitError(
                f"Trace {trace.id} has the token id {max(ids)}, but {self.model.name} knows only "
                f"{self.model.config.vocab_size} tokens. Use the model that wrote it, or remove its token ids."
            )
        return np.array(ids, dtype=np.int64)


class TraceScan:
    """Keeps a few small facts about each trace, and none of its text or tokens."""

    def __init__(self, encoder: Encoder, traces: Iterable[Trace], skip_long: bool, count_steps: bool) -> None:
        self.items: list[BatchItem] = []
        self.labels: dict[str, LabelRow] = {}
        self.sampling: list[dict[str, Any]] = []
        self._prompts, model = PrefixFinder(), encoder.model
        too_long, misspelt, unclosed = [], [], []
        any_closed = False
        for trace in traces:
            if trace.is_plain_text and encoder.prompting != PromptOptions():
                raise ProbekitError("Plain texts get no prompt. Leave --system and --prompt-template out.")
            encoded = encoder(trace)
            if len(encoded.spans) > model.context:
                too_long.append(
                    f"Trace {trace.id} is too long: {len(encoded.spans)} tokens, where the context of "
                    f"{model.name} holds {model.context}."
                )
                if not skip_long:
                    raise ProbekitError(f"{too_long[0]} Remove it, or pass --skip-long to leave such traces out.")
                continue
            if trace.response_token_ids and not _ids_match_text(encoded):
                misspelt.append(trace.id)
            if encoded.thinking and not encoded.thinking.closed and not trace.cut_off:
                unclosed.append(trace.id)
            any_closed = any_closed or bool(encoded.thinking and encoded.thinking.closed)
            self._add(trace, encoded, encoder.prompting, count_steps)
        if too_long:
            warn(f"left out {len(too_long)} trace(s). {too_long[0]}")
        if not self.labels:
            raise ProbekitError(f"Every trace is too long for {model.name}. Use a model with a longer context.")
        if model.may_pack:
            prefix = cache(self._prompts.prefix)
            self.items = [item._replace(prefix=prefix(item.prompt)) for item in self.items]
        del self._prompts
        if misspelt:
            warn(
                f"in {len(misspelt)} trace(s), such as {misspelt[0]}, the token ids do not spell the response. The "
                "ids are replayed. If the text was edited, or another tokenizer made them, remove the ids."
            )
        opening = f"the model's template opens a thinking span, which {len(unclosed)} trace(s) never close"
        if unclosed and any_closed:
            self.labels |= {name: self.labels[name]._replace(cut_off=True) for name in unclosed}
            warn(f"{opening}, such as {unclosed[0]}. They count as cut off.")
        elif unclosed:
            warn(f"{opening}. No trace does, so they count as finished. If their thinking was removed, restore it.")

    def _add(self, trace: Trace, encoded: Encoded, prompting: PromptOptions, count_steps: bool) -> None:
        entry = encoded.entry
        answer, columns = "" if trace.is_plain_text else answer_key(trace), label_columns(trace) or None
        self.labels[trace.id] = LabelRow(
            trace.problem_id, trace.correct, trace.cut_off, trace.grade_reason, entry.digest, answer, columns
        )
        sampling = {PLAIN_TEXT: True} if trace.is_plain_text else trace.extra.get("sampling")
        if not (isinstance(sampling, dict) or trace.prompt or trace.prompt_token_ids):  # so we rendered its prompt
            sampling = {"system": prompting.system, "prompt_template": prompting.prompt_template or PLACEHOLDER}
        if tags := trace.thinking_tags:  # a probe's monitor then knows them too
            sampling = (sampling if isinstance(sampling, dict) else {}) | {"thinking_tags": list(tags)}
        if isinstance(sampling, dict) and sampling not in self.sampling:
            self.sampling.append(sampling)
        steps = len(encoded.spans.positions("steps")) if count_steps else 0
        text_bytes = sum(len(text.encode()) for text in encoded.text)
        self.items.append(BatchItem(entry, self._prompts.add(encoded.spans.prompt), text_bytes, steps))


def _ids_match_text(encoded: Encoded) -> bool:
    """Whether the ids spell the response, apart from spacing and special tokens."""
    tokenizer, ids, text = encoded.spans.tokenizer, encoded.spans.response.tolist(), encoded.text[1]
    if decode(tokenizer, ids) == text:
        return True
    kept, written = spellings(tokenizer, ids, text)
    return kept == written
