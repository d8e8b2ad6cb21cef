"""Generation whose completions carry their scores, and cutting responses short by their score."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from probekit.core.cache import cache_key, code_digest
from probekit.core.digests import Identity, digest
from probekit.core.resources import ResourceEstimate
from probekit.data.thinking import THINK, Tags
from probekit.engines.interface import Completion, Generator, OnStep, Request, Sampling
from probekit.engines.local import LocalGenerator, LocalScheduler
from probekit.engines.pool import PoolGenerator
from probekit.engines.rows import Row, Scheduler, in_order, stream
from probekit.engines.server import ServerGenerator
from probekit.inference.monitoring.checks import require_running_score, require_same_weights
from probekit.inference.monitoring.projector import ProbeProjector
from probekit.inference.monitoring.replay import read_whole
from probekit.inference.monitoring.tracker import ScoreTracker, Token
from probekit.inference.monitoring.vllm import ProbedVllm
from probekit.models.model import Model
from probekit.models.runtime.workers import InProcess
from probekit.models.text import encode, thinking_format
from probekit.probes.saved import Probe, features_of


@dataclass(frozen=True)
class EarlyStop:
    rule: str  # abandon or think
    threshold: float


class WatchedResponse:
    """One response's tracker, and the rule that may cut it short. `room` is as in `crossing`."""

    def __init__(self, tracker: ScoreTracker, cut: EarlyStop | None, room: int = 0) -> None:
        self.tracker, self._cut, self._room, self.is_cut = tracker, cut, room, False

    def take(self, tokens: list[int], readings: np.ndarray, finished: bool) -> int | None:
        tracker, known = self.tracker, len(self.tracker.scores)
        tracker.take(tokens, readings, finished)
        if not (cut := self._cut):
            return None
        scores = tracker.scores[known : len(tracker.scores) - finished]
        if count := crossing(cut.rule, cut.threshold, scores, tracker.thinking, self._room, known):
            self.is_cut, tracker.score = True, None
        return count

    def annotate(self, completion: Completion) -> Completion:
        return self.tracker.annotate(completion, **({"abandoned": True} if self.is_cut else {}))


def probe_settings(probe: Probe | None) -> dict[str, Any]:
    """What tells the scores of one probe from another's."""
    if probe is None:
        return {"probe": None, "calibration": None}
    running, features = probe.running, features_of(probe)
    reads_answer = any(feature.pool == "answer" for feature in features)
    current = cache_key(
        probe=probe.fingerprint,
        spans=[
            probe.recipe["first_tokens"],
            probe.scores_unfinished,
            reads_answer and code_digest("data/grading", "models/signals"),
        ],
    )
    weights = [head.weight for head in (probe, running) if head]
    if probe.stack:
        weights += [probe.stack.coefficients, *(member.weight for member in probe.stack.members)]
    earlier = digest(probe.bias, *(each.tobytes().hex() for each in weights))
    calibration = running and digest(running.prior, running.calibration.tobytes().hex())
    # A file that holds only the earlier digest was scored on another span of the answer.
    return Identity(current, current if reads_answer else earlier).settings("probe") | {"calibration": calibration}


