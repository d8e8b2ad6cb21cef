"""The first pass over a file of traces: check each, and find what the store lacks of it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from probekit.console import warn
from probekit.data.thinking import CLOSE
from probekit.data.traces import Trace
from probekit.errors import ProbekitError
from probekit.extraction.encoding import Encoded, Encoder, ids_match_text
from probekit.extraction.estimate import Tally
from probekit.store.index import Index
from probekit.store.labels import Label
from probekit.store.layout import Entry, Feature, plans_for


@dataclass(frozen=True)
class Pass:
    """One replay of the traces that lack the same features."""

    tally: Tally
    entries: dict[str, Entry]


class Survey:
    """Keeps a few small facts about each trace, and none of its text or tokens."""

    def __init__(self, encoder: Encoder, index: Index | None, wanted: set[Feature], ig_target: str) -> None:
        self._encoder, self._index = encoder, index
        self.labels: dict[str, Label] = {}
        self.sampling: list[dict[str, Any]] = []
        self.passes: list[Pass] = []
        self.first: Encoded | None = None  # of those to be replayed
        self._digests = dict(zip(index.traces["id"], index.traces["digest"], strict=True)) if index else {}
        self._held: dict[str, set[frozenset[Feature]]] = defaultdict(set)
        for part in index.parts if index else ():
            for name in part.traces["id"]:
                self._held[name].add(part.features)

        @cache
        def passes_for(lacking: frozenset[Feature]) -> list[Pass]:
            passes = [Pass(Tally(plan, ig_target), {}) for plan in plans_for(lacking)]
            self.passes += passes
            return passes

        self._passes_given = cache(lambda held: passes_for(frozenset(wanted.difference(*held))))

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
        if self._index and self._digests.get(trace.id, entry.digest) != entry.digest:
            raise ProbekitError(
                f"Trace {trace.id} has changed since it was stored in {self._index.path}: its text or its prompt "
                "differs. Give it a new id, or extract into a new store."
            )
        self.labels[trace.id] = Label(trace.problem_id, trace.correct, trace.cut_off, trace.grade_reason)
        sampling = trace.extra.get("sampling")
        if isinstance(sampling, dict) and sampling not in self.sampling:
            self.sampling.append(sampling)
        for each in self._passes_given(frozenset(self._held.get(trace.id, ()))):
            self.first = self.first or encoded
            each.entries[trace.id] = entry
            has_steps = any("steps" in grid.pools for grid in each.tally.plan.values())
            each.tally.add(
                entry.prompt_tokens,
                entry.response_tokens,
                sum(len(text.encode()) for text in encoded.text),
                len(encoded.spans.positions("steps")) if has_steps else 0,
            )
