"""The model in training, and the rollouts that probekit's sampler draws from a copy of its weights."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from peft.tuners.lora import LoraLayer

from probekit.data.problems import Problem
from probekit.data.traces import Trace
from probekit.generation.chat import Turn, plain_turn, turn_request
from probekit.generation.interface import Completion
from probekit.generation.local import LocalGenerator
from probekit.generation.requests import GenerationConfig, to_trace
from probekit.grading.grader import Grader, are_right
from probekit.models.model import Model
from probekit.training.forks import Forking
from probekit.training.rewards import adaptive_reward

Score = Callable[[Sequence[Problem], Sequence[Trace]], list[float | None]]


@dataclass
class Rollout:
    """Rewards are compared among those of one problem and role. One that is None has no part in the update."""

    turn: Turn
    trace: Trace
    completion_ids: list[int]  # all that the loss covers, with the closing token if one was drawn
    forked_at: int | None
    reward: float | None = None

    @property
    def problem(self) -> Problem:
        return self.turn.problem


class Policy:
    def __init__(self, model: Model, generation: GenerationConfig) -> None:
        self.model, self.generation, self.step = model, generation, 0

    @torch.no_grad()
    def sync_weights(self, trained: Any, step: int) -> None:
        """Take the weights of the network in training, with any adapter added in."""
        self.step = step
        source = trained.get_base_model() if hasattr(trained, "peft_config") else trained
        for name, weight in self.model.network.named_parameters():
            owner, _, leaf = name.rpartition(".")
            module, added = source.get_submodule(owner), 0
            while isinstance(module, LoraLayer):  # each of the experts' parameters has a wrapper of its own
                if getattr(module, "parameter_name", "weight") == leaf:
                    added = added + cast(Any, module).get_delta_weight("default")
                module = module.base_layer
            weight.copy_(getattr(module, leaf).float() + added)

    def random(self, problem: Problem) -> np.random.Generator:
        return np.random.default_rng([self.generation.seed, self.step, *problem.problem_id.encode()])

    def draw(self, turns: Sequence[Turn], openings: Sequence[Sequence[int]] = ()) -> list[Rollout]:
        """A fork begins with its opening, which is the prefix that it shares with another rollout."""
        model, checkpoint = self.model, self.model.checkpoint
        asked = [turn_request(checkpoint, self.generation, replace(t, role=f"{t.role} {self.step}")) for t in turns]
        requests = {
            index: replace(request, opening=tuple(openings[index]) if openings else ())
            for index, (_, request) in enumerate(asked)
            if len(request.prompt_ids) < model.context
        }
        fitting, drawn = list(requests.values()), list[Completion]()
        for start in range(0, len(fitting), model.batch_rows):
            drawn += LocalGenerator(model).generate(fitting[start : start + model.batch_rows], self.generation.sampling)
        completions, rollouts = dict(zip(requests, drawn, strict=True)), []
        for index, (turn, (prompt, request)) in enumerate(zip(turns, asked, strict=True)):
            completion = completions.get(index, Completion([], "length"))
            trace = to_trace("", turn.problem, prompt, request, completion, checkpoint, {"thinking": None})
            ids = completion.token_ids + ([] if completion.closing is None else [completion.closing])
            rollouts.append(Rollout(turn, trace, ids, len(openings[index]) if openings else None))
        return rollouts


@dataclass(frozen=True)
class RolloutFn:
    """How a GRPO stage gets its rewarded rollouts."""

    collect: Callable[[Policy, Sequence[Problem]], list[Rollout]]
    per_sample: int = 1  # the most rollouts for each of a problem's samples
    steps_per_batch: int = 1  # of problems


def plain_turns(generation: GenerationConfig, problems: Iterable[Problem], samples: int | None = None) -> list[Turn]:
    """A problem with no reference answer is put as an open-ended one."""
    numbers = range(samples or generation.samples)
    return [plain_turn(generation, problem, sample, not problem.answer) for problem in problems for sample in numbers]


def outcome_rollouts(score: Score, forking: Forking | None = None) -> RolloutFn:
    """A problem's samples and their forks are one group."""

    def collect(policy: Policy, problems: Sequence[Problem]) -> list[Rollout]:
        rollouts = policy.draw(plain_turns(policy.generation, problems))
        if forking:
            rollouts += _forks(policy, forking, rollouts)
        rewards = score([each.problem for each in rollouts], [each.trace for each in rollouts])
        return [replace(rollout, reward=reward) for rollout, reward in zip(rollouts, rewards, strict=True)]

    return RolloutFn(collect, 1 + (forking.points * forking.count if forking else 0))


def _forks(policy: Policy, forking: Forking, parents: list[Rollout]) -> list[Rollout]:
    positions = forking.positions(policy.model, [each.trace for each in parents], policy.random(parents[0].problem))
    sites = [(parent, at) for parent, own in zip(parents, positions, strict=True) for at in own * forking.count]
    turns = [replace(parent.turn, sample=sample) for sample, (parent, _) in enumerate(sites, len(parents))]
    return policy.draw(turns, [parent.completion_ids[:at] for parent, at in sites])


def adaptive_score(grader: Grader) -> Score:
    def score(problems: Sequence[Problem], replies: Sequence[Trace]) -> list[float | None]:
        rights = are_right(list(zip(problems, replies, strict=True)), grader)
        return [
            None if right is None else adaptive_reward(right, bool(reply.thinking))
            for right, reply in zip(rights, replies, strict=True)
        ]

    return score
