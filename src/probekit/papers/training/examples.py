"""Paper 1's supervised examples: from reference solutions, or from the model's own correct ones (A.7)."""

import re
from collections.abc import Sequence

from probekit.data.problems import Problem
from probekit.data.traces import Trace
from probekit.engines.chat import CachedChatClient, final_text
from probekit.engines.constraints import label_constraint
from probekit.papers.ratings import LEVEL_WORDS
from probekit.papers.training.formats import Example, directive, final_line, read_directive, reply_of, thought
from probekit.papers.training.pipeline import TrainingPipeline


def reference_solution(problem: Problem) -> str:
    """The set's worked solution as the thinking, and its answer as the reply."""
    return thought(re.sub(r"\s*####[^\n]*$", "", problem.solution or ""), final_line(problem.answer or ""))


def _plans(
    pipeline: TrainingPipeline, planner: CachedChatClient, problems: Sequence[Problem], sample: int = 0
) -> list[tuple[Problem, str]]:
    """Each stops before any line that boxes an answer, or that the token limit cut. Empty ones are left out."""
    replies, found = planner.ask(pipeline.turn(problem, "plan", "plan", sample) for problem in problems), []
    for problem, reply in zip(problems, replies, strict=True):
        if stated := read_directive(reply.response):  # a tuned model may use its form whatever it is asked
            lines = stated[1].splitlines()
        else:
            lines = reply_of(reply).splitlines()
            lines = lines[: -1 if reply.cut_off and lines[1:] else None]
        leak = next((index for index, line in enumerate(lines) if "\\boxed" in line), None)
        plan = re.sub("</?(plan|think|difficulty)>", "", "\n".join(lines[:leak])).strip()
        if plan:
            found.append((problem, plan))
    return found


def _level(reply: Trace) -> str | None:
    stated = read_directive(reply.response)
    return stated[0] if stated else LEVEL_WORDS.read(final_text(reply))


def reference_examples(pipeline: TrainingPipeline, problems: Sequence[Problem]) -> list[Example]:
    parts, examples = pipeline.options.taught_parts, []
    planned = _plans(pipeline, pipeline.writer(), problems) if "plan" in parts else [(each, "") for each in problems]
    for problem, plan in planned:
        level = pipeline.ratings[problem.problem_id].level if "difficulty" in parts else None
        completion = directive(level, plan) + reference_solution(problem)
        examples.append(pipeline.example(problem, completion, by_writer=bool(plan)))
    return examples


def directive_examples(pipeline: TrainingPipeline, problems: Sequence[Problem]) -> list[Example]:
    """The planner's turn alone, as MeRSL's cold start."""
    return [
        pipeline.example(problem, directive(pipeline.ratings[problem.problem_id].level, plan).strip(), by_writer=True)
        | {"message": pipeline.templates("loop_planner", question=problem.question)}
        for problem, plan in _plans(pipeline, pipeline.writer(), problems)
    ]


def sampled_examples(pipeline: TrainingPipeline, problems: Sequence[Problem]) -> list[Example]:
    """Each problem's first right sample. Outside the baseline, it must be in the metacognitive form."""
    client, kept = pipeline.client(), dict[str, Example]()
    for sample, waiting in pipeline.retries(problems, kept):
        for problem, reply in zip(waiting, client.ask(client.plain(each, sample) for each in waiting), strict=True):
            in_form = pipeline.options.baseline or (read_directive(reply.response) and reply.thinking)
            if in_form and pipeline.is_right(reply):
                kept[problem.problem_id] = pipeline.example(problem, reply.response)
    return [kept[problem.problem_id] for problem in problems if problem.problem_id in kept]


def elicited_examples(pipeline: TrainingPipeline, problems: Sequence[Problem]) -> list[Example]:
    """The metacognitive form from a model that does not know it yet: it rates, plans and solves in three turns."""
    client, kept = pipeline.client(), dict[str, Example]()
    for sample, waiting in pipeline.retries(problems, kept):
        turns = (pipeline.turn(problem, "difficulty", "difficulty", sample) for problem in waiting)
        ratings = client.ask(turns, label_constraint(LEVEL_WORDS))
        levels = {reply.problem_id: _level(reply) for reply in ratings}
        planned = _plans(pipeline, client, [problem for problem in waiting if levels[problem.problem_id]], sample)
        replies = client.ask(pipeline.turn(p, "solver", "follow_plan", sample, plan=plan) for p, plan in planned)
        for (problem, plan), reply in zip(planned, replies, strict=True):
            if not pipeline.is_right(reply):
                continue
            if reply.thinking:
                body = thought(reply.thinking, reply_of(reply))
            else:
                body = thought(reply_of(reply), final_line(pipeline.grader.answer(reply) or ""))
            kept[problem.problem_id] = pipeline.example(problem, directive(levels[problem.problem_id], plan) + body)
    return list(kept.values())
