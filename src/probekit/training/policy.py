"""The model in training, as a source of rollouts. probekit's sampler draws them from a copy of its weights."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from peft.tuners.lora import LoraLayer

from probekit.data.problems import Problem
from probekit.data.traces import Trace
from probekit.generation.chat import Turn, turn_request
from probekit.generation.interface import Completion
from probekit.generation.local import LocalGenerator
from probekit.generation.requests import GenerationConfig, to_trace
from probekit.models.model import Model


@dataclass
class Rollout:
    """Rewards are compared within a `group`. One that is None has no part in the update."""

    trace: Trace
    completion_ids: list[int]  # all that the loss covers, with the closing token if one was drawn
    group: Hashable
    role: str
    reward: float | None = None
    forked_at: int | None = None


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
        """Turns of one problem and role form a group. A response begins with its turn's opening, if given."""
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
            rollouts.append(Rollout(trace, ids, (turn.problem.problem_id, turn.role), turn.role.partition(" ")[0]))
        return rollouts


@dataclass(frozen=True)
class RolloutFn:
    """How a GRPO stage gets its rewarded rollouts."""

    collect: Callable[[Policy, Sequence[Problem]], list[Rollout]]
    max_rollouts: int  # for one problem
    steps_per_batch: int = 1  # of problems
