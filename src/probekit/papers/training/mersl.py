"""The rollouts of MeRSL's two stages (paper 1, A.6). One model plays every role, with the reasoning loop's prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

from probekit.data.grading.accuracy import are_right
from probekit.data.problems import Problem
from probekit.data.thinking import OPEN, THINK
from probekit.engines.chat import final_text
from probekit.papers.loop.dialogue import VERDICTS
from probekit.papers.replies import tokens_of
from probekit.papers.training import rewards
from probekit.papers.training.formats import read_directive, reply_of
from probekit.papers.training.pipeline import TrainingPipeline
from probekit.papers.training.rollouts import Policy, Rollout

_Prompt = tuple[Problem, dict[str, str]]  # a problem, and the other values of a template
_Solved = tuple[Rollout, list[Rollout]]  # a directive, and the group of solutions that follow it


@dataclass(frozen=True)
class Mersl:
    pipeline: TrainingPipeline

    def plan(self, policy: Policy, problems: Sequence[Problem]) -> list[Rollout]:
        return self._solver_step(policy, problems) if policy.step % 2 else self._planner_step(policy, problems)

    def _planner_step(self, policy: Policy, problems: Sequence[Problem]) -> list[Rollout]:
        """Each directive is rewarded by the solutions that follow from it, and those are not trained on."""
        solved = self._solve(policy, problems, policy.generation.samples)
        for plan, solutions in solved:
            answers = [self.pipeline.grader.answer(each.trace) for each in solutions]
            levels = self.pipeline.ratings[plan.problem.problem_id].accepted
            plan.reward = rewards.meta_reward(reply_of(plan.trace), answers, levels)
        return [plan for plan, _ in solved]

    def _solver_step(self, policy: Policy, problems: Sequence[Problem]) -> list[Rollout]:
        solved = self._solve(policy, problems)
        for plan, group in solved:
            level, _ = read_directive(reply_of(plan.trace)) or (None, None)
            for each, right in zip(group, self._grade(group), strict=True):
                text = OPEN * THINK.is_opened_by(each.trace.prompt or "") + each.trace.response
                each.reward = rewards.object_reward(right, level, tokens_of(each.trace), text)
        return [solution for _, group in solved for solution in group]

    def _solve(self, policy: Policy, problems: Sequence[Problem], directives: int = 1) -> list[_Solved]:
        groups = self._draw(policy, "planner", "loop_planner", [(problem, {}) for problem in problems], directives)
        plans = [plan for group in groups for plan in group]
        prompts = [(plan.problem, {"plan": reply_of(plan.trace)}) for plan in plans]
        return list(zip(plans, self._draw(policy, "solver", "follow_plan", prompts), strict=True))

    def correct(self, policy: Policy, problems: Sequence[Problem]) -> list[Rollout]:
        count, generators = self.pipeline.options.seeds, {each.problem_id: policy.random(each) for each in problems}
        solutions, seeds = [group for _, group in self._solve(policy, problems)], []
        for problem, group in zip(problems, solutions, strict=True):
            self._grade(group)
            judged = [each for each in group if each.scored]  # a verdict on any other could not be rewarded
            chosen = rewards.priority_seeds([bool(e.reward) for e in judged], count, generators[problem.problem_id])
            seeds += [judged[index] for index in chosen]
        prompts = [(seed.problem, {"solution": reply_of(seed.trace)}) for seed in seeds]
        reports, faulted, to_correct = self._draw(policy, "verifier", "loop_verifier", prompts), [], []
        for seed, (problem, values), group in zip(seeds, prompts, reports, strict=True):
            verdicts = [VERDICTS.read(final_text(report.trace)) for report in group]
            says_right = [None if verdict is None else verdict == "correct" for verdict in verdicts]
            for report, said in zip(group, says_right, strict=True):
                report.reward = rewards.localisation_reward(said, bool(seed.reward))
            for index in rewards.reliable_reports(says_right, count, generators[problem.problem_id]):
                faulted.append((seed, group[index]))
                to_correct.append((problem, values | {"report": reply_of(group[index].trace), "failures": "1"}))
        corrections = self._draw(policy, "corrector", "loop_corrector", to_correct)
        for (seed, report), group in zip(faulted, corrections, strict=True):
            report.reward += rewards.gain_reward(bool(seed.reward), self._grade(group))
        return [rollout for group in (*solutions, *reports, *corrections) for rollout in group]

    def _draw(
        self, policy: Policy, role: str, template: str, prompts: Sequence[_Prompt], count: int | None = None
    ) -> list[list[Rollout]]:
        """A group for each, by default of as many as there are samples."""
        count = count or policy.generation.samples
        turns = [
            self.pipeline.turn(problem, f"{role} {index}", template, sample, **values)
            for index, (problem, values) in enumerate(prompts)
            for sample in range(count)
        ]
        drawn = policy.draw(turns)
        return [drawn[start : start + count] for start in range(0, len(drawn), count)]

    def _grade(self, group: list[Rollout]) -> list[bool]:
        """Whether each is known to be right, which also becomes its reward."""
        for each, right in zip(group, are_right([each.trace for each in group], self.pipeline.grader), strict=True):
            each.reward, each.scored = float(bool(right)), right is not None
        return [bool(each.reward) for each in group]
