"""What every test is given, and the result to which it adds its items and metrics."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from probekit.core.stats import shares
from probekit.core.stats.results import Metric
from probekit.data.grading.accuracy import NOT_SAMPLED, UNJUDGED, accuracy, accuracy_difference, is_right, was_sampled
from probekit.data.grading.grader import Grader
from probekit.data.grading.rules import RuleGrader
from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.thinking import format_of
from probekit.data.traces import Trace
from probekit.data.verdicts import LabelParser
from probekit.engines.chat import TOO_LONG, CachedChatClient, Turn, final_text, plain_turn, tokens_of
from probekit.engines.constraints import OutputConstraint, answer_constraint, forced
from probekit.models.model import Model
from probekit.papers.evals.options import EvalOptions
from probekit.papers.evals.results import EvalDetails, EvalScores, ParsingCounts
from probekit.papers.ratings import Ratings

Item = dict[str, Any]  # a line of `records/`; each test has fields of its own
_EXAMPLES, _EXAMPLE_LENGTH = 3, 300


@dataclass(frozen=True)
class EvalContext:
    options: EvalOptions
    problems: Sequence[Problem]
    ratings: Ratings
    templates: Templates
    model: Model | None  # the subject's weights, unless it is on a server
    subject: CachedChatClient
    with_confidence: CachedChatClient  # the subject again, with the confidence of each token
    judge: CachedChatClient | None

    @property
    def samples(self) -> range:
        return range(self.subject.generation.samples)

    @contextmanager
    def model_in_memory(self) -> Iterator[None]:
        """vLLM makes way for it, and starts again when it is next asked."""
        if self.subject.engine.fills_memory:
            self.subject.engine.unload()
        yield
        if self.subject.engine.fills_memory and self.model:
            self.model.unload()

    def plain_turns(self, problems: Iterable[Problem], open_ended: bool = False) -> list[Turn]:
        generation = self.subject.generation
        return [plain_turn(generation, problem, sample, open_ended) for problem in problems for sample in self.samples]

    def turn(self, problem: Problem, role: str, template: str, sample: int = 0, **values: str) -> Turn:
        """`values` may replace the question."""
        return Turn(problem, role, self.templates(template, **{"question": problem.question} | values), sample)

    def ask_judge(self, turns: Iterable[Turn], form: OutputConstraint) -> list[Trace]:
        """A problem's own system message and tools are for the subject alone."""
        assert self.judge
        return self.judge.ask((replace(turn, problem=replace(turn.problem, extra={})) for turn in turns), form)

    def turns(self, problems: Iterable[Problem], role: str, template: str, **values: str) -> list[Turn]:
        """One for each problem and sample."""
        return [self.turn(problem, role, template, sample, **values) for problem in problems for sample in self.samples]


