"""What every test is given: the problems, and the models to ask."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from probekit.data.grading.accuracy import is_right, was_sampled
from probekit.data.grading.grader import Grader
from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.thinking import format_of
from probekit.data.traces import Trace
from probekit.engines.chat import CachedChatClient, Turn, plain_turn
from probekit.engines.constraints import OutputConstraint
from probekit.papers.evals.options import EvalOptions
from probekit.papers.evals.scores import EvalResult
from probekit.papers.ratings import Ratings
from probekit.papers.replies import answer_constraint


@dataclass(frozen=True)
class EvalSetup:
    options: EvalOptions
    problems: Sequence[Problem]
    ratings: Ratings
    templates: Templates
    grader: Grader
    subject: CachedChatClient
    with_confidence: CachedChatClient  # the subject again, with the confidence of each token
    judge: CachedChatClient | None

    @property
    def samples(self) -> range:
        return range(self.subject.generation.samples)

    def plain_turns(self, problems: Iterable[Problem], open_ended: bool = False) -> list[Turn]:
        generation = self.subject.generation
        return [plain_turn(generation, problem, sample, open_ended) for problem in problems for sample in self.samples]

    def turn(self, problem: Problem, role: str, template: str, sample: int = 0, **values: str) -> Turn:
        """`values` may replace the question."""
        return Turn(problem, role, self.templates(template, **{"question": problem.question} | values), sample)

    def solve(self, turns: Iterable[Turn]) -> list[Trace]:
        """The subject's replies to turns that ask for an answer."""
        return self.subject.ask(turns, answer_constraint(self.grader))

    def ask_judge(self, turns: Iterable[Turn], constraint: OutputConstraint) -> list[Trace]:
        """A problem's own system message and tools are for the subject alone."""
        assert self.judge
        return self.judge.ask((replace(turn, problem=replace(turn.problem, extra={})) for turn in turns), constraint)

    def turns(self, problems: Iterable[Problem], role: str, template: str, **values: str) -> list[Turn]:
        """One for each problem and sample."""
        return [self.turn(problem, role, template, sample, **values) for problem in problems for sample in self.samples]


def with_references(setup: EvalSetup, result: EvalResult) -> list[Problem]:
    problems = [problem for problem in setup.problems if problem.answer]
    result.left_out(len(setup.problems) - len(problems), "they have no reference answer")
    return problems


def worked_solutions(setup: EvalSetup, result: EvalResult, only_right: bool) -> list[tuple[Problem, str]]:
    """The set's own, which are the same for every model; or else the first of the model's that will do."""
    if setup.options.solutions != "own" and any(problem.solution for problem in setup.problems):
        result.details["solutions"] = "reference"
        found = [(problem, problem.solution) for problem in setup.problems if problem.solution]
        result.left_out(len(setup.problems) - len(found), "the set has no worked solution for them")
        return found
    result.details["solutions"] = "own"
    result.notes.append("The solutions are the model's own, so another model gets other items.")
    turns = setup.plain_turns(setup.problems)
    solved: dict[str, tuple[Problem, str]] = {}
    for turn, reply in zip(turns, setup.subject.ask(turns), strict=True):
        if is_right(reply, setup.grader) if only_right else was_sampled(reply):
            marks = format_of(reply.prompt or "", reply.response, reply.thinking_tags)
            text = marks.closer.sub("", f"{reply.reasoning or ''}\n\n{reply.response}".replace(marks.open, ""))
            solved.setdefault(turn.problem.problem_id, (turn.problem, text.strip()))
    result.left_out(len(setup.problems) - len(solved), "the model never solved them")
    return list(solved.values())
