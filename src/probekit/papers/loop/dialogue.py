"""The reasoning loop on one problem: planner, solver, verifier and corrector."""

from collections.abc import Callable, Sequence
from collections.abc import Generator as Coroutine
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, TypeVar

from probekit.data.grading.accuracy import is_right, was_sampled
from probekit.data.grading.grader import Grader
from probekit.data.grading.rules import RuleGrader, equivalent_answers
from probekit.data.problems import Problem
from probekit.data.prompts import Templates, user_message
from probekit.data.traces import Trace
from probekit.data.verdicts import LabelParser
from probekit.engines.chat import CachedChatClient, Turn, final_text
from probekit.engines.constraints import OutputConstraint, forced, label_constraint, likelihoods
from probekit.engines.requests import GenerationConfig
from probekit.papers.loop.options import LOOP_RESPONSES, LoopOptions
from probekit.papers.ratings import LEVEL_WORDS
from probekit.papers.replies import PLAN_CONSTRAINT, answer_constraint, plan_of, tokens_of

Result = TypeVar("Result")
Dialogue = Coroutine[Turn, Trace, Result]  # yields its next turn, and is sent the reply
VERDICTS = LabelParser(
    "verdict",
    {
        **dict.fromkeys(("correct", "valid", "pass", "ok"), "correct"),
        **dict.fromkeys(("error", "critical error", "incorrect", "invalid", "wrong", "fail"), "error"),
        **dict.fromkeys(("gap", "justification gap"), "gap"),
    },
)
ACCEPTED = ("accepted", "trusted")  # the other outcomes are "gave up", "unreadable" and "out of tokens"


@dataclass(frozen=True)
class LoopConfig:
    templates: Templates
    budget: int  # response tokens for one problem, over all roles
    passes: int = 5
    failures: int = 10
    grader: Grader = RuleGrader()
    prompt_template: str | None = None  # for a solver that has no plan
    ablation: str | None = None
    trusts: Callable[[Problem, Trace], bool] | None = None  # whether a solution needs no verifying


class LoopStep(TypedDict):
    role: str
    reply: str  # its id
    tokens: int
    read: str | None  # the difficulty, answer or verdict that was parsed from it
    forced: NotRequired[bool]
    plan: NotRequired[Literal["own", "forced"] | None]  # how the planner's came by its tags, if it has them


class Check(NamedTuple):
    """The verifier's first reply to a solution."""

    solution: Trace
    verdict: str | None
    probability: float | None  # that it gives to "correct"


@dataclass
class Attempt:
    """`solution` is the latest that gave an answer. It stands as the answer whatever the outcome."""

    problem: Problem
    outcome: str = ""
    difficulty: str | None = None
    solution: Trace | None = None
    answer: str | None = None
    latest: Trace | None = None  # reply, in any role
    unanswered: Trace | None = None  # the latest solution that gave no answer
    tokens: int = 0
    steps: list[LoopStep] = field(default_factory=list)
    solutions: list[Trace] = field(default_factory=list)  # that gave an answer
    checks: dict[str, Check] = field(default_factory=dict)  # by the solution's id

    def is_right(self, grader: Grader) -> bool | None:
        """If the budget ran out before any solution, that is a failure."""
        if standing := self.solution or self.unanswered:
            return is_right(standing, grader)
        return False if self.problem.answer else None


class _OutOfTokens(Exception):
    pass


def run_loop(problem: Problem, config: LoopConfig, sample: int = 0, begun: str | None = None) -> Dialogue[Attempt]:
    """`begun` holds the first steps of a solution, for the solver to go on from."""
    loop = _Loop(problem, config, sample)
    try:
        loop.attempt.outcome = yield from loop.run(begun)
    except _OutOfTokens:
        loop.attempt.outcome = "out of tokens"
    return loop.attempt


def converse(client: CachedChatClient, dialogues: Sequence[Dialogue[Result]]) -> list[Result]:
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
        replies = dict(zip(turns, client.ask(turns.values()), strict=True))
    return [results[index] for index in range(len(dialogues))]


