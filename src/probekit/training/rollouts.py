"""The rollouts of `grpo`, `fork-grpo`, `pam-grpo` and `adaptive`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from probekit.data.problems import Problem
from probekit.data.traces import Trace
from probekit.generation.chat import Turn, plain_turn
from probekit.grading.grader import is_right
from probekit.training.forks import Forking
from probekit.training.policy import Policy, Rollout, RolloutFn
from probekit.training.rewards import adaptive_reward

Score = Callable[[Sequence[Problem], Sequence[Trace]], list[float | None]]


def outcome_rollouts(samples: int, score: Score, forking: Forking | None = None) -> RolloutFn:
    """A problem's samples and their forks are one group."""

    def collect(policy: Policy, problems: Sequence[Problem]) -> list[Rollout]:
        turns = [plain_turn(policy.generation, p, sample, not p.answer) for p in problems for sample in range(samples)]
        rollouts = policy.draw(turns)
        if forking:
            more_turns, more = _forks(policy, forking, turns, rollouts)
            turns, rollouts = turns + more_turns, rollouts + more
        rewards = score([turn.problem for turn in turns], [rollout.trace for rollout in rollouts])
        return [replace(rollout, reward=reward) for rollout, reward in zip(rollouts, rewards, strict=True)]

    return RolloutFn(collect, samples * (1 + (forking.points * forking.count if forking else 0)))


def _forks(
    policy: Policy, forking: Forking, turns: list[Turn], rollouts: list[Rollout]
) -> tuple[list[Turn], list[Rollout]]:
    positions = forking.positions(
        policy.model, [rollout.trace for rollout in rollouts], policy.random(turns[0].problem)
    )
    forked: list[Turn] = []
    openings = []
    for turn, rollout, own in zip(turns, rollouts, positions, strict=True):
        for position in own * forking.count:
            forked.append(replace(turn, sample=len(turns) + len(forked)))
            openings.append(rollout.completion_ids[:position])
    drawn = policy.draw(forked, openings)
    return forked, [replace(each, forked_at=len(opening)) for each, opening in zip(drawn, openings, strict=True)]


def adaptive_score(grader: str) -> Score:
    def score(problems: Sequence[Problem], replies: Sequence[Trace]) -> list[float | None]:
        rights = [is_right(problem, reply, grader) for problem, reply in zip(problems, replies, strict=True)]
        return [
            None if right is None else adaptive_reward(right, bool(reply.thinking))
            for right, reply in zip(rights, replies, strict=True)
        ]

    return score
