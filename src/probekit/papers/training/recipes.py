"""The recipes, each as a few stages. A function has its recipe's name."""

from functools import partial

from probekit.data.thinking import BLOCK
from probekit.models.modes import can_think
from probekit.papers.training.examples import (
    directive_examples,
    elicited_examples,
    reference_examples,
    sampled_examples,
)
from probekit.papers.training.forks import ForkRule
from probekit.papers.training.mersl import Mersl
from probekit.papers.training.pam import adaptive_examples, guided_examples, preference_pairs
from probekit.papers.training.pipeline import TrainingPipeline
from probekit.papers.training.rollouts import RolloutFn, adaptive_score, outcome_rollouts

_NO_PLAN = "their plan was empty, or gave the answer away"


def sft(pipeline: TrainingPipeline) -> None:
    pipeline.supervise("sft", reference_examples, _NO_PLAN, "think")


def grpo(pipeline: TrainingPipeline) -> None:
    pipeline.reinforce("grpo", outcome_rollouts(pipeline.scorer()))


def fork_grpo(pipeline: TrainingPipeline) -> None:
    given, probe = pipeline.options, pipeline.probe
    fork_rule = ForkRule(
        given.fork_signal, given.forks, given.fork_points, given.fork_threshold, given.fork_share, probe
    )
    pipeline.reinforce("fork-grpo", outcome_rollouts(pipeline.scorer(), fork_rule))


def meta_star(pipeline: TrainingPipeline) -> None:
    """As in STaR, each round samples from the last one's model, and tunes the first model afresh."""
    first, baseline = pipeline.start, pipeline.options.baseline
    tags = () if baseline else ("think",)
    why = "no sample was finished and right" + ("" if baseline else ", with a rating and a plan that could be read")
    pipeline.supervise("round-1", sampled_examples if baseline else elicited_examples, why, *tags)
    for number in range(2, pipeline.options.iterations + 1):
        if not pipeline.build(f"round-{number}", sampled_examples):
            pipeline.note(f"Round {number} had no example, since {why}. The model is that of round {number - 1}.")
            return
        pipeline.supervise(f"round-{number}", sampled_examples, why, *tags, start=first)


def mersl(pipeline: TrainingPipeline) -> None:
    roles, seeds = Mersl(pipeline), pipeline.options.seeds
    if "cold-start" in pipeline.options.stages:
        pipeline.supervise("cold-start", directive_examples, _NO_PLAN, "difficulty")
    if "plan" in pipeline.options.stages:
        pipeline.reinforce("plan", RolloutFn(roles.plan, steps_per_batch=2))
    if "correct" in pipeline.options.stages:
        pipeline.reinforce("correct", RolloutFn(roles.correct, per_sample=1 + seeds + seeds**2))


def pam_sft(pipeline: TrainingPipeline) -> None:
    why = "no sample was finished and right"
    if pipeline.options.baseline:
        pipeline.supervise("pam-sft", guided_examples, why)
    else:
        tags = (BLOCK, "think") if can_think(pipeline.model.tokenizer) else (BLOCK,)
        pipeline.supervise("pam-sft", guided_examples, f"no block had its three parts, or {why}", *tags)


def pam_dpo(pipeline: TrainingPipeline) -> None:
    pipeline.prefer("pam-dpo", partial(preference_pairs, mode=_pam_mode(pipeline)))


def pam_grpo(pipeline: TrainingPipeline) -> None:
    pipeline.reinforce("pam-grpo", outcome_rollouts(pipeline.scorer()), _pam_mode(pipeline))


def _pam_mode(pipeline: TrainingPipeline) -> str | None:
    if pipeline.options.baseline or f"<{BLOCK}>" in str(pipeline.model.tokenizer.chat_template):
        return None
    pipeline.note(
        "The model has not been through pam-sft, so it is prompted for its block, as by --thinking metacognition."
    )
    return "metacognition"


def adaptive(pipeline: TrainingPipeline) -> None:
    why = "they are hard, and have neither a worked solution nor a right sample with thinking"
    pipeline.supervise("cold-start", adaptive_examples, why, BLOCK, "think")
    pipeline.reinforce("adaptive", outcome_rollouts(adaptive_score(pipeline.grader)))
