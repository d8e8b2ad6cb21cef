"""The model in training, and the rollouts that our sampler or vLLM draws from a copy of its weights."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from probekit.data.grading.accuracy import are_right
from probekit.data.grading.grader import Grader
from probekit.data.problems import Problem
from probekit.data.traces import Trace
from probekit.engines.chat import Turn, plain_turn, turn_request
from probekit.engines.interface import Completion, Request
from probekit.engines.kinds.local import LocalEngine
from probekit.engines.requests import GenerationConfig, to_trace
from probekit.engines.scheduling import SequenceState
from probekit.models.model import Model
from probekit.papers.replies import has_thought
from probekit.papers.training.forks import ForkRule
from probekit.papers.training.rewards import Reward, adaptive_reward
from probekit.papers.training.sharding import trained_weights

Score = Callable[[Sequence[Problem], Sequence[Trace]], list[Reward]]
_PROMPT_ROOM = 2048


@dataclass
class Rollout:
    """Rewards are compared among those of one problem and role."""

    turn: Turn
    trace: Trace
    completion_ids: list[int]  # all that the loss covers, with the closing token if one was drawn
    forked_at: int | None
    reward: float = 0.0
    scored: bool = True  # as in `Reward`

    @property
    def problem(self) -> Problem:
        return self.turn.problem


class Policy:
    def __init__(self, model: Model, generation: GenerationConfig) -> None:
        self.model, self.generation, self.step = model, generation, 0
        self.sampled_tokens = 0  # in this step, whether or not they are trained on
        self.vllm: Any = None  # TRL's `VLLMGeneration`, if that draws the rollouts

    @property
    def vllm_context(self) -> int:
        """Room for a corrector's prompt, which holds two responses, and for its own."""
        return min(self.model.context_length, _PROMPT_ROOM + 3 * self.generation.sampling.max_new_tokens)

    @torch.no_grad()
    def sync_weights(self, trained: Any, step: int, reads_model: bool = False) -> None:
        """Take the weights of the network in training. Beside vLLM, our own copy is loaded only to be read."""
        self.step, self.sampled_tokens = step, 0
        if self.vllm:
            self.vllm.sync_weights()
        if reads_model or not self.vllm:
            weights = dict(self.model.network.named_parameters())
            for weight, value in zip(weights.values(), trained_weights(trained, weights), strict=True):
                weight.copy_(value)

    def random(self, problem: Problem) -> np.random.Generator:
        return np.random.default_rng([self.generation.seed, self.step, *problem.problem_id.encode()])

    def draw(self, turns: Sequence[Turn], openings: Sequence[Sequence[int]] = ()) -> list[Rollout]:
        """A fork begins with its opening, which is the prefix that it shares with another rollout."""
        checkpoint, context = self.model.checkpoint, self.vllm_context if self.vllm else self.model.context_length
        asked = [turn_request(checkpoint, self.generation, replace(t, role=f"{t.role} {self.step}")) for t in turns]
        requests = {
            index: replace(request, opening=tuple(openings[index]) if openings else ())
            for index, (_, request) in enumerate(asked)
            if len(request.prompt_ids) + (len(openings[index]) if openings else 0) < context
        }
        drawn = self._complete(list(requests.values())) if requests else []
        completions, rollouts = dict(zip(requests, drawn, strict=True)), []
        for index, (turn, (prompt, request)) in enumerate(zip(turns, asked, strict=True)):
            completion = completions.get(index, Completion([], "length"))
            trace = to_trace("", turn.problem, prompt, request, completion, checkpoint, {"thinking": None})
            ids = completion.token_ids + ([] if completion.closing is None else [completion.closing])
            rollouts.append(Rollout(turn, trace, ids, len(openings[index]) if openings else None))
        self.sampled_tokens += sum(max(0, len(each.completion_ids) - (each.forked_at or 0)) for each in rollouts)
        return rollouts

    def _complete(self, requests: Sequence[Request]) -> list[Completion]:
        if not self.vllm:
            return LocalEngine(self.model, self.model.batch_rows).complete(requests, self.generation.sampling)
        # vLLM has one limit for all, so a fork, which has used some of its own, is cut to it here.
        rows = [SequenceState("", request, self.generation.sampling, self.vllm_context) for request in requests]
        _, drawn, *_ = self.vllm.generate([list(row.ids) for row in rows], None, 1)
        for row, tokens in zip(rows, drawn, strict=True):
            row.accept(list(tokens), np.empty(0), self.model)
        return [row.completion or Completion(row.tokens, "length") for row in rows]


@dataclass(frozen=True)
class RolloutFn:
    """How a GRPO stage gets its rewarded rollouts."""

    collect: Callable[[Policy, Sequence[Problem]], list[Rollout]]
    per_sample: int = 1  # the most rollouts for each of a problem's samples
    steps_per_batch: int = 1  # of problems
    reads_model: bool = False  # beyond sampling from it


def plain_turns(generation: GenerationConfig, problems: Iterable[Problem], samples: int | None = None) -> list[Turn]:
    """A problem with no reference answer is put as an open-ended one."""
    numbers = range(samples or generation.samples)
    return [plain_turn(generation, problem, sample, not problem.answer) for problem in problems for sample in numbers]


def outcome_rollouts(score: Score, fork_rule: ForkRule | None = None) -> RolloutFn:
    """A problem's samples and their forks are one group."""

    def collect(policy: Policy, problems: Sequence[Problem]) -> list[Rollout]:
        rollouts = policy.draw(plain_turns(policy.generation, problems))
        if fork_rule:
            rollouts += _forks(policy, fork_rule, rollouts)
        rewards = score([each.problem for each in rollouts], [each.trace for each in rollouts])
        return [
            replace(rollout, reward=reward.value, scored=reward.scored)
            for rollout, reward in zip(rollouts, rewards, strict=True)
        ]

    return RolloutFn(
        collect,
        1 + (fork_rule.points * fork_rule.count if fork_rule else 0),
        reads_model=bool(fork_rule and fork_rule.signal != "random"),
    )


def _forks(policy: Policy, fork_rule: ForkRule, parents: list[Rollout]) -> list[Rollout]:
    positions = fork_rule.positions(policy.model, [each.trace for each in parents], policy.random(parents[0].problem))
    forks = [(parent, at) for parent, places in zip(parents, positions, strict=True) for at in places * fork_rule.count]
    turns = [replace(parent.turn, sample=sample) for sample, (parent, _) in enumerate(forks, len(parents))]
    return policy.draw(turns, [parent.completion_ids[:at] for parent, at in forks])


def adaptive_score(grader: Grader) -> Score:
    def score(_: Sequence[Problem], replies: Sequence[Trace]) -> list[Reward]:
        return [
            Reward(adaptive_reward(bool(right), has_thought(reply)), right is not None)
            for right, reply in zip(are_right(replies, grader), replies, strict=True)
        ]

    return score
