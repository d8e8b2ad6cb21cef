"""Asking a model one thing after another. Every reply is kept, so a second run asks only what is new."""

import json
from collections.abc import Generator as Coroutine
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from probekit.core.console import progress, warn
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.data.grading.accuracy import NOT_SAMPLED
from probekit.data.problems import Problem
from probekit.data.traces import Trace
from probekit.engines.file import Record, TraceFile
from probekit.engines.forms import Form
from probekit.engines.interface import Completion, Generator, Request, Sampling
from probekit.engines.requests import GenerationConfig, mode_request, name_refusals, sampling_settings, to_trace
from probekit.engines.reuse import checkpoint_changes, checkpoint_settings
from probekit.models.checkpoints import Checkpoint

Result = TypeVar("Result")
TOO_LONG = "the prompt fills the model's context"


@dataclass(frozen=True)
class Turn:
    """One message. Turns that differ in `role` or `sample` are drawn apart, even if their messages are equal."""

    problem: Problem
    role: str
    message: str
    sample: int = 0
    limit: int | None = None  # of tokens, if below that of the sampling
    start: str = ""  # what the model's turn is begun with, in place of the thinking mode's beginning
    forms: tuple[Form, ...] = ()  # that the reply should take, which only a constrained client sees to


Dialogue = Coroutine[Turn, Trace, Result]  # yields its next turn, and is sent the reply


class CachedChatClient:
    def __init__(self, generator: Generator, generation: GenerationConfig, path: Path) -> None:
        self.generator, self.generation, self._path = generator, generation, path
        self.checkpoint, self.name = generator.checkpoint, generator.checkpoint.name
        self.refused: dict[str, Trace] = {}  # these are not stored, so that the next run tries them again
        self._ended_otherwise: set[str] = set()  # stored replies from before a change of stop tokens or context

    def plain(self, problem: Problem, sample: int = 0) -> Turn:
        return plain_turn(self.generation, problem, sample)

    def request(self, turn: Turn) -> tuple[str, Request]:
        return turn_request(self.checkpoint, self.generation, turn)

    def ask(self, turns: Iterable[Turn], *forms: Form) -> list[Trace]:
        """A reply to each. One whose prompt is refused, or leaves no room, is empty and cut off, with a warning.

        Any `forms` are those of every turn.
        """
        turns = [replace(turn, forms=forms or turn.forms) for turn in turns]
        return self.in_form(turns, self.draw([(turn, *self.request(turn)) for turn in turns], self.generation.sampling))

    def in_form(self, turns: Sequence[Turn], replies: Sequence[Trace]) -> list[Trace]:
        return list(replies)

    def draw(self, asked: Sequence[tuple[Turn, str, Request]], sampling: Sampling) -> list[Trace]:
        """From each turn, its prompt and its request. `sampling` must follow from the request and our settings."""
        if not asked:
            return []
        settings, done = json.dumps(self._settings, sort_keys=True), self._file.done
        names = [digest(settings, _identity(request)) for _, _, request in asked]
        names = [digest(name, self._ending) if name in self._ended_otherwise else name for name in names]
        new = (pair for pair in zip(names, asked, strict=True) if pair[0] not in done)
        if missing := {name: each for name, each in new if name not in self.refused}:
            self._sample(missing, sampling)
        stored = iter(self._file.read(name for name in names if name not in self.refused))
        replies = (self.refused.get(name) or next(stored) for name in names)
        return [_for_problem(reply, turn.problem) for reply, (turn, _, _) in zip(replies, asked, strict=True)]

    def converse(self, dialogues: Sequence[Dialogue[Result]]) -> list[Result]:
        """The result of each. They advance together, so that each round of turns is sampled in batches."""
        results: dict[int, Result] = {}
        replies: dict[int, Any] = dict.fromkeys(range(len(dialogues)))
        while replies:
            turns = {}
            for index, reply in replies.items():
                try:
                    turns[index] = dialogues[index].send(reply)
                except StopIteration as finished:
                    results[index] = finished.value
            replies = dict(zip(turns, self.ask(turns.values()), strict=True))
        return [results[index] for index in range(len(dialogues))]

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """A reply's id comes from these, so a reply that was drawn another way is never taken for it."""
        settings = sampling_settings(self.generator, replace(self.generation, template=None))
        return settings | {"weights": self.generator.fingerprint().current}

    @cached_property
    def _ending(self) -> dict[str, Any]:
        return checkpoint_settings(self.checkpoint)

    @cached_property
    def _file(self) -> TraceFile:
        def noted(record: Record, _: str) -> Record:
            if checkpoint_changes(record, self._ending):
                self._ended_otherwise.add(record["id"])
            return record

        return TraceFile(self._path, noted)

    def _sample(self, missing: Mapping[str, tuple[Turn, str, Request]], sampling: Sampling) -> None:
        def keep(completions: Mapping[str, Completion]) -> None:
            lines = {}
            for name, completion in completions.items():
                turn, prompt, request = missing[name]
                problem, fields = replace(turn.problem, extra={}), {"role": turn.role, "sample": turn.sample}
                settings = self._settings | self._ending
                trace = to_trace(name, problem, prompt, request, completion, self.checkpoint, settings, **fields)
                if completion.refusal:
                    self.refused[name] = replace(
                        trace, extra=trace.extra | {"warnings": [completion.refusal], NOT_SAMPLED: True}
                    )
                    refused.append((turn.problem, completion.refusal))
                else:
                    lines[name] = trace.to_line()
                warnings.update(completion.warnings)
            self._file.append(lines)
            bar.update(len(completions))

        refused: list[tuple[Problem, str]] = []
        requests = {name: request for name, (_, _, request) in missing.items()}
        fitting = [name for name in requests if len(requests[name].prompt_ids) < self.checkpoint.context]
        size, warnings = self.generator.batch_size(len(fitting)), set[str]()
        batches = ({name: requests[name] for name in fitting[i : i + size]} for i in range(0, len(fitting), size))
        roles = dict.fromkeys(turn.role.partition(" ")[0] for turn, _, _ in missing.values())
        with progress(", ".join(roles), len(missing), "reply") as bar:
            keep(dict.fromkeys(sorted(requests.keys() - fitting), Completion([], "length", warnings=(TOO_LONG,))))
            for completions in self.generator.complete(batches, sampling, lambda _: bar.update(0)):
                keep(completions)
        for warning in sorted(warnings):
            warn(f"in some replies, {warning}.")
        if refused and not self._file.done:
            raise ProbekitError(name_refusals(refused))
        if refused:
            warn(name_refusals(refused))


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


def tokens_of(reply: Trace) -> int:
    return len(reply.response_token_ids or ())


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
    later = {name: value for name in ("candidates", "schema") if (value := getattr(request, name))}
    return {name: getattr(request, name) for name in names} | {"messages": ()} | later
