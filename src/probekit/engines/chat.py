"""Asking a model one thing after another. Every reply is kept, so a second run asks only what is new."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from probekit.core.console import progress, warn
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.resources import ResourceEstimate
from probekit.data.grading.accuracy import NOT_SAMPLED
from probekit.data.problems import Problem
from probekit.data.traces import Trace
from probekit.engines.constraints import OutputConstraint
from probekit.engines.engine import Engine
from probekit.engines.file import Record, TraceFile
from probekit.engines.interface import Completion, Request, Sampling, Step, cut_off_at
from probekit.engines.requests import (
    GenerationConfig,
    Requests,
    changed_since,
    checkpoint_settings,
    mode_request,
    name_refusals,
    sampling_settings,
    to_trace,
)
from probekit.models.checkpoints import Checkpoint

TOO_LONG = "the prompt fills the model's context"
_TOKEN_BYTES = 24  # a reply's token, and its share of the prompt: their ids and text


@dataclass(frozen=True)
class Turn:
    """One message. Turns that differ in `role` or `sample` are drawn apart, even if their messages are equal."""

    problem: Problem
    role: str
    message: str
    sample: int = 0
    limit: int | None = None  # of tokens, if below that of the sampling
    start: str = ""  # what the model's turn is begun with, in place of the thinking mode's beginning
    constraints: tuple[OutputConstraint, ...] = ()  # which only a constrained client applies


class TurnRequest(NamedTuple):
    turn: Turn
    prompt: str  # as it is rendered
    request: Request


class CachedChatClient:
    def __init__(self, engine: Engine, generation: GenerationConfig, path: Path) -> None:
        self.engine, self.generation, self._path = engine, generation, path
        self.checkpoint, self.name = engine.checkpoint, engine.checkpoint.name
        self.refused: dict[str, Trace] = {}  # these are not stored, so that the next run tries them again
        self._ended_otherwise: set[str] = set()  # stored replies from before a change of stop tokens or context
        self._cut_by: dict[str, int] = {}  # stored replies that an engine's context cut off, with its length

    def plain(self, problem: Problem, sample: int = 0) -> Turn:
        return plain_turn(self.generation, problem, sample)

    def request(self, turn: Turn) -> tuple[str, Request]:
        return turn_request(self.checkpoint, self.generation, turn)

    def ask(self, turns: Iterable[Turn], *constraints: OutputConstraint) -> list[Trace]:
        """A reply to each. One whose prompt is refused, or leaves no room, is empty and cut off, with a warning.

        Any `constraints` are those of every turn.
        """
        turns = [replace(turn, constraints=constraints or turn.constraints) for turn in turns]
        requests = [TurnRequest(turn, *self.request(turn)) for turn in turns]
        return self.constrain(turns, self.draw(requests, self.generation.sampling))

    def constrain(self, turns: Sequence[Turn], replies: Sequence[Trace]) -> list[Trace]:
        return list(replies)

    def draw(self, requests: Sequence[TurnRequest], sampling: Sampling) -> list[Trace]:
        """`sampling` must follow from each request and our settings."""
        if not requests:
            return []
        settings, done = json.dumps(self._settings, sort_keys=True), self._file.done
        names = [self._current_name(digest(settings, _identity(each.request))) for each in requests]
        named = dict(zip(names, requests, strict=True))
        missing = {name: each for name, each in named.items() if name not in done and name not in self.refused}
        if missing:
            self._sample(missing, sampling)
        stored = iter(self._file.read(name for name in names if name not in self.refused))
        replies = (self.refused.get(name) or next(stored) for name in names)
        return [_for_problem(reply, each.turn.problem) for reply, each in zip(replies, requests, strict=True)]

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """A reply's id comes from these, so a reply that was drawn another way is never taken for it."""
        settings = sampling_settings(self.engine, replace(self.generation, template=None))
        return settings | {"weights": self.engine.fingerprint()["weights"]}

    @cached_property
    def _ending(self) -> dict[str, Any]:
        return checkpoint_settings(self.checkpoint)

    @cached_property
    def _file(self) -> TraceFile:
        def noted(record: Record, _: str) -> Record:
            if changed_since(record, self._ending):
                self._ended_otherwise.add(record["id"])
            if context_length := cut_off_at(record.get("warnings", ())):
                self._cut_by[record["id"]] = context_length
            return record

        return TraceFile(self._path, noted)

    def _current_name(self, name: str) -> str:
        """Another, if the reply that is stored under this one would not end as it did."""
        if name in self._ended_otherwise:
            name = digest(name, self._ending)
        if name in self._cut_by and self._cut_by[name] < self.engine.context_limit():
            name = digest(name, self.engine.context_limit())
        return name

    def _sample(self, missing: Mapping[str, TurnRequest], sampling: Sampling) -> None:
        fitting = {
            name: each.request
            for name, each in missing.items()
            if not each.request.too_long(self.checkpoint.context_length)
        }
        too_long = dict.fromkeys(sorted(missing.keys() - fitting), Completion([], "length", warnings=(TOO_LONG,)))
        roles = dict.fromkeys(each.turn.role.partition(" ")[0] for each in missing.values())
        refused, warnings = list[tuple[Problem, str]](), set[str]()
        with progress(", ".join(roles), len(missing), "reply") as bar:
            for _, finished in chain([Step(0, too_long)], self.engine.generate(fitting, sampling)):
                lines = {}
                for name, completion in finished.items():
                    trace = self._trace(name, missing[name], completion)
                    warnings.update(completion.warnings)
                    if completion.refusal:
                        self.refused[name] = trace
                        refused.append((missing[name].turn.problem, completion.refusal))
                    else:
                        lines[name] = trace.to_line()
                if finished:
                    self._file.append(lines)
                bar.update(len(finished))
        for warning in sorted(warnings):
            warn(f"in some replies, {warning}.")
        if refused and not self._file.done:
            raise ProbekitError(name_refusals(refused))
        if refused:
            warn(name_refusals(refused))

    def _trace(self, name: str, asked: TurnRequest, completion: Completion) -> Trace:
        turn, prompt, request = asked
        problem, settings = replace(turn.problem, extra={}), self._settings | self._ending
        fields: dict[str, Any] = {"role": turn.role, "sample": turn.sample}
        fields |= {"warnings": [completion.refusal], NOT_SAMPLED: True} if completion.refusal else {}
        return to_trace(name, problem, prompt, request, completion, self.checkpoint, settings, **fields)