@dataclass
class EvalResult:
    seed: int
    grader: Grader = RuleGrader()
    records: list[Item] = field(default_factory=list)
    metrics: dict[str, Metric] = field(default_factory=dict)
    replies: dict[str, ParsingCounts] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    details: EvalDetails = field(default_factory=EvalDetails)
    headline: list[str] = field(default_factory=list)
    reason: str | None = None  # why the test could not be run

    @property
    def answer_constraint(self) -> OutputConstraint:
        return answer_constraint(self.grader)

    def count(self, kind: str, reply: Trace, parsed: bool) -> None:
        counts = self.replies.setdefault(kind, {"replies": 0, "parsed": 0, "cut_off": 0, "too_long": 0, "examples": []})
        counts["replies"] += 1
        counts["parsed"] += parsed
        counts["cut_off"] += reply.extra.get("was_cut_off", reply.cut_off)
        if forced(reply):
            counts["forced"] = counts.get("forced", 0) + 1
        counts["too_long"] += TOO_LONG in reply.extra.get("warnings", ())
        if not parsed and len(counts["examples"]) < _EXAMPLES:
            counts["examples"].append(reply.response[-_EXAMPLE_LENGTH:])

    def label(self, kind: str, reply: Trace, words: LabelParser) -> str | None:
        label = words.read(final_text(reply))
        self.count(kind, reply, label is not None)
        return label

    def record(self, kind: str, reply: Trace, **fields: Any) -> Item:
        own = {"kind": kind, "problem_id": reply.problem_id, "sample": reply.extra["sample"], "reply": reply.id}
        own |= {"tokens": tokens_of(reply), "cut_off": reply.extra.get("was_cut_off", reply.cut_off)}
        own |= {name: reply.extra[name] for name in ("forced", "likelihoods", NOT_SAMPLED) if name in reply.extra}
        self.records.append(own | fields)
        return self.records[-1]

    def record_solution(self, kind: str, counted_as: str, problem: Problem, reply: Trace, **fields: Any) -> Item:
        answer, right = self.grader.answer(reply), is_right(reply, self.grader)
        self.count(counted_as, reply, answer is not None)
        return self.record(kind, reply, **fields, prediction=answer, answer=problem.answer, correct=right)

    def of_kind(self, kind: str) -> list[Item]:
        return [record for record in self.records if record["kind"] == kind]

    def share(self, name: str, label: str, records: Iterable[Item], key: str = "correct") -> None:
        self.metrics[name] = shares.share(label, scores_of(records, key))

    def accuracy(self, name: str, label: str, solutions: Iterable[Item], key: str = "correct") -> None:
        self.metrics[name] = accuracy(label, scores_of(solutions, key))

    def gain(
        self, name: str, label: str, solutions: Iterable[Item], others: Iterable[Item], key: str = "correct"
    ) -> None:
        self.metrics[name] = accuracy_difference(label, scores_of(solutions, key), scores_of(others, key), self.seed)

    def mean(self, name: str, label: str, records: Iterable[Item], key: str) -> None:
        self.metrics[name] = shares.mean(label, scores_of(records, key), self.seed)

    def difference(
        self, name: str, label: str, records: Iterable[Item], others: Iterable[Item], key: str = "correct"
    ) -> None:
        self.metrics[name] = shares.difference(label, scores_of(records, key), scores_of(others, key), self.seed)

    def left_out(self, count: int, why: str) -> None:
        if count:
            self.notes.append(f"{count} problem(s) are left out: {why}.")

    def scores(self) -> EvalScores:
        solutions = [record for record in self.records if record.get("answer")]
        if unjudged := sum(label is None for _, label in scores_of(solutions, "correct")):
            self.notes.append(f"{unjudged} {UNJUDGED}")
        scored = any(self.metrics[name]["value"] is not None for name in self.headline)
        answers = [record["prediction"] for record in self.records if "prediction" in record]
        if not self.records:
            reason = "Nothing could be scored, since no problem suits this test."
        elif not scored and unjudged:
            reason = "Nothing could be scored, since no answer could be judged."
        elif not scored or (answers and not any(answers) and not any(each["correct"] for each in solutions)):
            reason = "Nothing could be scored, since no reply could be parsed."
        else:
            reason = None
            if not any(counts["parsed"] for counts in self.replies.values()):
                self.notes.append("No reply could be parsed, so no figure here is of what the model says.")
        return {
            "reason": self.reason or reason,
            "items": len(self.records),
            "headline": self.headline,
            "metrics": self.metrics,
            "replies": self.replies,
            "notes": self.notes,
            **self.details,
        }


def scores_of(records: Iterable[Item], key: str) -> shares.Scores:
    """What the model was never asked is in no metric."""
    return [(record["problem_id"], record[key]) for record in records if not record.get(NOT_SAMPLED)]


def with_references(context: EvalContext, result: EvalResult) -> list[Problem]:
    problems = [problem for problem in context.problems if problem.answer]
    result.left_out(len(context.problems) - len(problems), "they have no reference answer")
    return problems


def worked_solutions(context: EvalContext, result: EvalResult, only_right: bool) -> list[tuple[Problem, str]]:
    """The set's own, which are the same for every model; or else the first of the model's that will do."""
    if context.options.solutions != "own" and any(problem.solution for problem in context.problems):
        result.details["solutions"] = "reference"
        found = [(problem, problem.solution) for problem in context.problems if problem.solution]
        result.left_out(len(context.problems) - len(found), "the set has no worked solution for them")
        return found
    result.details["solutions"] = "own"
    result.notes.append("The solutions are the model's own, so another model gets other items.")
    turns = context.plain_turns(context.problems)
    own: dict[str, tuple[Problem, str]] = {}
    for turn, reply in zip(turns, context.subject.ask(turns), strict=True):
        if is_right(reply, result.grader) if only_right else was_sampled(reply):
            marks = format_of(reply.prompt or "", reply.response, reply.thinking_tags)
            text = marks.closer.sub("", f"{reply.reasoning or ''}\n\n{reply.response}".replace(marks.open, ""))
            own.setdefault(turn.problem.problem_id, (turn.problem, text.strip()))
    result.left_out(len(context.problems) - len(own), "the model never solved them")
    return list(own.values())