class _Loop:
    def __init__(self, problem: Problem, config: LoopConfig, sample: int) -> None:
        self.attempt, self._problem, self._config, self._sample = Attempt(problem), problem, config, sample
        self._text, self._answered = "", False  # of the latest solution

    def run(self, begun: str | None) -> Dialogue[str]:
        config = self._config
        trusted = yield from self._solve("solver", (yield from self._first_message(begun)))
        self._text = f"{begun}\n{self._text}" if begun else self._text  # so that those steps are checked too
        passes = failures = unread = 0
        while not trusted:
            report = config.templates("loop_unanswered")
            if config.ablation == "no-monitor":  # a revision that keeps the answer stands in for a pass
                before = self.attempt.answer if self._answered else None
                trusted = yield from self._solve("corrector", self._message("loop_reviser", solution=self._text))
                passed = bool(before and self._answered and equivalent_answers(before, self.attempt.answer))
            elif self._answered:
                verdict, report = yield from self._verify()
                unread = 0 if verdict else unread + 1
                if unread == config.failures:
                    return "unreadable"
                if verdict is None:  # neither a pass nor a failure
                    continue
                passed = verdict == "correct"
            else:
                passed = False
            passes, failures = (passes + 1, 0) if passed else (0, failures + 1)
            if passes == config.passes:
                return "accepted"
            if failures == config.failures and not trusted:
                return "gave up"
            if not passed and config.ablation != "no-monitor":
                name = "loop_repairer" if config.ablation == "no-strategy" else "loop_corrector"
                message = self._message(name, solution=self._text, report=report, failures=str(failures))
                trusted = yield from self._solve("corrector", message)
        return "trusted"

    def _first_message(self, begun: str | None) -> Dialogue[str]:
        config, problem = self._config, self._problem
        plan = None
        if config.ablation != "no-planning":
            reply = yield from self._ask(
                "planner", self._message("loop_planner"), PLAN_CONSTRAINT, label_constraint(LEVEL_WORDS)
            )
            plan, self.attempt.difficulty = (
                None if reply.cut_off else plan_of(reply),
                LEVEL_WORDS.read(final_text(reply)),
            )
            step = self.attempt.steps[-1]
            step["read"] = self.attempt.difficulty
            step["plan"] = "forced" if "plan" in forced(reply) else "own" if PLAN_CONSTRAINT.is_met(reply) else None
        plan = (plan or "").strip()
        if begun is not None:
            return config.templates("continue", question=f"{problem.question}\n\n{plan}".strip(), steps=begun)
        if plan:
            return self._message("follow_plan", plan=plan)
        return user_message(problem.question, config.prompt_template, problem.extra)

    def _solve(self, role: str, message: str) -> Dialogue[bool]:
        """Whether the new solution is trusted as it is."""
        reply = yield from self._ask(role, message, answer_constraint(self._config.grader))
        answer = self.attempt.steps[-1]["read"] = self._config.grader.answer(reply)
        self._text, self._answered = reply.reply or "", answer is not None
        if answer is None:
            if was_sampled(reply) or not self.attempt.unanswered:
                self.attempt.unanswered = reply
            return False
        self.attempt.solution, self.attempt.answer = reply, answer
        self.attempt.solutions.append(reply)
        return bool(self._config.trusts and self._config.trusts(self._problem, reply))

    def _verify(self) -> Dialogue[tuple[str | None, str]]:
        message, solution = self._message("loop_verifier", solution=self._text), self.attempt.solutions[-1]
        reply = yield from self._ask("verifier", message, label_constraint(VERDICTS))
        verdict = self.attempt.steps[-1]["read"] = VERDICTS.read(final_text(reply))
        self.attempt.checks.setdefault(solution.id, Check(solution, verdict, (likelihoods(reply) or {}).get("correct")))
        return verdict, final_text(reply) or ""

    def _ask(self, role: str, message: str, *constraints: OutputConstraint) -> Dialogue[Trace]:
        attempt = self.attempt
        left = self._config.budget - attempt.tokens
        if left <= 0:
            raise _OutOfTokens
        reply = yield Turn(
            self._problem, f"{role} {len(attempt.steps)}", message, self._sample, left, constraints=constraints
        )
        attempt.latest = reply
        attempt.tokens += max(1, tokens_of(reply))  # an empty reply costs its closing token, so the loop always ends
        attempt.steps.append({"role": role, "reply": reply.id, "tokens": tokens_of(reply), "read": None})
        if forced(reply):
            attempt.steps[-1]["forced"] = True
            if reply.extra["was_cut_off"] and attempt.tokens >= self._config.budget and attempt.answer:
                raise _OutOfTokens  # a guess from what the budget cut short must not replace a finished answer
        return reply

    def _message(self, template: str, **values: str) -> str:
        return self._config.templates(template, question=self._problem.question, **values)


def loop_config(options: LoopOptions, templates: Templates, generation: GenerationConfig, grader: Grader) -> LoopConfig:
    budget = options.token_budget or LOOP_RESPONSES * generation.sampling.max_new_tokens
    return LoopConfig(templates, budget, options.passes, options.failures, grader, generation.template)
