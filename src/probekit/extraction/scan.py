"""The first pass over a file of traces, which checks each."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import PLAIN_TEXT
from probekit.data.options import PromptOptions
from probekit.data.prompts import PLACEHOLDER
from probekit.data.traces import Trace, label_columns
from probekit.extraction.batching import BatchItem
from probekit.extraction.encoding import Encoded, Encoder
from probekit.grading.rules import answer_key
from probekit.models.prefixes import PrefixFinder
from probekit.models.text import decode, spellings
from probekit.store.labels import LabelRow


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
