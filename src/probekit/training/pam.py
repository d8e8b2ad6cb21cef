"""Paper 2's examples: metacognition blocks, preference pairs, and the labels of adaptive thinking."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.thinking import OPEN
from probekit.data.traces import Trace
from probekit.generation.chat import CachedChatClient, Turn, final_text, plain_turn
from probekit.generation.modes import can_think
from probekit.grading.grader import is_right
from probekit.training.examples import reference_solution
from probekit.training.formats import Example, block, read_notes, thought
from probekit.training.pipeline import TrainingPipeline
from probekit.training.rewards import adaptive_label
from probekit.training.scoring import Scorer

_LABEL_SAMPLES = 4
_Scored = list[tuple[float | None, Turn, Trace]]


def guided_examples(pipeline: TrainingPipeline, baseline: bool, problems: Sequence[Problem]) -> list[Example]:
    """Responses drawn after each problem's block. Of those that finish, and are right if that is known, the best."""
    client, teacher, scorer, templates = pipeline.client(), pipeline.teacher(), pipeline.scorer(), pipeline.templates
    cue = f"{OPEN}\n{templates('metacognition_cue')}" if can_think(client.checkpoint.tokenizer) else ""
    notes = {} if baseline else _notes(problems, teacher or client, templates)
    turns = [
        replace(turn, start="" if baseline else block(notes[turn.problem.problem_id]) + cue)
        for turn in _turns([p for p in problems if baseline or p.problem_id in notes], client)
    ]
    examples = []
    for problem_id, scored in _scored(turns, client, replace(scorer, fine_weight=0), only_finished=True).items():
        reward, turn, reply = max(scored, key=lambda each: -float("inf") if each[0] is None else each[0])
        if reward or not turn.problem.answer:
            writer = teacher.name if teacher and not baseline else None
            examples.append(Example(problem_id, turn.message, turn.start + reply.response, labelled_by=writer))
    return examples


def _notes(problems: Sequence[Problem], writer: CachedChatClient, templates: Templates) -> dict[str, str]:
    """A problem is asked again, up to the number of samples, until its block has all three parts."""
    found: dict[str, str] = {}
    for sample in range(writer.generation.samples):
        waiting = [problem for problem in problems if problem.problem_id not in found]
        turns = [
            Turn(p, "metacognition", templates("metacognition_writer", question=p.question), sample) for p in waiting
        ]
        for reply in writer.ask(turns):
            if not reply.cut_off and (notes := read_notes(reply.reply or "") or read_notes(reply.response)):
                found[reply.problem_id] = notes
    return found


def preference_pairs(
    pipeline: TrainingPipeline, mode: str | None, problems: Sequence[Problem]
) -> list[dict[str, list[int]]]:
    """The token ids of each problem's best and worst sample, unless they tie."""
    client, pairs = pipeline.client(mode), []
    for scored in _scored(_turns(problems, client), client, pipeline.scorer(), only_finished=False).values():
        ranked = sorted(
            ((reward, reply) for reward, _, reply in scored if reward is not None), key=lambda each: each[0]
        )
        if ranked and ranked[0][0] < ranked[-1][0]:
            (_, worst), (_, best) = ranked[0], ranked[-1]
            chosen, rejected = (
                [*(each.response_token_ids or ()), *[client.checkpoint.end_of_turn] * (each.finish_reason == "stop")]
                for each in (best, worst)
            )
            pairs.append({"prompt_ids": best.prompt_token_ids or [], "chosen_ids": chosen, "rejected_ids": rejected})
    return pairs


def _turns(problems: Sequence[Problem], client: CachedChatClient) -> list[Turn]:
    samples = range(client.generation.samples)
    return [
        plain_turn(client.generation, problem, sample, not problem.answer) for problem in problems for sample in samples
    ]


def _scored(turns: Sequence[Turn], client: CachedChatClient, scorer: Scorer, only_finished: bool) -> dict[str, _Scored]:
    drawn = [
        (turn, reply)
        for turn, reply in zip(turns, client.ask(turns), strict=True)
        if ((final_text(reply) or "").strip() if only_finished else reply.response_token_ids)
    ]
    rewards = scorer([turn.problem for turn, _ in drawn], [reply for _, reply in drawn])
    by_problem: dict[str, _Scored] = defaultdict(list)
    for reward, (turn, reply) in zip(rewards, drawn, strict=True):
        by_problem[reply.problem_id].append((reward, turn, reply))
    return by_problem


def adaptive_examples(pipeline: TrainingPipeline, problems: Sequence[Problem]) -> list[Example]:
    """A simple problem gets one of its right replies. A hard one gets the set's solution, or else a right sample."""
    unthinking, thinking, grader = pipeline.client("none"), pipeline.client("full"), pipeline.grader
    turns = [unthinking.plain(problem, sample) for problem in problems for sample in range(_LABEL_SAMPLES)]
    replies, bodies, unsolved = iter(unthinking.ask(turns)), {}, []
    for problem in problems:
        own = [next(replies) for _ in range(_LABEL_SAMPLES)]
        rights = [bool(is_right(problem, reply, grader)) for reply in own]
        if adaptive_label(rights) == "conciseness":
            bodies[problem.problem_id] = "conciseness", thought("", (own[rights.index(True)].reply or "").strip())
        elif problem.solution:
            bodies[problem.problem_id] = "correctness", reference_solution(problem)
        else:
            unsolved.append(problem)
    turns = _turns(unsolved, thinking)
    for turn, reply in zip(turns, thinking.ask(turns), strict=True):
        if is_right(turn.problem, reply, grader) and reply.thinking:
            bodies.setdefault(reply.problem_id, ("correctness", thought(reply.thinking, (reply.reply or "").strip())))
    notes = {label: pipeline.templates(f"adaptive_{label}") for label in ("conciseness", "correctness")}
    return [
        Example(problem.problem_id, thinking.plain(problem).message, block(notes[label]) + body)
        for problem in problems
        if problem.problem_id in bodies
        for label, body in [bodies[problem.problem_id]]
    ]
