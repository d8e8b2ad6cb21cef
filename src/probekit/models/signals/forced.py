"""Forced answers: at each step of the thinking, close it, and read the answer that the model would give."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from probekit.core.vocabulary import TOP_K
from probekit.data.steps import ANSWER_CUE, MOST_ANSWER_TOKENS, answer_is_complete, forced_box
from probekit.models.checkpoints import Checkpoint
from probekit.models.model import Model
from probekit.models.runners.base import Branches, Fork
from probekit.models.signals.base import Collect, Cost, Lengths, Signal
from probekit.models.signals.forward import ForwardPass, Pooled
from probekit.models.signals.options import SignalOptions
from probekit.models.signals.spans import Spans
from probekit.models.signals.topk import topk_signal
from probekit.models.text import decode, encode
from probekit.store.layout import FORCED, ForcedRow, Grid
from probekit.store.settings import Settings


@dataclass
class ForcedAnswer:
    """It is drawn greedily, after the tokens of `cue`."""

    end: int  # the response's tokens before it
    cue: list[int]
    ids: list[int] = field(default_factory=list)
    text: str = ""
    log_probability: float = 0.0

    def add(self, model: Model | Checkpoint, top_ids: Sequence[int], log_probabilities: np.ndarray) -> bool:
        """Take the first of the likeliest tokens, and say whether that ends the answer."""
        self.text = decode(model.tokenizer, [*self.ids, top_ids[0]])
        alike = [0]
        if box := forced_box(self.text):  # `}` and `}.` end the same answer
            texts = (decode(model.tokenizer, [*self.ids, token]) for token in top_ids)
            alike = [place for place, text in enumerate(texts) if forced_box(text) == box]
        self.log_probability += float(np.logaddexp.reduce(log_probabilities[alike]))
        self.ids.append(top_ids[0])
        return answer_is_complete(self.text) or top_ids[0] in model.stop_ids or len(self.ids) == MOST_ANSWER_TOKENS

    def row(self, model: Model | Checkpoint) -> ForcedRow:
        inside = encode(model.tokenizer, (forced_box(self.text) or "")[1:-1])
        tokens = len(self.cue) + len(self.ids)
        return ForcedRow(self.end, tokens, self.log_probability, len(inside), len(self.text.encode()))


class ForcedAnswers(Signal):
    """A trace's first one is forced as soon as its thinking opens."""

    name, is_probed = FORCED.signal, False

    def pools(self, options: SignalOptions) -> list[str | None]:
        return [FORCED.pool]

    def settings(self) -> Settings:
        return {self.name: {"cue": ANSWER_CUE, "most_tokens": MOST_ANSWER_TOKENS}}

    def capture(self, forward: ForwardPass, grid: Grid) -> Collect:
        model, traces = forward.model, forward.traces
        planned = [_planned(model, trace) for trace in traces]
        forks = [Fork(i, len(traces[i].prompt) + answer.end) for i, own in enumerate(planned) for answer in own]
        if forks:
            ids = [np.concatenate([trace.prompt, trace.response]) for trace in traces]
            branches = model.runner.branches(ids, forks, forward.prefix)
            if branches.needs_replay:
                forward.on_attention += [(layer, branches.keep) for layer in range(model.layers)]
            forward.afterwards.append(lambda: _draw(model, branches, [answer for own in planned for answer in own]))
        return lambda: [_as_stored(model, trace, own) for trace, own in zip(traces, planned, strict=True)]

    def cost(self, model: Model, grid: Grid, lengths: Lengths, batch_tokens: int) -> Cost:
        """A batch's keys and values are kept, in rows that padding may make twice as long."""
        tokens = min(int(lengths.total.sum()), max(int(lengths.total.max()), batch_tokens))
        values = (len(ForcedRow._fields) + 3) * int(lengths.steps.sum())  # with the texts and the steps' ends
        return Cost(values, arrays=4, working=tokens * (model.sizes.block_bytes + 2 * model.sizes.cache_bytes))


def _planned(model: Model, trace: Spans) -> list[ForcedAnswer]:
    """None is forced where it might not fit in the context."""
    if trace.open_thinking is None:
        return []
    marks, start, end = trace.open_thinking
    cue, ends = encode(model.tokenizer, marks.closing + ANSWER_CUE), trace.positions("steps") - len(trace.prompt) + 1
    room = model.context_length - len(trace.prompt) - len(cue) - MOST_ANSWER_TOKENS
    return [
        ForcedAnswer(each, cue) for each in (start, *ends[(start <= ends) & (ends <= end)].tolist()) if each <= room
    ]


def _draw(model: Model, branches: Branches, answers: list[ForcedAnswer]) -> None:
    for group, extend in branches.groups():
        tokens = {branch: answers[branch].cue for branch in group}
        while tokens:
            states = extend(tokens)
            values, top_ids = topk_signal(model, states, torch.zeros(len(states), dtype=torch.long))
            drawn = zip(tokens, top_ids.tolist(), values[:, :TOP_K].cpu().numpy(), strict=True)
            tokens = {branch: ids[:1] for branch, ids, top in drawn if not answers[branch].add(model, ids, top)}


def _as_stored(model: Model, trace: Spans, answers: list[ForcedAnswer]) -> Pooled:
    rows = np.array([answer.row(model) for answer in answers], np.float32).reshape(-1, len(ForcedRow._fields))
    text = np.frombuffer("".join(answer.text for answer in answers).encode(), np.uint8)
    thinking = np.array(trace.open_thinking[1:] if trace.open_thinking else [], np.int32)
    return {"steps": rows[None], "text": text[None], "thinking": thinking[None]}
