"""Monitoring probekit's own generation, and cutting responses short by their score."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from probekit.core.digests import Identity, digest
from probekit.data.thinking import THINK, Tags
from probekit.generation.batch import StepObserver
from probekit.generation.interface import Completion, OnStep, Request, Sampling
from probekit.generation.local import LocalGenerator, in_order
from probekit.generation.pool import PoolGenerator
from probekit.models.model import Model
from probekit.models.runner import Cache
from probekit.models.text import encode, thinking_format
from probekit.monitoring.checks import require_same_weights
from probekit.monitoring.projector import ProbeProjector
from probekit.monitoring.replay import read_whole
from probekit.monitoring.tracker import ScoreTracker, Token
from probekit.probing.saved import Probe
from probekit.runtime.workers import InProcess
from probekit.signals.topk import summarise_logits


@dataclass(frozen=True)
class EarlyStop:
    rule: str  # abandon or think
    threshold: float


class MonitoredGenerator(PoolGenerator):
    """Its completions carry their scores and confidences."""

    def __init__(
        self, model: Model, probe: Probe | None, batch_size: int | None, cut: EarlyStop | None = None, tags: Tags = ()
    ) -> None:
        super().__init__(InProcess(model), batch_size)
        self._model, self._projector, self._cut = model, ProbeProjector(probe), cut
        self._closing = encode(model.tokenizer, (thinking_format(model.tokenizer, tags) or THINK).closing)
        self.openings: dict[str, list[int]] = {}  # responses whose thinking is to be closed after these tokens

    def settings(self) -> dict[str, Any]:
        probe = self._projector.probe
        heads = (probe, probe.running) if probe else ()
        weights = [head.weight.tobytes().hex() for head in heads if head]
        if stack := probe and probe.stack:
            weights += [each.tobytes().hex() for each in (stack.coefficients, *(m.weight for m in stack.members))]
        running = probe and probe.running
        calibration = running and digest(running.prior, running.calibration.tobytes().hex())
        return super().settings() | {"probe": probe and digest(probe.bias, *weights), "calibration": calibration}

    def fingerprint(self) -> Identity[Any]:
        if probe := self._projector.probe:
            require_same_weights(probe, self._model, self._model.identity)
        return self._model.identity

    def complete(
        self, batches: Iterable[Mapping[str, Request]], sampling: Sampling, on_step: OnStep
    ) -> Iterator[dict[str, Completion]]:
        for batch in batches:
            if fresh := {name: request for name, request in batch.items() if name not in self.openings}:
                for event in self.stream(fresh, sampling, ordered=False):
                    if isinstance(event, int):
                        on_step(event)
                    else:
                        yield dict([event])
            closed = {name: self.openings.pop(name) for name in batch if name in self.openings}
            requests = [replace(batch[name], opening=(*opening, *self._closing)) for name, opening in closed.items()]
            completions = LocalGenerator(self._model).generate(requests, sampling, on_step)
            for name, completion in zip(closed, completions, strict=True):
                # The closing tag was not drawn, so this response is read in a pass of its own.
                tracker = read_whole(self._model, self._projector, batch[name], completion.token_ids, all_layers=True)
                yield {name: tracker.annotate(completion, thinking_closed_at=len(closed[name]))}

    def stream(
        self,
        batch: Mapping[str, Request],
        sampling: Sampling,
        on_token: Callable[[str, Token], None] | None = None,
        ordered: bool = True,
    ) -> Iterator[tuple[str, Completion] | int]:
        """Each name with its completion, and between them the number of tokens just drawn."""
        model, names = self._model, list(batch)
        trackers = [
            ScoreTracker(self._projector.probe, model, request, on_token and partial(on_token, name))
            for name, request in batch.items()
        ]
        cut_short = set()

        def take(index: int, tokens: list[int], readings: np.ndarray, finished: bool) -> int | None:
            tracker, name = trackers[index], names[index]
            known = len(tracker.scores)
            tracker.take(tokens, readings, finished)
            if not (cut := self._cut):
                return None
            scores = tracker.scores[known : len(tracker.scores) - finished]
            room = self.room_to_close(len(batch[name].prompt_ids), sampling)
            if count := crossing(cut.rule, cut.threshold, scores, tracker.thinking, room, known):
                cut_short.add(index)
                tracker.score = None
            return count

        events = LocalGenerator(model).stream(batch.values(), len(batch), sampling, StepObserver(self._step, take))
        for event in in_order(events) if ordered else events:
            if isinstance(event, int):
                yield event
                continue
            for index, completion in event.items():
                if index not in cut_short:
                    yield names[index], trackers[index].annotate(completion)
                elif self._cut and self._cut.rule == "think":
                    self.openings[names[index]] = completion.token_ids
                else:
                    yield names[index], trackers[index].annotate(completion, abandoned=True)

    def room_to_close(self, prompt_tokens: int, sampling: Sampling) -> int:
        """The most tokens after which a closing tag and some reply still fit."""
        return min(sampling.max_new_tokens, self._model.context - prompt_tokens) - len(self._closing) - 1

    def _step(self, cache: Cache, logits: Tensor, tokens: Tensor, prompt_lengths: Tensor) -> tuple[Tensor, Tensor]:
        topk, _ = summarise_logits(logits, tokens)
        states, values = self._projector.run(self._model, cache, tokens[:, None], prompt_lengths)
        assert states is not None
        return self._model.logits(states[:, 0]), self._projector.read(values, topk)


def crossing(
    rule: str,
    threshold: float,
    scores: Sequence[float | None] | np.ndarray,
    thinking: Sequence[int],
    room: int,
    skipped: int = 0,
) -> int | None:
    """The number of tokens after which `abandon` or `think` acts, from the scores of an unfinished response.

    `thinking` is the range of counts at which its span is open. `skipped` tokens came before these scores.
    """
    values, counts = np.asarray(scores, dtype=float), skipped + 1 + np.arange(len(scores))
    if rule == "abandon":
        acts = values < threshold
    else:
        first, last = thinking or (0, 0)
        acts = (values >= threshold) & (counts >= first) & (counts <= min(last, room))
    return int(counts[acts.argmax()]) if acts.any() else None
