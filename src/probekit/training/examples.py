"""Paper 1's supervised examples: from reference solutions, or from the model's own correct ones (A.7)."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.ratings import LEVEL_WORDS, Rating
from probekit.data.traces import Trace
from probekit.generation.chat import CachedChatClient, Turn, final_text
from probekit.grading.grader import is_right, read_answer
from probekit.training.formats import directive, final_line, read_directive, thought


@dataclass(frozen=True)
class Example:
    """`completion` is the whole of the model's turn."""

    problem_id: str
    message: str
    completion: str
    labelled_by: str | None = None  # the model that wrote or chose any part of it, if that is another


def reference_thinking(problem: Problem) -> str:
    return re.sub(r"\s*####[^\n]*$", "", problem.solution or "")


def plans(problems: Sequence[Problem], planner: CachedChatClient, templates: Templates, sample: int = 0) -> list[str]:
    """Each stops before any line that boxes an answer, and before a line that the token limit cut."""
    turns = [Turn(problem, "plan", templates("plan", question=problem.question), sample) for problem in problems]
    found = []
    for reply in planner.ask(turns):
        lines = (reply.reply or "").strip().splitlines()
        lines = lines[: -1 if reply.cut_off and lines[1:] else None]
        leak = next((index for index, line in enumerate(lines) if "\\boxed" in line), None)
        found.append(re.sub("</?(plan|think|difficulty)>", "", "\n".join(lines[:leak])).strip())
    return found


def reference_examples(
    problems: Sequence[Problem],
    client: CachedChatClient,
    teacher: CachedChatClient | None,
    templates: Templates,
    ratings: Mapping[str, Rating],
    parts: Sequence[str],
) -> list[Example]:
    planned = plans(problems, teacher or client, templates) if "plan" in parts else [None] * len(problems)
    return [
        Example(
            problem.problem_id,
            client.plain(problem).message,
            directive(ratings[problem.problem_id].level if "difficulty" in parts else None, plan)
            + thought(reference_thinking(problem), final_line(problem.answer or "")),
            labelled_by=teacher.name if teacher and plan else None,
        )
        for problem, plan in zip(problems, planned, strict=True)
        if plan != ""
    ]


def directive_examples(
    problems: Sequence[Problem],
    client: CachedChatClient,
    teacher: CachedChatClient | None,
    templates: Templates,
    ratings: Mapping[str, Rating],
) -> list[Example]:
    """The planner's turn alone, as MeRSL's cold start."""
    return [
        Example(
            problem.problem_id,
            templates("loop_planner", question=problem.question),
            directive(ratings[problem.problem_id].level, plan).strip(),
            labelled_by=teacher.name if teacher else None,
        )
        for problem, plan in zip(problems, plans(problems, teacher or client, templates), strict=True)
        if plan
    ]


def own_examples(
    problems: Sequence[Problem], client: CachedChatClient, grader: str, with_directive: bool
) -> list[Example]:
    """Each problem's first right sample, which may have to be in the metacognitive form."""
    turns = [client.plain(problem, sample) for problem in problems for sample in range(client.generation.samples)]
    kept: dict[str, Example] = {}
    for turn, reply in zip(turns, client.ask(turns), strict=True):
        if is_right(turn.problem, reply, grader) and not (with_directive and not _has_form(reply)):
            kept.setdefault(reply.problem_id, Example(reply.problem_id, turn.message, reply.response))
    return list(kept.values())


def _has_form(reply: Trace) -> bool:
    return bool(read_directive(reply.response) and reply.thinking)


def elicited_examples(
    problems: Sequence[Problem], client: CachedChatClient, templates: Templates, grader: str
) -> list[Example]:
    """The metacognitive form from a model that does not know it yet: it rates, plans and solves in three turns."""
    kept: list[Example] = []
    for sample in range(client.generation.samples):
        rating = [Turn(p, "difficulty", templates("difficulty", question=p.question), sample) for p in problems]
        levels = [LEVEL_WORDS.read(final_text(reply)) for reply in client.ask(rating)]
        rated = [(problem, level) for problem, level in zip(problems, levels, strict=True) if level]
        planned = plans([problem for problem, _ in rated], client, templates, sample)
        drafts = [(problem, level, plan) for (problem, level), plan in zip(rated, planned, strict=True) if plan]
        turns = [
            Turn(p, "solver", templates("follow_plan", question=p.question, plan=plan), sample) for p, _, plan in drafts
        ]
        for (problem, level, plan), reply in zip(drafts, client.ask(turns), strict=True):
            if is_right(problem, reply, grader):
                own = (reply.thinking, (reply.reply or "").strip())
                body = thought(*own) if own[0] else thought(own[1], final_line(read_answer(reply, grader) or ""))
                kept.append(Example(problem.problem_id, client.plain(problem).message, directive(level, plan) + body))
        done = {example.problem_id for example in kept}
        problems = [problem for problem in problems if problem.problem_id not in done]
    return kept
