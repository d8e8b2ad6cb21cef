"""Paper 1's supervised examples: from reference solutions, or from the model's own correct ones (A.7)."""

import re
from collections.abc import Sequence

from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.ratings import LEVEL_WORDS
from probekit.generation.chat import CachedChatClient, Turn, final_text
from probekit.grading.grader import is_right, read_answer
from probekit.training.formats import Example, directive, final_line, read_directive, thought
from probekit.training.pipeline import TrainingPipeline


def reference_solution(problem: Problem) -> str:
    """The set's worked solution as the thinking, and its answer as the reply."""
    return thought(re.sub(r"\s*####[^\n]*$", "", problem.solution or ""), final_line(problem.answer or ""))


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


def reference_examples(pipeline: TrainingPipeline, parts: Sequence[str], problems: Sequence[Problem]) -> list[Example]:
    client, teacher, ratings = pipeline.client(), pipeline.teacher(), pipeline.ratings
    planned = plans(problems, teacher or client, pipeline.templates) if "plan" in parts else [None] * len(problems)
    return [
        Example(
            problem.problem_id,
            client.plain(problem).message,
            directive(ratings[problem.problem_id].level if "difficulty" in parts else None, plan)
            + reference_solution(problem),
            labelled_by=teacher.name if teacher and plan else None,
        )
        for problem, plan in zip(problems, planned, strict=True)
        if plan != ""
    ]


def directive_examples(pipeline: TrainingPipeline, problems: Sequence[Problem]) -> list[Example]:
    """The planner's turn alone, as MeRSL's cold start."""
    teacher, templates = pipeline.teacher(), pipeline.templates
    return [
        Example(
            problem.problem_id,
            templates("loop_planner", question=problem.question),
            directive(pipeline.ratings[problem.problem_id].level, plan).strip(),
            labelled_by=teacher.name if teacher else None,
        )
        for problem, plan in zip(problems, plans(problems, teacher or pipeline.client(), templates), strict=True)
        if plan
    ]


def own_examples(pipeline: TrainingPipeline, with_directive: bool, problems: Sequence[Problem]) -> list[Example]:
    """Each problem's first right sample, which may have to be in the metacognitive form."""
    client = pipeline.client()
    turns = [client.plain(problem, sample) for problem in problems for sample in range(client.generation.samples)]
    kept: dict[str, Example] = {}
    for turn, reply in zip(turns, client.ask(turns), strict=True):
        in_form = not with_directive or (read_directive(reply.response) and reply.thinking)
        if in_form and is_right(turn.problem, reply, pipeline.grader):
            kept.setdefault(reply.problem_id, Example(reply.problem_id, turn.message, reply.response))
    return list(kept.values())


def elicited_examples(pipeline: TrainingPipeline, problems: Sequence[Problem]) -> list[Example]:
    """The metacognitive form from a model that does not know it yet: it rates, plans and solves in three turns."""
    client, templates, grader = pipeline.client(), pipeline.templates, pipeline.grader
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
