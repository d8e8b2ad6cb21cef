"""One response while it is sampled, and the schedulers that sample many at once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, islice
from typing import Any, Literal

import numpy as np

from probekit.core.vocabulary import TOP_K
from probekit.data.steps import MOST_ANSWER_TOKENS, answer_is_complete
from probekit.engines.budget import ThinkingBudget
from probekit.engines.interface import Completion, Request, Sampling, Step, TokenLogprobs, Tracker
from probekit.models.checkpoints import Checkpoint
from probekit.models.model import Model
from probekit.models.signals.forced import ForcedAnswer
from probekit.models.text import decode

_numbers = count()


@dataclass
class _Trial:
    """A forced answer that the tracker has yet to accept, and what is needed to think on without it."""

    answer: ForcedAnswer
    limit: int
    sampling: Sampling
    withheld: list[np.ndarray] = field(default_factory=list)  # its projected values


class SequenceState:
    """With a tracker, each of its tokens, the last too, goes through the model and gives projected values."""

    def __init__(
        self,
        name: str,
        request: Request,
        sampling: Sampling,
        context_length: int,
        tracker: Tracker | None = None,
        tokenizer: Any = None,
    ) -> None:
        """Closing the thinking needs the `tokenizer`. No budget applies to a response that has an opening."""
        self.name, self.request, self.sampling, self.tracker = name, request, sampling, tracker
        self.number = next(_numbers)  # no other has it, and a later one has a higher one
        self.limit, self.tokens = request.room(sampling, context_length), list(request.opening)
        self.completion: Completion | None = None
        self.logprobs: list[float] | None = None  # of its request's candidates
        self.listed: dict[int, TokenLogprobs] = {}  # by position in `ids`, while it has `top_logprobs`
        self._at_limit: Literal["stop", "length"] = "length"  # a stop string brings the limit forward
        self.is_overrun = False  # whether the engine went on with tokens that were dropped, and must resume from `ids`
        budget = None if request.opening else sampling.thinking_budget
        self._may_close = bool(tracker and tracker.may_close)
        self._budget = ThinkingBudget(budget, request, tokenizer, self.limit) if budget or self._may_close else None
        self._answer_start: int | None = None  # after the forced cue, once the tracker has closed the thinking
        self.repeats = False  # whether the tracker already has the values of its last token, which is to be read again
        self._trial: _Trial | None = None
        self._discarded = 0  # the tokens of answers that were not accepted

    @property
    def forced(self) -> Mapping[int, int]:
        """By position in the response, the tokens that take the place of drawn ones, as far as is known yet."""
        return self._budget.forced if self._budget else {}

    @property
    def top_logprobs(self) -> int | None:
        """How many of the likeliest tokens the engine is to list, in place of each that it draws."""
        return TOP_K if self._trial else self.request.top_logprobs

    @property
    def ids(self) -> tuple[int, ...]:
        return (*self.request.prompt_ids, *self.tokens)

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.tokens)

    @property
    def steps_left(self) -> int:
        return self.limit - len(self.tokens) + bool(self.tracker)

    @cached_property
    def uniforms(self) -> np.ndarray:
        """One for each of its tokens, whichever batch it is in by then."""
        return np.random.default_rng(self.request.seed).random(self.limit + 1)

    def accept(self, drawn: list[int], projected: np.ndarray, model: Model | Checkpoint) -> None:
        """A step's projected values are of the token before the one that it drew."""
        before = len(self.tokens)
        taken = self._extend(drawn, projected, model)
        values = projected[taken : max(0, len(self.tokens) - before + bool(self.completion))]
        if self._trial:
            self._trial.withheld.append(values)
        elif self.tracker:
            cut = self.tracker.take(self.tokens, values, bool(self.completion))
            if cut:
                self.completion = Completion(self.tokens[:cut], "length")
        elif len(self.tokens) == self.limit:
            self.completion = Completion(self.tokens, self._at_limit)

    def renumber(self) -> None:
        self.number = next(_numbers)

    def result(self) -> Completion:
        assert self.completion
        completion = replace(self.completion, extra={"logprobs": self.logprobs}) if self.logprobs else self.completion
        due, was_stopped = min(self.forced, default=self.limit), self._answer_start is not None
        is_closed, marks = due < len(completion.token_ids), dict[str, Any]()
        marks |= {"budget_reached": is_closed and not was_stopped} if self.sampling.thinking_budget else {}
        marks |= {"stopped_thinking": was_stopped} if self._may_close else {}
        marks |= {"discarded_tokens": self._discarded} if self.tracker and self.tracker.checks_answers else {}
        marks |= {"thinking_closed_at": due} if is_closed else {}
        completion = replace(completion, extra={**completion.extra, **marks})
        return self.tracker.annotate(completion) if self.tracker else completion

    def _extend(self, drawn: list[int], projected: np.ndarray, model: Model | Checkpoint) -> int:
        """Returns how many of the projected values the tracker has taken on the way."""
        planned, self.is_overrun = self.forced, False
        taken, self.repeats = int(self.repeats), False
        for place, token in enumerate(drawn):
            if len(self.tokens) == self.limit:
                self.completion = Completion(self.tokens, self._at_limit)
                break
            forced = self.forced.get(len(self.tokens))
            if token != forced and (forced is not None or len(self.tokens) in planned):
                self.is_overrun = True  # the span opened or closed within these tokens, or the engine forces none
                break
            if forced is None and self._trial and self._ends_trial(token, model) and not self._settle_trial(model):
                break
            if forced is None and token in model.stop_ids:
                self.completion = Completion(self.tokens, "stop", closing=token)
                break
            if forced is None and self.tracker and self.tracker.may_close and self._answer_start is None:
                self.tracker.take(self.tokens, projected[taken : place + 1], False)
                taken = place + 1
                if self.tracker.closes and self._force_answer():
                    self.is_overrun = True  # a step's last values come only with the next token, which is replaced
                    if self.request.top_logprobs is None and place == len(drawn) - 1:
                        self._append(self.forced[len(self.tokens)], model)
                    else:  # that step's logits are needed for the forced token, so the engine takes it again
                        self.repeats = True
                    break
            self._append(token, model)
        return taken

    def _force_answer(self) -> bool:
        """Just as in extraction, greedily and up to the closing brace. So a risk that was calibrated there holds."""
        if not (self._budget and self._budget.answer_now(len(self.tokens))):
            return False
        if self.tracker and self.tracker.checks_answers:
            self._trial = _Trial(ForcedAnswer(len(self.tokens), list(self.forced.values())), self.limit, self.sampling)
        self._answer_start = len(self.tokens) + len(self.forced)
        self.limit = min(self.limit, self._answer_start + MOST_ANSWER_TOKENS)
        self.sampling = replace(self.sampling, temperature=0.0)
        return True

    def _ends_trial(self, token: int, model: Model | Checkpoint) -> bool:
        assert self._trial
        listed = self.listed[self.length]
        top = {token: listed.logprob} | dict(listed.top)  # of tokens that tie, the drawn one comes first
        is_complete = self._trial.answer.add(model, list(top), np.array(list(top.values())))
        return is_complete or len(self.tokens) + 1 == self.limit

    def _settle_trial(self, model: Model | Checkpoint) -> bool:
        """Keep the answer, or go back to where the thinking was closed. It says whether the answer is kept."""
        assert self._trial and self.tracker and self._budget
        trial, self._trial = self._trial, None
        row = trial.answer.row(model)
        if self.tracker.accepts(trial.answer.text, row.confidence):
            self.tracker.take(self.tokens, np.concatenate(trial.withheld), False)
            return True
        del self.tokens[trial.answer.end :]
        self._budget.think_on()
        self.limit, self.sampling, self._answer_start = trial.limit, trial.sampling, None
        self.is_overrun = self.repeats = True
        self._discarded += int(row.tokens)
        return False

    def _append(self, token: int, model: Model | Checkpoint) -> None:
        self.tokens.append(token)
        if self._budget:
            self._budget.follow(self.tokens)
        stop_at, ends = self.sampling.stop_at, False
        if self._answer_start is not None:
            ends = answer_is_complete(decode(model.tokenizer, self.tokens[self._answer_start :]))
        elif stop_at:
            reach = 1 + max(len(text.encode()) for text in stop_at)  # a token is at least a byte
            ends = any(map(decode(model.tokenizer, self.tokens[-reach:]).__contains__, stop_at))
        if ends:
            self.limit, self._at_limit = len(self.tokens), "stop"