class MonitoredGenerator:
    """Its completions carry their scores and confidences.

    It samples with our own sampler, or on an `external` vLLM or server. A server's responses are read here, once they
    are whole. Only our own sampler can close a thinking span.
    """

    def __init__(
        self,
        model: Model,
        probe: Probe | None,
        batch_size: int | None,
        cut: EarlyStop | None = None,
        tags: Tags = (),
        external: ProbedVllm | ServerGenerator | None = None,
    ) -> None:
        if probe and cut:
            require_running_score(probe, f"--stop {cut.rule}")
        self._model, self._projector, self._cut = model, ProbeProjector(probe), cut
        self._local = PoolGenerator(InProcess(model), batch_size)
        self._base: Generator = external or self._local
        self.checkpoint, self.is_here = model.checkpoint, self._base.is_here
        self._closing = encode(model.tokenizer, (thinking_format(model.tokenizer, tags) or THINK).closing)
        self.openings: dict[str, list[int]] = {}  # responses whose thinking is to be closed after these tokens

    def settings(self) -> dict[str, Any]:
        return self._base.settings() | probe_settings(self._projector.probe)

    def fingerprint(self) -> Identity[Any]:
        if not (probe := self._projector.probe) or isinstance(self._base, ProbedVllm):
            return self._base.fingerprint()
        require_same_weights(probe, self._model, self._model.identity)
        return self._model.identity

    def unload(self) -> None:
        self._base.unload()

    def batch_size(self, requests: int) -> int:
        return self._base.batch_size(requests)

    def memory(self, lengths: Sequence[int]) -> ResourceEstimate:
        if self._projector.probe and not self.is_here:  # our copy reads one response at a time, or a trial
            return self._local.memory([max(lengths, default=0)])
        return self._base.memory(lengths)

    def scheduler(self, width: int, interactive: bool = False) -> Scheduler:
        """One for watched rows."""
        if isinstance(self._base, ProbedVllm):
            return self._base.watching(width)
        observer = partial(self._projector.step, self._model)
        return LocalScheduler(LocalGenerator(self._model), width, observer, interactive)

    def complete(
        self, batches: Iterable[Mapping[str, Request]], sampling: Sampling, on_step: OnStep
    ) -> Iterator[dict[str, Completion]]:
        requests = {name: request for batch in batches for name, request in batch.items()}
        if isinstance(self._base, ServerGenerator):
            for completions in self._base.complete(({name: requests[name]} for name in requests), sampling, on_step):
                yield {name: self._read(requests[name], each) for name, each in completions.items()}
            return
        if fresh := {name: request for name, request in requests.items() if name not in self.openings}:
            for event in self.stream(fresh, sampling, ordered=False):
                if isinstance(event, int):
                    on_step(event)
                else:
                    yield dict([event])
        closed = {name: self.openings.pop(name) for name in requests if name in self.openings}
        reopened = {name: replace(requests[name], opening=(*closed[name], *self._closing)) for name in closed}
        for completions in self._local.complete([reopened], sampling, on_step):
            for name, completion in completions.items():  # the closing tag was not drawn, so it has no reading yet
                yield {name: self._read(requests[name], completion, thinking_closed_at=len(closed[name]))}

    def stream(
        self,
        batch: Mapping[str, Request],
        sampling: Sampling,
        on_token: Callable[[str, Token], None] | None = None,
        ordered: bool = True,
    ) -> Iterator[tuple[str, Completion] | int]:
        """Each name with its completion, and between them the number of tokens just drawn."""
        names, scheduler = list(batch), self.scheduler(self.batch_size(len(batch)))
        watched: dict[int, WatchedResponse] = {}

        def row(index: int, name: str) -> Row:
            request = batch[name]
            tracker = ScoreTracker(self._projector.probe, self._model, request, on_token and partial(on_token, name))
            watched[index] = WatchedResponse(tracker, self._cut, self.room_to_close(len(request.prompt_ids), sampling))
            return Row.of(index, request, sampling, scheduler.context, watched[index].take)

        events = stream(scheduler, map(row, range(len(names)), names))
        for event in in_order(events) if ordered else events:
            if isinstance(event, int):
                yield event
                continue
            for index, completion in event.items():
                if (response := watched.pop(index)).is_cut and self._cut and self._cut.rule == "think":
                    self.openings[names[index]] = completion.token_ids
                else:
                    yield names[index], response.annotate(completion)

    def room_to_close(self, prompt_tokens: int, sampling: Sampling) -> int:
        """The most tokens after which a closing tag and some reply still fit."""
        return min(sampling.max_new_tokens, self._model.context - prompt_tokens) - len(self._closing) - 1

    def _read(self, request: Request, completion: Completion, **more: Any) -> Completion:
        """In a pass of its own. Without a probe, a server's response keeps the confidences that it came with."""
        if completion.refusal or not (self._projector.probe or self.is_here):
            return completion
        request = replace(request, prompt_ids=tuple(completion.prompt_ids or request.prompt_ids))
        if len(request.prompt_ids) + len(completion.token_ids) > self._model.context:
            return Completion.refused(f"The server's response outgrew the context of {self._model.name}.")
        tracker = read_whole(self._model, self._projector, request, completion.token_ids, all_layers=True)
        return tracker.annotate(completion, **more)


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
