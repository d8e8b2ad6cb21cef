"""The first pass over a file of traces: check each, and note its size."""

from collections.abc import Iterable
from typing import Any

from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.data.prompts import PLACEHOLDER
from probekit.data.thinking import CLOSE
from probekit.data.traces import Trace
from probekit.extraction.batching import BatchItem
from probekit.extraction.encoding import Encoded, Encoder, ids_match_text
from probekit.store.labels import LabelRow


class TraceScan:
    """Keeps a few small facts about each trace, and none of its text or tokens."""

    def __init__(self, encoder: Encoder, count_steps: bool) -> None:
        self._encoder, self._count_steps = encoder, count_steps
        self.items: list[BatchItem] = []
        self.labels: dict[str, LabelRow] = {}
        self.sampling: list[dict[str, Any]] = []

    def read(self, traces: Iterable[Trace], skip_long: bool) -> None:
        model = self._encoder.model
        too_long, misspelt, unclosed = [], [], []
        any_closed = False
        for trace in traces:
            encoded = self._encoder(trace)
            if len(encoded.spans) > model.context:
                too_long.append(
                    f"Trace {trace.id} is too long: {len(encoded.spans)} tokens, where the context of "
                    f"{model.name} holds {model.context}."
                )
                if not skip_long:
                    raise ProbekitError(f"{too_long[0]} Remove it, or pass --skip-long to leave such traces out.")
                continue
            if trace.response_token_ids and not ids_match_text(encoded):
                misspelt.append(trace.id)
            if encoded.still_thinking and not trace.cut_off:
                unclosed.append(trace.id)
            any_closed = any_closed or CLOSE in encoded.text[1]
            self._add(trace, encoded)
        if too_long:
            warn(f"left out {len(too_long)} trace(s). {too_long[0]}")
        if not self.labels:
            raise ProbekitError(f"Every trace is too long for {model.name}. Use a model with a longer context.")
        if misspelt:
            warn(
                f"in {len(misspelt)} trace(s), such as {misspelt[0]}, the token ids do not spell the response. The "
                "ids are replayed. If the text was edited, or another tokenizer made them, remove the ids."
            )
        if unclosed:
            self._settle(unclosed, any_closed)

    def _settle(self, unclosed: list[str], others_close: bool) -> None:
        """The template opened a thinking span that these never close: they were cut off, or saved without it."""
        opening = f"the model's template opens a thinking span, which {len(unclosed)} trace(s) never close"
        if others_close:
            self.labels |= {name: self.labels[name]._replace(cut_off=True) for name in unclosed}
            warn(f"{opening}, such as {unclosed[0]}. They count as cut off.")
        else:
            warn(f"{opening}. No trace does, so they count as finished. If their thinking was removed, restore it.")

    def _add(self, trace: Trace, encoded: Encoded) -> None:
        entry = encoded.entry
        self.labels[trace.id] = LabelRow(
            trace.problem_id, trace.correct, trace.cut_off, trace.grade_reason, entry.digest
        )
        sampling = trace.extra.get("sampling")
        if not (isinstance(sampling, dict) or trace.prompt or trace.prompt_token_ids):  # so we rendered its prompt
            prompting = self._encoder.prompting
            sampling = {"system": prompting.system, "prompt_template": prompting.prompt_template or PLACEHOLDER}
        if isinstance(sampling, dict) and sampling not in self.sampling:
            self.sampling.append(sampling)
        steps = len(encoded.spans.positions("steps")) if self._count_steps else 0
        text_bytes = sum(len(text.encode()) for text in encoded.text)
        self.items.append(BatchItem(entry, hash(encoded.spans.prompt.tobytes()), text_bytes, steps))