def estimate_replies(
    engines: Iterable[Engine], problems: Sequence[Problem], generation: GenerationConfig, replies: int
) -> ResourceEstimate:
    """With all these models in memory together. It refuses a problem that one of them has no room for."""
    needs, limit = [], generation.sampling.max_new_tokens
    for engine in engines:
        requests, context_length = Requests(engine, problems, generation), engine.checkpoint.context_length
        longest = max(map(requests.prompt_tokens, requests.wanted)) + limit
        needs.append(engine.memory([min(longest, context_length)] * len(requests.wanted)))
    return replace(
        max(needs, key=lambda need: need.working),
        weights=sum(need.weights for need in needs),
        disk=replies * (2000 + _TOKEN_BYTES * min(limit, context_length)),
        disk_is_a_limit=True,
    )


def plain_turn(generation: GenerationConfig, problem: Problem, sample: int = 0, open_ended: bool = False) -> Turn:
    """The problem as `generate` would put it. An `open_ended` one is by default asked for no boxed answer."""
    return Turn(problem, "solution", generation.chat(problem, open_ended).message, sample)


def turn_seed(generation: GenerationConfig, turn: Turn) -> int:
    return int(digest("turn", generation.seed, turn.problem.problem_id, turn.role, turn.sample), 16)


def turn_request(checkpoint: Checkpoint, generation: GenerationConfig, turn: Turn) -> tuple[str, Request]:
    chat = generation.chat(turn.problem)._replace(message=turn.message, history=())
    prompt, request = mode_request(generation.mode, checkpoint.tokenizer, chat, turn.start)
    limit = turn.limit if turn.limit and turn.limit < generation.sampling.max_new_tokens else None
    return prompt, replace(request, seed=turn_seed(generation, turn), limit=limit, choices=turn.problem.choices)


def final_text(reply: Trace) -> str | None:
    """What the model told the user, or None if it was cut off."""
    return None if reply.cut_off else reply.reply


def _for_problem(reply: Trace, problem: Problem) -> Trace:
    """A stored reply has its problem's present fields."""
    extra = problem.extra | reply.extra | ({NOT_SAMPLED: True} if TOO_LONG in reply.extra.get("warnings", ()) else {})
    return replace(reply, question=problem.question, answer=problem.answer, extra=extra)


def _identity(request: Request) -> dict[str, object]:
    """Stored replies are named by this, so it must not change when a request gains a field."""
    names = ("prompt_ids", "seed", "messages", "opening", "limit", "choices")
    later = {name: getattr(request, name) for name in ("candidates", "schema") if getattr(request, name)}
    return {name: getattr(request, name) for name in names} | {"messages": ()} | later