class Recorder:
    """A tracker that only keeps what it is given."""

    may_close = closes = checks_answers = False

    def __init__(self) -> None:
        self.projected: list[np.ndarray] = []  # for each token

    def take(self, tokens: list[int], projected: np.ndarray, finished: bool) -> None:
        self.projected.extend(projected)

    def accepts(self, text: str, confidence: float) -> bool:
        return True

    def annotate(self, completion: Completion) -> Completion:
        return completion


class Scheduler(ABC):
    """Sequences may be added and aborted between steps. One thread at a time may use it."""

    context_length: int  # the most tokens in a sequence, with its prompt
    can_restart = True  # whether a new one may work after a step has failed

    @property
    @abstractmethod
    def is_idle(self) -> bool: ...

    @property
    @abstractmethod
    def wanted(self) -> int:
        """How many more sequences would keep it busy."""

    @abstractmethod
    def add(self, sequence: SequenceState) -> None: ...

    @abstractmethod
    def abort(self, sequence: SequenceState) -> None: ...

    @abstractmethod
    def step(self) -> Step: ...

    def require_running(self) -> None:  # noqa: B027
        """Raise an error if a process that it relies on has died."""

    def run(self, sequences: Iterable[SequenceState]) -> Iterator[Step]:
        sequences = iter(sequences)
        while True:
            for sequence in islice(sequences, self.wanted):
                self.add(sequence)
            if self.is_idle:
                return
            yield self.step()


def in_order(steps: Iterable[Step], names: Iterable[str]) -> Iterator[Step]:
    """The same steps, with each completion held back until those of all earlier names have come."""
    held, due = dict[str, Completion](), list(names)[::-1]
    for drawn, finished in steps:
        held |= finished
        ready = {}
        while due and due[-1] in held:
            name = due.pop()
            ready[name] = held.pop(name)
        yield Step(drawn, ready)
