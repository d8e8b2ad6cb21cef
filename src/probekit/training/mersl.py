"""The rollouts of MeRSL's two stages (paper 1, A.6). One model plays every role, with the reasoning loop's prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.ratings import Rating
from probekit.data.thinking import OPEN, opens_thinking
from probekit.generation.chat import Turn, final_text, tokens_of
from probekit.grading.grader import is_right, read_answer
from probekit.solving.loop import VERDICTS
from probekit.training import rewards
from probekit.training.formats import read_directive
from probekit.training.policy import Policy, Rollout, RolloutFn

_Asked = tuple[Problem, dict[str, str]]  # a problem, and the other values of a template
_Solved = tuple[Problem, Rollout, list[Rollout]]  # a directive, and the group of solutions that follow it


@dataclass(frozen=True)
class Mersl:
    templates: Templates
    ratings: Mapping[str, Rating]
    grader: str
    samples: int
    seeds: int

    def first_stage(self) -> RolloutFn:
        def collect(policy: Policy, problems: Sequence[Problem]) -> list[Rollout]:
            return (self._object if policy.step % 2 else self._meta)(policy, problems)

        return RolloutFn(collect, self.samples, steps_per_batch=2)

    def second_stage(self) -> RolloutFn:
        return RolloutFn(self._correct, self.samples * (1 + self.seeds + self.seeds**2))

    def _meta(self, policy: Policy, problems: Sequence[Problem]) -> list[Rollout]:
        """Each directive is rewarded by the solutions that follow from it, and those are not trained on."""
        solved = self._solve(policy, problems, self.samples)
        for problem, plan, solutions in solved:
            answers = [read_answer(each.trace, self.grader) for each in solutions]
            plan.reward = rewards.meta_reward(_text(plan), answers, self.ratings[problem.problem_id].accepted)
        return [plan for _, plan, _ in solved]

    def _object(self, policy: Policy, problems: Sequence[Problem]) -> list[Rollout]:
        solved = self._solve(policy, problems)
        for problem, plan, group in solved:
            level, _ = read_directive(_text(plan)) or (None, None)
            for each in group:
                text = OPEN * opens_thinking(each.trace.prompt or "") + each.trace.response
                each.reward = rewards.object_reward(self._right(problem, each), level, tokens_of(each.trace), text)
        return [solution for *_, group in solved for solution in group]

    def _solve(self, policy: Policy, problems: Sequence[Problem], directives: int = 1) -> list[_Solved]:
        plans = self._draw(policy, "planner", "loop_planner", [(problem, {}) for problem in problems], directives)
        planned = [(problem, plan) for problem, group in zip(problems, plans, strict=True) for plan in group]
        asked = [(problem, {"plan": _text(plan)}) for problem, plan in planned]
        groups = self._draw(policy, "solver", "follow_plan", asked, self.samples)
        return [(*each, group) for each, group in zip(planned, groups, strict=True)]

    def _correct(self, policy: Policy, problems: Sequence[Problem]) -> list[Rollout]:
        solutions, seeds = [group for *_, group in self._solve(policy, problems)], []
        generators = {problem.problem_id: policy.random(problem) for problem in problems}
        for problem, group in zip(problems, solutions, strict=True):
            rights = [self._right(problem, each) for each in group]
            for each, right in zip(group, rights, strict=True):
                each.reward = float(right)
            chosen = rewards.priority_seeds(rights, self.seeds, generators[problem.problem_id])
            seeds += [(problem, _text(group[index]), rights[index]) for index in chosen]
        asked = [(problem, {"solution": text}) for problem, text, _ in seeds]
        reports, faulted = self._draw(policy, "verifier", "loop_verifier", asked, self.samples), []
        for (problem, text, right), group in zip(seeds, reports, strict=True):
            verdicts = [VERDICTS.read(final_text(report.trace)) for report in group]
            says_right = [None if verdict is None else verdict == "correct" for verdict in verdicts]
            for report, said in zip(group, says_right, strict=True):
                report.reward = rewards.localisation_reward(said, right)
            chosen = rewards.reliable_reports(says_right, right, self.seeds, generators[problem.problem_id])
            faulted += [(problem, text, right, group[index]) for index in chosen]
        asked = [(p, {"solution": text, "report": _text(report), "failures": "1"}) for p, text, _, report in faulted]
        corrections = self._draw(policy, "corrector", "loop_corrector", asked, self.samples)
        for (problem, _, right, report), group in zip(faulted, corrections, strict=True):
            for each in group:
                each.reward = float(self._right(problem, each))
            report.reward = (report.reward or 0) + rewards.gain_reward(right, [bool(each.reward) for each in group])
        return [rollout for group in (*solutions, *reports, *corrections) for rollout in group]

    def _draw(
        self, policy: Policy, role: str, template: str, asked: Sequence[_Asked], count: int
    ) -> list[list[Rollout]]:
        """A group of `count` for each."""
        turns = [
            Turn(problem, f"{role} {index}", self.templates(template, question=problem.question, **values), sample)
            for index, (problem, values) in enumerate(asked)
            for sample in range(count)
        ]
        drawn = policy.draw(turns)
        return [drawn[start : start + count] for start in range(0, len(drawn), count)]

    def _right(self, problem: Problem, rollout: Rollout) -> bool:
        return bool(is_right(problem, rollout.trace, self.grader))


def _text(rollout: Rollout) -> str:
    return (rollout.trace.reply or "").strip()
