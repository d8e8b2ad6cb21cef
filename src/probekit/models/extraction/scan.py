"""The first pass over a file of traces, which checks each."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.data.grading.rules import RuleGrader, answer_key, rules_of
from probekit.data.options import PromptOptions
from probekit.data.parts import PartFacts, part_facts
from probekit.data.traces import Trace, label_columns
from probekit.models.extraction.batching import BatchItem
from probekit.models.extraction.encoding import Encoded, Encoder
from probekit.models.extraction.prompts import PromptReader, Settings
from probekit.models.extraction.token_ids import has_unexplained_prompt_ids, stale_ids, without_ids
from probekit.models.runners.prefixes import PrefixFinder
from probekit.store.listing import Grading, LabelRow

_BRACES = re.compile(r"\{[^{}]*\}|[{}]")


class TraceScan:
    """Keeps a few small facts about each trace, and none of its text or tokens."""

    def __init__(
        self,
        encoder: Encoder,
        traces: Iterable[Trace],
        skip_long: bool,
        count_steps: bool,
        for_forcing: bool = False,
        known: Sequence[Settings] = (),
    ) -> None:
        """`known` are the settings of prompts that are looked for first."""
        self.thinking = 0  # the traces that think, which are counted `for_forcing`
        self.items: list[BatchItem] = []
        self.labels: dict[str, LabelRow] = {}
        self.sampling: list[dict[str, Any]] = []
        self.first_ids: list[str] = []  # of the first trace with each of `sampling`
        self.unfinished = set[str]()  # the traces whose thinking never closed
        self._encoder, self._count_steps, self._for_forcing = encoder, count_steps, for_forcing
        self._reader = PromptReader(encoder.model.tokenizer, known)
        self._stale_ids: dict[str, list[str]] = {}
        self._unexplained: list[str] = []  # traces whose ids of the prompt may be another tokenizer's
        self._any_ids_agree = False
        self._unclosed: list[str] = []
        self._unused = {name: text for name, text in encoder.prompting.keywords().items() if text}  # by any trace
        model, prompts, too_long = encoder.model, PrefixFinder(), []
        for given in traces:
            trace, encoded = self._encode(given)
            if len(encoded.spans) <= model.context_length:
                self._add(trace, encoded, prompts.add(encoded.spans.prompt))
                continue
            too_long.append(
                f"Trace {trace.id} is too long: {len(encoded.spans)} tokens, where the context of "
                f"{model.name} holds {model.context_length}."
            )
            if not skip_long:
                raise ProbekitError(f"{too_long[0]} Remove it, or pass --skip-long to leave such traces out.")
        self.too_long = len(too_long)
        if too_long:
            warn(f"left out {len(too_long)} trace(s). {too_long[0]}")
        if model.may_pack:
            prefix = cache(prompts.prefix)
            self.items = [item._replace(prefix=prefix(item.prompt)) for item in self.items]
        self._report()

    def require_traces(self) -> None:
        if not self.labels:
            name = self._encoder.model.name
            raise ProbekitError(f"Every trace is too long for {name}. Use a model with a longer context.")

    def is_cut_off(self, trace: Trace) -> bool:
        return self.labels[trace.id].cut_off if trace.id in self.labels else trace.cut_off

    def as_replayed(self, trace: Trace) -> Trace:
        return without_ids(trace, self._stale_ids.get(trace.id, []))

    def _encode(self, trace: Trace) -> tuple[Trace, Encoded]:
        """The trace as it is replayed, and its tokens."""
        if trace.is_plain_text and self._encoder.prompting != PromptOptions():
            raise ProbekitError("Plain texts get no prompt. Leave --system and --prompt-template out.")
        encoded = self._encoder(trace)
        if stale := stale_ids(trace, encoded):
            self._stale_ids[trace.id] = stale
            trace = self.as_replayed(trace)
            encoded = self._encoder(trace)
            if has_unexplained_prompt_ids(trace, encoded.spans.tokenizer):
                self._unexplained.append(trace.id)
        self._any_ids_agree |= bool(trace.response_token_ids)
        return trace, encoded

    def _add(self, trace: Trace, encoded: Encoded, prompt_key: int) -> None:
        entry, cut_off = encoded.entry, trace.cut_off
        if self._for_forcing and encoded.spans.turns:
            raise ProbekitError(
                f"Trace {trace.id} is a transcript, and --force-answers closes the thinking of a single response. "
                "Leave the option out, or give each chat's last reply in `response`."
            )
        is_open = encoded.thinking and not encoded.thinking.closed
        if entry.response_tokens and (is_open or (trace.reply is None and not trace.is_plain_text)):
            self.unfinished.add(trace.id)
        if is_open and not cut_off:
            self._unclosed.append(trace.id)
            cut_off = True
        answer = "" if trace.is_plain_text else answer_key(trace)
        columns = {name: cell for name, cell in label_columns(trace).items() if cell is not None} or None
        grading = _grading(trace, encoded, cut_off) if self._for_forcing else None
        self.thinking += bool(grading and encoded.spans.open_thinking)
        self.labels[trace.id] = LabelRow(
            trace.problem_id, trace.correct, cut_off, trace.grade_reason, entry.digest, answer, columns, grading
        )._replace(parts=_parts(trace, encoded), turns=list(map(list, encoded.spans.turns)) or None)
        sampling = self._reader.settings(trace, encoded.prompt, self._encoder.prompting.prompt_template)
        self._unused = {name: text for name, text in self._unused.items() if _ignores(trace, encoded, name, text)}
        if sampling not in self.sampling:
            self.sampling.append(sampling)
            self.first_ids.append(trace.id)
        steps = _count_steps(encoded) if self._count_steps else 0
        text_bytes = sum(len(text.encode()) for text in encoded.text)
        self.items.append(BatchItem(entry, prompt_key, text_bytes, steps, len(encoded.spans.response)))

    def _report(self) -> None:
        if self._unused and self.labels:
            flags = " and ".join(f"--{name.replace('_', '-')}" for name in self._unused)
            raise ProbekitError(
                f"Every trace holds its own prompt, so {flags} would change nothing. Leave that out, or remove "
                "`prompt`, `prompt_token_ids` and `sampling` to replay the responses after another prompt."
            )
        if self._unexplained and not self._any_ids_agree:
            raise ProbekitError(
                f"The token ids of trace {self._unexplained[0]} spell neither its question nor its response, so "
                "another tokenizer made them. Use the model that wrote it, or remove prompt_token_ids and "
                "response_token_ids."
            )
        if self._stale_ids:
            warn(
                f"in {len(self._stale_ids)} trace(s), such as {next(iter(self._stale_ids))}, the token ids do not "
                "spell the text. The text is tokenised and replayed in their place."
            )
        if self._unclosed:
            warn(
                f"the model's template opens a thinking span, which {len(self._unclosed)} trace(s) never close, such "
                f"as {self._unclosed[0]}. They count as cut off. If their thinking was removed, restore it."
            )


def _parts(trace: Trace, encoded: Encoded) -> PartFacts | None:
    """A transcript's steps are the assistant's turns, and its labels may quote any of them."""
    if not encoded.spans.turns:
        return part_facts(trace, encoded.text[1])
    facts = part_facts(replace(trace, response=encoded.text[1]), encoded.text[1]) or PartFacts()
    last_tokens = np.diff(encoded.spans.turns).cumsum() - 1
    return facts | {
        "steps": len(last_tokens),
        "step_ends": encoded.spans.offsets(encoded.text[1])[last_tokens, 1].tolist(),
    }


def _count_steps(encoded: Encoded) -> int:
    ends = encoded.spans.step_ends
    if empty := [step for step, (before, end) in enumerate(pairwise([-1, *ends])) if end <= before]:
        raise ProbekitError(
            f"Step {empty[0]} (from 0) of trace {encoded.entry.id} has no token of its own. Remove it, or join it to "
            "the next, and change any labels to match."
        )
    return len(encoded.spans.positions("steps"))


def _grading(trace: Trace, encoded: Encoded, cut_off: bool) -> Grading:
    rules, unit = rules_of(trace), str(trace.extra.get("unit") or "")
    final = None if cut_off else (rules or RuleGrader()).answer(trace)
    grading = Grading(final_answer=final, accepted=trace.accepted, choices=list(trace.choices), unit=unit)
    if trace.question != encoded.text[0]:
        grading["question"] = trace.question
    if rules != RuleGrader():
        grading["rules"] = (rules.name, rules.tolerance) if rules else None
    return grading


def _ignores(trace: Trace, encoded: Encoded, option: str, text: str) -> bool:
    """Whether a trace has a prompt of its own, which was not made with this system message or template."""
    sampling = trace.extra.get("sampling")
    if not (trace.prompt or trace.prompt_token_ids) or (isinstance(sampling, dict) and sampling.get(option) == text):
        return False
    return not all(words.strip() in encoded.prompt for words in _BRACES.split(text))
