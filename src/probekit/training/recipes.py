"""The recipes, each as a few stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from probekit.data.thinking import BLOCK
from probekit.generation.modes import can_think
from probekit.training.examples import directive_examples, elicited_examples, own_examples, reference_examples
from probekit.training.forks import Forking
from probekit.training.mersl import Mersl
from probekit.training.pam import adaptive_examples, guided_examples, preference_pairs
from probekit.training.pipeline import TrainingPipeline
from probekit.training.rollouts import adaptive_score, outcome_rollouts

_NO_PLAN = "their plan was empty, or gave the answer away"


@dataclass(frozen=True)
class RecipeConfig:
    """The options that only some recipes take."""

    baseline: bool
    parts: Sequence[str]
    forking: Forking
    iterations: int
    seeds: int
    stages: Sequence[str]


def sft(pipeline: TrainingPipeline, config: RecipeConfig) -> None:
    build = partial(reference_examples, pipeline, () if config.baseline else config.parts)
    pipeline.supervise("sft", pipeline.examples("sft", build), _NO_PLAN, "think")


def grpo(pipeline: TrainingPipeline, config: RecipeConfig) -> None:
    pipeline.reinforce("grpo", outcome_rollouts(pipeline.generation.samples, pipeline.scorer()))


def fork_grpo(pipeline: TrainingPipeline, config: RecipeConfig) -> None:
    pipeline.reinforce("fork-grpo", outcome_rollouts(pipeline.generation.samples, pipeline.scorer(), config.forking))


def meta_star(pipeline: TrainingPipeline, config: RecipeConfig) -> None:
    """As in STaR, each round samples from the last one's model, and tunes the first model afresh."""
    first, tags = pipeline.start, () if config.baseline else ("think",)
    own, elicited = partial(own_examples, pipeline, not config.baseline), partial(elicited_examples, pipeline)
    why = "no sample was right" + ("" if config.baseline else ", with a rating and a plan that could be read")
    for iteration in range(1, config.iterations + 1):
        build = own if config.baseline or pipeline.stages else elicited
        if not (examples := pipeline.examples(f"round-{iteration}", build)) and pipeline.stages:
            pipeline.note(f"Round {iteration} had no example, since {why}. The model is that of round {iteration - 1}.")
            return
        pipeline.supervise(f"round-{iteration}", examples, why, *tags, start=first)


def mersl(pipeline: TrainingPipeline, config: RecipeConfig) -> None:
    build = partial(directive_examples, pipeline)
    roles = Mersl(pipeline.templates, pipeline.ratings, pipeline.grader, pipeline.generation.samples, config.seeds)
    if "cold-start" in config.stages:
        pipeline.supervise("cold-start", pipeline.examples("cold-start", build), _NO_PLAN, "difficulty")
    if "plan" in config.stages:
        pipeline.reinforce("plan", roles.first_stage())
    if "correct" in config.stages:
        pipeline.reinforce("correct", roles.second_stage())


def pam_sft(pipeline: TrainingPipeline, config: RecipeConfig) -> None:
    build = partial(guided_examples, pipeline, config.baseline)
    why = "no block had its three parts, or " * (not config.baseline) + "no sample was finished and right"
    tags = () if config.baseline else (BLOCK, "think") if can_think(pipeline.model.tokenizer) else (BLOCK,)
    pipeline.supervise("pam-sft", pipeline.examples("pam-sft", build), why, *tags)


def pam_dpo(pipeline: TrainingPipeline, config: RecipeConfig) -> None:
    build = partial(preference_pairs, pipeline, _pam_mode(pipeline, config))
    pipeline.prefer("pam-dpo", pipeline.build("pam-dpo", build))


def pam_grpo(pipeline: TrainingPipeline, config: RecipeConfig) -> None:
    rollouts = outcome_rollouts(pipeline.generation.samples, pipeline.scorer())
    pipeline.reinforce("pam-grpo", rollouts, _pam_mode(pipeline, config))


def _pam_mode(pipeline: TrainingPipeline, config: RecipeConfig) -> str | None:
    if config.baseline or f"<{BLOCK}>" in str(pipeline.model.tokenizer.chat_template):
        return None
    pipeline.note(
        "The model has not been through pam-sft, so it is prompted for its block, as by --thinking metacognition."
    )
    return "metacognition"


def adaptive(pipeline: TrainingPipeline, config: RecipeConfig) -> None:
    build = partial(adaptive_examples, pipeline)
    why = "they are hard, and have neither a worked solution nor a right sample with thinking"
    pipeline.supervise("cold-start", pipeline.examples("cold-start", build), why, BLOCK, "think")
    pipeline.reinforce("adaptive", outcome_rollouts(pipeline.generation.samples, adaptive_score(pipeline.grader)))


RECIPES: dict[str, Callable[[TrainingPipeline, RecipeConfig], None]] = {
    recipe.__name__.replace("_", "-"): recipe
    for recipe in (sft, grpo, fork_grpo, meta_star, mersl, pam_sft, pam_dpo, pam_grpo, adaptive)
}
