"""The sequences that a running vLLM samples. It does the batching."""

from collections import defaultdict

import numpy as np

from probekit.core.errors import ProbekitError
from probekit.engines.interface import Completion, Step, TokenLogprobs
from probekit.engines.plugin.messages import Addition, Progress
from probekit.engines.scheduling import Scheduler, SequenceState
from probekit.engines.vllm_process import VllmProcess
from probekit.models.checkpoints import Checkpoint

News = list[tuple[Progress, np.ndarray]]  # of one sequence: each step, with the [token, column] values that came in it


class VllmScheduler(Scheduler):
    """It ends the sequences that reach a stop string, or that their tracker cuts off.

    vLLM cannot be told to force a token midway. So a sequence is submitted again where its thinking is closed or
    taken up again, and its tokens are then found in the prefix cache.
    """

    can_restart = False

    def __init__(self, process: VllmProcess, checkpoint: Checkpoint, width: int) -> None:
        self._process, self._checkpoint, self._width = process, checkpoint, width
        self.context_length = process.context_length
        self._running: dict[int, SequenceState] = {}  # by number, so late news of an aborted one is no other's
        self._refused: dict[str, Completion] = {}
        self.cached_tokens = self.preemptions = 0  # of the sequences that vLLM finished

    @property
    def is_idle(self) -> bool:
        return not (self._running or self._refused)

    @property
    def wanted(self) -> int:
        return max(0, self._width - len(self._running))

    def add(self, sequence: SequenceState) -> None:
        if why := sequence.request.too_long(self.context_length):
            self._refused[sequence.name] = Completion.refused(why)
        else:
            self._submit(sequence)

    def abort(self, sequence: SequenceState) -> None:
        if self._running.pop(sequence.number, None):
            self._process.send({"abort": sequence.number})

    def step(self) -> Step:
        if self._refused:
            refused, self._refused = self._refused, {}
            return Step(0, refused)
        drawn, finished = 0, {}
        for number, news in self._receive().items():
            sequence = self._running.get(number)
            if sequence is None:
                continue
            drawn += self._advance(sequence, news)
            if sequence.completion:
                self.abort(sequence)
                ended = sequence.completion
                sequence.completion = ended.within(self.context_length, sequence.request, self._checkpoint)
                finished[sequence.name] = sequence.result()
        return Step(drawn, finished)

    def require_running(self) -> None:
        self._process.require_running()

    def _receive(self) -> dict[int, News]:
        """All that has come since the last time, so that a slow reader has less to do for each token."""
        news: dict[int, News] = defaultdict(list)
        while self._running and (not news or self._process.has_more):
            content, values = self._process.receive()
            progress, start = [Progress(*each) for each in content["progress"]], 0
            lines = values.reshape(max(1, sum(len(each.tokens) for each in progress)), -1)
            for each in progress:
                news[each.sequence].append((each, lines[start : start + len(each.tokens)]))
                start += len(each.tokens)
        return news

    def _advance(self, sequence: SequenceState, news: News) -> int:
        """Returns how many tokens it drew."""
        first, last = news[0][0], news[-1][0]
        tokens = [token for progress, _ in news for token in progress.tokens]
        if sequence.request.candidates and not sequence.tokens:
            sequence.logprobs = first.logprobs
        sequence.listed |= {each[0]: TokenLogprobs(*each[1:]) for progress, _ in news for each in progress.listed}
        was_forced = len(sequence.tokens) in sequence.forced
        sequence.accept(tokens, self._projected(sequence, news), self._checkpoint)
        resumes = was_forced or sequence.is_overrun or len(sequence.tokens) in sequence.forced
        if last.finished:
            del self._running[sequence.number]
            self.cached_tokens += last.cached_tokens
            self.preemptions += last.preemptions
            if not (sequence.completion or resumes):
                raise ProbekitError("vLLM ended a response before its limit. Check --vllm-options.")
        if resumes and not sequence.completion:
            self._resume(sequence)
        return len(tokens)

    def _resume(self, sequence: SequenceState) -> None:
        """A tracker needs each forced token's values, and so each takes a step. Otherwise they join the prompt."""
        VllmScheduler.abort(self, sequence)
        if not sequence.tracker and len(sequence.tokens) in sequence.forced:
            rest = [token for position, token in sequence.forced.items() if position >= len(sequence.tokens)]
            sequence.accept(rest, np.empty(0), self._checkpoint)
        if not sequence.completion:
            sequence.renumber()
            self._submit(sequence)

    def _submit(self, sequence: SequenceState, with_logprobs: bool = False) -> None:
        request, sampling = sequence.request, sequence.sampling
        self._running[sequence.number], closing = sequence, sequence.forced.get(len(sequence.tokens))
        forced = request.forced if closing is None else closing
        addition = Addition(
            sequence=sequence.number,
            prompt_ids=list(sequence.ids),
            steps=sequence.steps_left if closing is None else 1,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            seed=(request.seed + len(sequence.tokens)) % 2**63,  # or the rest would repeat its random numbers
            stop_ids=sorted(self._checkpoint.stop_ids) if forced is None else [],
            with_logprobs=with_logprobs,
            forced=forced,
            candidates=list(request.candidates),
            top_logprobs=sequence.top_logprobs,
            with_prompt_logprobs=request.with_prompt_logprobs and not sequence.listed,
        )
        self._process.send({"add": addition})

    def _projected(self, sequence: SequenceState, news: News) -> np.ndarray:
        return np.empty(0)
