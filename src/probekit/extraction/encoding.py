"""From a trace to the exact token ids that are replayed."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from probekit.core.errors import ProbekitError
from probekit.data.chats import whole_question
from probekit.data.columns import is_chat
from probekit.data.options import PromptOptions
from probekit.data.prompts import user_message
from probekit.data.thinking import find_thinking, full_response, opens_thinking
from probekit.data.traces import Trace
from probekit.models.model import Model
from probekit.models.text import decode, encode, render_prompt, response_end
from probekit.signals.spans import Spans
from probekit.store.layout import Entry


@dataclass(frozen=True)
class Encoded:
    entry: Entry
    text: tuple[str, str]  # question, response
    spans: Spans
    still_thinking: bool  # as replayed, where the template may have opened the span


@dataclass(frozen=True)
class Encoder:
    """`prompting` applies to traces that do not say what their prompt was."""

    model: Model
    first_tokens: int
    prompting: PromptOptions = PromptOptions()

    def __call__(self, trace: Trace) -> Encoded:
        tokenizer = self.model.tokenizer
        if trace.prompt_token_ids:
            prompt = trace.prompt_token_ids
            rendered = trace.prompt or decode(tokenizer, self._checked(prompt, trace).tolist())
        else:
            rendered = trace.prompt or self._render(trace)
            prompt = encode(tokenizer, rendered)
        text = full_response(rendered, trace.response, trace.reasoning)
        response = trace.response_token_ids or encode(tokenizer, text)
        end = response_end(tokenizer, self.model.stop_ids, response)
        thinking = find_thinking(text, opens_thinking(rendered))
        prompt_ids, response_ids = self._checked(prompt, trace), self._checked(response[:end], trace)
        digest = hashlib.sha256(trace.question.encode() + b"\0" + len(prompt).to_bytes(4, "little"))
        digest.update(np.concatenate([prompt_ids, response_ids]).astype("<i4").tobytes())
        return Encoded(
            Entry(trace.id, digest.hexdigest()[:16], len(prompt), end),
            (whole_question(trace.question, trace.extra.get("history")), text),
            Spans(tokenizer, prompt_ids, response_ids, self.first_tokens, trace.choices),
            thinking is not None and not thinking.closed,
        )

    @cached_property
    def _special_tokens(self) -> tuple[str, ...]:
        return tuple(token for token in self.model.tokenizer.get_added_vocab() if token.strip())

    def _render(self, trace: Trace) -> str:
        if trace.question.startswith(self._special_tokens):  # a dump whose only prompt column is already rendered
            return trace.extra.get("source_prompt") or trace.question
        system = self.prompting.system if self.prompting.system is not None else trace.extra.get("system")
        message = user_message(trace.question, self.prompting.prompt_template or "{question}")
        system, history = system if isinstance(system, str) and system else None, trace.extra.get("history")
        return render_prompt(self.model.tokenizer, message, system, history if history and is_chat(history) else ())

    def _checked(self, ids: list[int], trace: Trace) -> np.ndarray:
        if ids and max(ids) >= self.model.config.vocab_size:
            raise ProbekitError(
                f"Trace {trace.id} has the token id {max(ids)}, but {self.model.name} knows only "
                f"{self.model.config.vocab_size} tokens. Use the model that wrote it, or remove its token ids."
            )
        return np.array(ids, dtype=np.int64)


def ids_match_text(encoded: Encoded) -> bool:
    """Whether the ids spell the response, apart from spacing and special tokens."""
    tokenizer = encoded.spans.tokenizer
    spelt = decode(tokenizer, encoded.spans.response.tolist())
    if spelt == encoded.text[1]:
        return True
    kept, written = (
        tokenizer.decode(ids, skip_special_tokens=True)
        for ids in (encoded.spans.response.tolist(), encode(tokenizer, encoded.text[1]))
    )
    return "".join(kept.split()) == "".join(written.split())
