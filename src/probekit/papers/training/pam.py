"""Paper 2's examples: metacognition blocks, preference pairs, and the labels of adaptive thinking."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from probekit.data.problems import Problem
from probekit.data.thinking import OPEN
from probekit.data.traces import Trace
from probekit.engines.chat import final_text
from probekit.engines.constraints import OutputConstraint, forced
from probekit.models.modes import can_think
from probekit.papers.replies import has_thought
from probekit.papers.training.examples import reference_solution
from probekit.papers.training.formats import Example, TokenRow, block, holds_notes, read_notes, reply_of, thought
from probekit.papers.training.pipeline import TrainingPipeline
from probekit.papers.training.rewards import Reward, adaptive_label
from probekit.papers.training.rollouts import plain_turns

_LABEL_SAMPLES = 4


def guided_examples(pipeline: TrainingPipeline, problems: Sequence[Problem]) -> list[Example]:
    """Responses drawn after each problem's block. Of those that finish, and are right if that is known, the best."""
    baseline, examples = pipeline.options.baseline, []
    if baseline:
        starts, unlearnt = {problem.problem_id: "" for problem in problems}, ""
    else:
        learnt, unlearnt = _cues(pipeline)
        starts = {key: notes + learnt for key, notes in _blocks(pipeline, problems).items()}
    begun = {problem.problem_id: problem for problem in problems if problem.problem_id in starts}
    turns = plain_turns(pipeline.generation, begun.values())
    replies = pipeline.client().ask(replace(turn, start=starts[turn.problem.problem_id] + unlearnt) for turn in turns)
    finished = [(begun[reply.problem_id], reply) for reply in replies if _is_reply(reply, after_notes=not baseline)]
    for key, scored in _scored(pipeline, finished).items():
        reward, reply = max(scored, key=lambda each: (each[0].scored, each[0].value))
        if reward.value or not begun[key].answer:
            examples.append(pipeline.example(begun[key], starts[key] + reply.response, by_writer=not baseline))
    return examples


def _is_reply(reply: Trace, after_notes: bool) -> bool:
    text = final_text(reply) or ""
    return bool(text.strip()) and not (after_notes and holds_notes(text))


def _cues(pipeline: TrainingPipeline) -> tuple[str, str]:
    """What follows a block: the text that is trained on, and the text that only guides the sample."""
    if can_think(pipeline.model.tokenizer):
        return f"{OPEN}\n{pipeline.templates('metacognition_cue')}", ""
    return "", f"\n{pipeline.templates('metacognition_reply_cue')}\n"  # without it, most samples are more notes


def _blocks(pipeline: TrainingPipeline, problems: Sequence[Problem]) -> dict[str, str]:
    """A problem is asked again, up to the number of samples, until its block has all three parts."""
    writer, found = pipeline.writer(), dict[str, str]()
    for sample, waiting in pipeline.retries(problems, found):
        turns = (pipeline.turn(each, "metacognition", "metacognition_writer", sample) for each in waiting)
        for reply in writer.ask(turns, *_NOTE_CONSTRAINTS):
            if notes := _notes(reply):
                found[reply.problem_id] = block(notes)
    return found


def _notes(reply: Trace) -> str | None:
    text = "[Task]" + reply.response.rpartition("[Task]")[2] if forced(reply) else reply.reply or ""
    return None if reply.cut_off else read_notes(text) or read_notes(reply.response)


# If the notes lack any part, all three are written again, one line each.
_NOTE_CONSTRAINTS = [
    OutputConstraint(
        part.lower(), f"[{part}]", lambda reply: not forced(reply) and bool(_notes(reply)), closing="\n", limit=48
    )
    for part in ("Task", "Self", "Strategy")
]


def preference_pairs(pipeline: TrainingPipeline, problems: Sequence[Problem], mode: str | None) -> list[TokenRow]:
    """The token ids of each problem's best and worst sample, unless they tie."""
    drawn = [(problem, reply) for problem, reply in pipeline.sample(problems, mode) if reply.response_token_ids]
    pairs = []

    def ids(reply: Trace) -> list[int]:
        closing = [pipeline.model.checkpoint.end_of_turn] if reply.finish_reason == "stop" else []
        return (reply.response_token_ids or []) + closing

    for scored in _scored(pipeline, drawn).values():
        ranked = sorted((each for each in scored if each[0].scored), key=lambda each: each[0])
        if ranked and ranked[0][0] < ranked[-1][0]:
            (_, worst), (_, best) = ranked[0], ranked[-1]
            pairs.append(
                {"prompt_ids": best.prompt_token_ids or [], "chosen_ids": ids(best), "rejected_ids": ids(worst)}
            )
    return pairs


def _scored(pipeline: TrainingPipeline, drawn: list[tuple[Problem, Trace]]) -> dict[str, list[tuple[Reward, Trace]]]:
    """Each problem's replies, with their rewards."""
    replies, by_problem = [reply for _, reply in drawn], defaultdict(list)
    for reward, reply in zip(pipeline.scorer()([problem for problem, _ in drawn], replies), replies, strict=True):
        by_problem[reply.problem_id].append((reward, reply))
        pipeline.unjudged += bool(reply.answer) and not reward.scored
    return by_problem


def adaptive_examples(pipeline: TrainingPipeline, problems: Sequence[Problem]) -> list[Example]:
    """A simple problem gets one of its right replies. A hard one gets the set's solution, or else a right sample."""
    concise, correct = (block(pipeline.templates(f"adaptive_{label}")) for label in ("conciseness", "correctness"))
    replies, completions = (reply for _, reply in pipeline.sample(problems, "none", _LABEL_SAMPLES)), {}
    for problem in problems:
        samples = [next(replies) for _ in range(_LABEL_SAMPLES)]
        rights = [not has_thought(reply) and pipeline.is_right(reply) for reply in samples]
        if adaptive_label(rights) == "conciseness":
            completions[problem.problem_id] = concise + thought("", reply_of(samples[rights.index(True)]))
        elif problem.solution:
            completions[problem.problem_id] = correct + reference_solution(problem)
    for problem, reply in pipeline.sample([each for each in problems if each.problem_id not in completions], "full"):
        if pipeline.is_right(reply) and reply.thinking:
            completions.setdefault(problem.problem_id, correct + thought(reply.thinking, reply_of(reply)))
    return [pipeline.example(each, completions[each.problem_id]) for each in problems if each.problem_id in completions]
