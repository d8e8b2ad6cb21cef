"""The first pass over a file of traces, which checks each."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.data.grading.rules import answer_key
from probekit.data.options import PromptOptions
from probekit.data.traces import Trace, label_columns
from probekit.models.extraction.batching import BatchItem
from probekit.models.extraction.encoding import Encoded, Encoder
from probekit.models.extraction.prompts import PromptReader
from probekit.models.extraction.token_ids import has_unexplained_prompt_ids, stale_ids, without_ids
from probekit.models.prefixes import PrefixFinder
from probekit.store.listing import LabelRow


class TraceScan:
    """Keeps a few small facts about each trace, and none of its text or tokens."""

    def __init__(self, encoder: Encoder, traces: Iterable[Trace], skip_long: bool, count_steps: bool) -> None:
        self.items: list[BatchItem] = []
        self.labels: dict[str, LabelRow] = {}
        self.sampling: list[dict[str, Any]] = []
        self._prompts, model = PrefixFinder(), encoder.model
        self._reader = PromptReader(model.tokenizer)
        self._stale_ids: dict[str, list[str]] = {}
        too_long, unclosed, unexplained, any_ids_agree = [], [], [], False
        for given in traces:
            if given.is_plain_text and encoder.prompting != PromptOptions():
                raise ProbekitError("Plain texts get no prompt. Leave --system and --prompt-template out.")
            trace, encoded = given, encoder(given)
            if stale := stale_ids(given, encoded):
                self._stale_ids[given.id] = stale
                trace = self.as_replayed(given)
                encoded = encoder(trace)
                unexplained += [trace.id] * has_unexplained_prompt_ids(trace, model.tokenizer)
            any_ids_agree = any_ids_agree or bool(trace.response_token_ids)
            if len(encoded.spans) > model.context_length:
                too_long.append(
                    f"Trace {trace.id} is too long: {len(encoded.spans)} tokens, where the context of "
                    f"{model.name} holds {model.context_length}."
                )
                if not skip_long:
                    raise ProbekitError(f"{too_long[0]} Remove it, or pass --skip-long to leave such traces out.")
                continue
            if encoded.thinking and not encoded.thinking.closed and not trace.cut_off:
                unclosed.append(trace.id)
            self._add(trace, encoded, encoder.prompting, count_steps)
        if too_long:
            warn(f"left out {len(too_long)} trace(s). {too_long[0]}")
        if not self.labels:
            raise ProbekitError(f"Every trace is too long for {model.name}. Use a model with a longer context.")
        if model.may_pack:
            prefix = cache(self._prompts.prefix)
            self.items = [item._replace(prefix=prefix(item.prompt)) for item in self.items]
        del self._prompts
        if unexplained and not any_ids_agree:
            raise ProbekitError(
                f"The token ids of trace {unexplained[0]} spell neither its question nor its response, so another "
                "tokenizer made them. Use the model that wrote it, or remove prompt_token_ids and response_token_ids."
            )
        if self._stale_ids:
            warn(
                f"in {len(self._stale_ids)} trace(s), such as {next(iter(self._stale_ids))}, the token ids do not "
                "spell the text. The text is tokenised and replayed in their place."
            )
        if unclosed:
            self.labels |= {name: self.labels[name]._replace(cut_off=True) for name in unclosed}
            warn(
                f"the model's template opens a thinking span, which {len(unclosed)} trace(s) never close, such as "
                f"{unclosed[0]}. They count as cut off. If their thinking was removed, restore it."
            )

    def as_replayed(self, trace: Trace) -> Trace:
        return without_ids(trace, self._stale_ids.get(trace.id, []))

    def _add(self, trace: Trace, encoded: Encoded, prompting: PromptOptions, count_steps: bool) -> None:
        entry = encoded.entry
        answer = "" if trace.is_plain_text else answer_key(trace)
        columns = {name: cell for name, cell in label_columns(trace).items() if cell is not None} or None
        self.labels[trace.id] = LabelRow(
            trace.problem_id, trace.correct, trace.cut_off, trace.grade_reason, entry.digest, answer, columns
        )
        sampling = self._reader.settings(trace, encoded.prompt, prompting.prompt_template)
        if sampling not in self.sampling:
            self.sampling.append(sampling)
        steps = len(encoded.spans.positions("steps")) if count_steps else 0
        text_bytes = sum(len(text.encode()) for text in encoded.text)
        self.items.append(BatchItem(entry, self._prompts.add(encoded.spans.prompt), text_bytes, steps))
