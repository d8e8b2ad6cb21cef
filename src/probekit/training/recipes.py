"""The recipes, each as a few stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from probekit.data.problems import Problem
from probekit.data.thinking import BLOCK
from probekit.generation.modes import can_think
from probekit.training.course import Course
from probekit.training.examples import Example, directive_examples, elicited_examples, own_examples, reference_examples
from probekit.training.forks import Forking
from probekit.training.games import adaptive_score, outcome_game
from probekit.training.mersl import Mersl
from probekit.training.pam import adaptive_examples, guided_examples, preference_pairs

_NO_PLAN = "their plan was empty, or gave the answer away"


@dataclass(frozen=True)
class Choices:
    """The options that only some recipes take."""

    baseline: bool
    parts: Sequence[str]
    forking: Forking
    iterations: int
    seeds: int
    stages: Sequence[str]


def sft(course: Course, choices: Choices) -> None:
    def build(problems: Sequence[Problem]) -> list[Example]:
        parts = () if choices.baseline else choices.parts
        return reference_examples(problems, course.speaker(), course.teacher(), course.templates, course.ratings, parts)

    course.supervise("sft", course.examples("sft", build), _NO_PLAN, "think")


def grpo(course: Course, choices: Choices) -> None:
    course.reinforce("grpo", outcome_game(course.asking.samples, course.scorer()))


def fork_grpo(course: Course, choices: Choices) -> None:
    course.reinforce("fork-grpo", outcome_game(course.asking.samples, course.scorer(), choices.forking))


def meta_star(course: Course, choices: Choices) -> None:
    """As in STaR, each round samples from the last one's model, and tunes the first model afresh."""
    first, tags = course.start, () if choices.baseline else ("think",)

    def build(problems: Sequence[Problem]) -> list[Example]:
        if choices.baseline or course.stages:
            return own_examples(problems, course.speaker(), course.grader, with_directive=not choices.baseline)
        return elicited_examples(problems, course.speaker(), course.templates, course.grader)

    why = "no sample was right" + ("" if choices.baseline else ", with a rating and a plan that could be read")
    for iteration in range(1, choices.iterations + 1):
        if not (examples := course.examples(f"round-{iteration}", build)) and course.stages:
            course.note(f"Round {iteration} had no example, since {why}. The model is that of round {iteration - 1}.")
            return
        course.supervise(f"round-{iteration}", examples, why, *tags, start=first)


def mersl(course: Course, choices: Choices) -> None:
    def build(problems: Sequence[Problem]) -> list[Example]:
        return directive_examples(problems, course.speaker(), course.teacher(), course.templates, course.ratings)

    roles = Mersl(course.templates, course.ratings, course.grader, course.asking.samples, choices.seeds)
    if "cold-start" in choices.stages:
        course.supervise("cold-start", course.examples("cold-start", build), _NO_PLAN, "difficulty")
    if "plan" in choices.stages:
        course.reinforce("plan", roles.first_stage())
    if "correct" in choices.stages:
        course.reinforce("correct", roles.second_stage())


def pam_sft(course: Course, choices: Choices) -> None:
    def build(problems: Sequence[Problem]) -> list[Example]:
        return guided_examples(problems, course.speaker(), course.teacher(), course.scorer(), choices.baseline)

    why = "no block had its three parts, or " * (not choices.baseline) + "no sample was finished and right"
    tags = () if choices.baseline else (BLOCK, "think") if can_think(course.model.tokenizer) else (BLOCK,)
    course.supervise("pam-sft", course.examples("pam-sft", build), why, *tags)


def pam_dpo(course: Course, choices: Choices) -> None:
    mode = _pam_mode(course, choices)
    course.prefer(
        "pam-dpo", course.build("pam-dpo", lambda batch: preference_pairs(batch, course.speaker(mode), course.scorer()))
    )


def pam_grpo(course: Course, choices: Choices) -> None:
    course.reinforce("pam-grpo", outcome_game(course.asking.samples, course.scorer()), _pam_mode(course, choices))


def _pam_mode(course: Course, choices: Choices) -> str | None:
    if choices.baseline or f"<{BLOCK}>" in str(course.model.tokenizer.chat_template):
        return None
    course.note(
        "The model has not been through pam-sft, so it is prompted for its block, as by --thinking metacognition."
    )
    return "metacognition"


def adaptive(course: Course, choices: Choices) -> None:
    def build(problems: Sequence[Problem]) -> list[Example]:
        return adaptive_examples(
            problems, course.speaker("none"), course.speaker("full"), course.templates, course.grader
        )

    why = "they are hard, and have neither a worked solution nor a right sample with thinking"
    course.supervise("cold-start", course.examples("cold-start", build), why, BLOCK, "think")
    course.reinforce("adaptive", outcome_game(course.asking.samples, adaptive_score(course.grader)))


RECIPES: dict[str, Callable[[Course, Choices], None]] = {
    recipe.__name__.replace("_", "-"): recipe
    for recipe in (sft, grpo, fork_grpo, meta_star, mersl, pam_sft, pam_dpo, pam_grpo, adaptive)
}
