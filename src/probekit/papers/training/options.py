"""The options of `train`."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from probekit.core.errors import ProbekitError, missing_extra
from probekit.core.options import Options, flag, option, same_as, seed_option
from probekit.data.grading.options import GraderOptions, JudgeOptions
from probekit.data.memory import MemoryTable
from probekit.data.options import SET, PromptOptions, SetOptions
from probekit.engines.options import ThinkingOptions
from probekit.inference.monitoring.options import transfer_option
from probekit.models.options import ModelOptions
from probekit.papers.ratings import LEVELS, RatingOptions
from probekit.papers.training.registry import RECIPES, OptimizerConfig, RecipeSettings

FORK_SIGNALS = ("token-confidence", "sentence-confidence", "sentence-entropy", "random", "probe")
_PAPERS = "; by default the paper's"
_PARTS, _STAGES = ("difficulty", "plan"), ("cold-start", "plan", "correct")


class TrainOptions(Options):
    """Tune a model by one of the papers' recipes."""

    # The order of these is part of the digest by which a folder is resumed.
    recipe: str = option(
        "what to train. sft teaches rating and planning, from worked solutions. grpo rewards right answers, and "
        "fork-grpo adds rollouts where the model is unsure. meta-star tunes on its own right samples, mersl trains "
        "the loop's roles, and adaptive teaches it to think only when needed. pam-sft teaches it to state its "
        "priority, and pam-dpo and pam-grpo go on from there",
        choices=tuple(RECIPES),
        positional=True,
    )
    problems: tuple[str | MemoryTable, ...] = option(f"the sets to train on: each is {SET}", positional=True)
    loading: ModelOptions
    prompting: PromptOptions
    seed: int = seed_option()
    sets: SetOptions
    grading: GraderOptions
    judging: JudgeOptions
    ratings: RatingOptions
    out: Path = option("the folder for data, checkpoints, logs and the model")
    lora: bool = option("tune a LoRA adapter, and merge it in at the end", False)
    lora_rank: int = option("with --lora, the adapter's rank", 16, least=1)
    max_steps: int | None = option("optimiser steps in each stage, in place of --epochs", None, least=1)
    epochs: float | None = option(f"passes over the data in each stage{_PAPERS}", None, least=0.001)
    learning_rate: float | None = option(
        "the learning rate of every stage; by default the paper's. LoRA usually wants about ten times that",
        None,
        least=1e-12,
    )
    step_problems: int | None = option(f"problems in one step, over all processes{_PAPERS}", None, least=1)
    micro_batch: int = option("the most sequences in one backward pass", 2, least=1)
    kl: float | None = option(f"the weight of GRPO's KL term, or DPO's beta{_PAPERS}", None, least=0)
    save_every: int = option("steps between checkpoints", 20, least=1)
    samples: int | None = option(f"responses for each problem{_PAPERS}", None, least=1)
    max_new_tokens: int | None = option(f"the longest response{_PAPERS}", None, least=1)
    temperature: float = option("the temperature of all sampling", 1.0, least=0.01)
    top_p: float | None = option(
        f"sample from the likeliest tokens that reach this probability{_PAPERS}", None, share=True
    )
    batch_size: int | None = option(
        "responses sampled at once while building data; by default as many as fit", None, least=1
    )
    templates: Path | None = same_as(ThinkingOptions, "templates")
    baseline: bool = option("the same recipe without metacognition; for meta-star, plain STaR", False)
    parts: tuple[str, ...] = option("for sft, what each example has before its thinking", _PARTS, choices=_PARTS)
    unrated: str = option("the difficulty of problems that have no rating", "easy", choices=LEVELS)
    teacher: str | None = option(
        "the model that writes the plans or metacognition blocks to learn from; by default the model itself", None
    )
    teacher_server: str | None = option(
        "an OpenAI-style server that runs the teacher; its key comes from PROBEKIT_TEACHER_API_KEY", None
    )
    teacher_server_model: str | None = option("the teacher's name on its server, if that is not --teacher", None)
    teacher_thinking: str | None = option(
        "whether the teacher thinks first, within --max-new-tokens; by default its chat template decides",
        None,
        choices=("full", "none"),
    )
    judge_thinking: str | None = option("the same for the judge's scores from 1 to 5", None, choices=("full", "none"))
    fork_signal: str = option(
        "for fork-grpo, where a rollout is forked: at a token or a sentence of low confidence, a sentence of high "
        "entropy, any token, or a fall in the running score of --probe",
        "token-confidence",
        choices=FORK_SIGNALS,
    )
    forks: int = option("for fork-grpo, new rollouts from each place that is forked", 1, least=1)
    fork_points: int = option(
        "for fork-grpo, the most places that are forked in one rollout; the most doubtful are taken", 1, least=1
    )
    fork_threshold: float | None = option(
        "for fork-grpo, fork at this confidence or less, or at this entropy or fall in score or more; by default "
        "--fork-share sets it at each step",
        None,
    )
    fork_share: float = option(
        "for fork-grpo with no --fork-threshold, the share of a step's rollouts that are forked", 0.5, share=True
    )
    probe: Path | Any | None = option("a probe of the starting model, for --fork-signal probe", None)
    transfer: bool = transfer_option()
    iterations: int = option("for meta-star, the rounds of sampling and tuning", 4, least=1)
    stages: tuple[str, ...] = option(
        "for mersl, what is trained: the form of a plan (cold-start), the planner and solver (plan), and the solver, "
        "verifier and corrector (correct)",
        _STAGES,
        choices=_STAGES,
    )
    seeds: int = option(
        "for mersl's stage correct, how many solutions go on to the verifier, and how many of its reports to the "
        "corrector",
        2,
        least=1,
    )
    reward_model: str | None = option(
        "for the pam recipes, a sequence classifier with one output, which scores replies that have no reference; "
        "without it, --judge does",
        None,
    )
    fine_grained: bool = option(
        "for pam-dpo and pam-grpo, add the judge's scores of the metacognition block and of the thinking to the reward",
        False,
    )
    fine_weight: float = option("the most that --fine-grained adds to a reward", 1.0, least=0.001)
    engine: str = option(
        "what draws GRPO's rollouts: our own sampler, or vLLM through TRL", "local", choices=("local", "vllm")
    )

    @property
    def taught_parts(self) -> tuple[str, ...]:
        return self.parts if self.recipe == "sft" and not self.baseline else ()

    @property
    def grades(self) -> bool:
        return self.recipe != "sft"

    @property
    def settings(self) -> RecipeSettings:
        """The recipe's, but for those that were given."""

        def given(*names: str) -> dict[str, Any]:
            return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

        def changed(stage: OptimizerConfig | None) -> OptimizerConfig | None:
            values = given("learning_rate", "step_problems", "epochs", "max_steps", "kl")
            if self.epochs:
                values["max_steps"] = None
            return stage and replace(stage, **values)

        usual = replace(RECIPES[self.recipe].settings, **given("samples", "max_new_tokens", "top_p"))
        return replace(usual, supervised=changed(usual.supervised), reinforced=changed(usual.reinforced))

    def check(self) -> None:
        given = self.keywords()
        for name, item in self.flat_fields().items():
            takers = [each for each, recipe in RECIPES.items() if name in recipe.options]
            if takers and self.recipe not in takers and given[name] != item.default:
                raise ProbekitError(f"{flag(item)} is for {', '.join(takers)}. Leave it out of {self.recipe}.")
        if (self.fork_signal == "probe") != bool(self.probe):
            raise ProbekitError("--fork-signal probe and --probe go together.")
        if self.fine_grained and (not self.judging.judge or self.baseline):
            raise ProbekitError("--fine-grained needs --judge, and no --baseline.")
        if self.teacher_server and not self.teacher:
            raise ProbekitError("--teacher-server needs --teacher.")
        if (self.teacher_thinking and not self.teacher) or (self.judge_thinking and not self.judging.judge):
            raise ProbekitError("--teacher-thinking needs --teacher, and --judge-thinking needs --judge.")
        if self.settings.reinforced and self.samples == 1:
            raise ProbekitError(f"{self.recipe} compares samples, so --samples must be at least 2.")
        if self.recipe == "pam-dpo" and self.kl == 0:
            raise ProbekitError("DPO's beta must be above 0. Raise --kl.")
        if self.max_steps and self.epochs:
            raise ProbekitError("Give --max-steps or --epochs, and not both.")
        if self.loading.is_loaded:
            raise ProbekitError("Training loads the model itself. Save it, and give its folder.")
        if self.loading.dtype == "float16":
            raise ProbekitError("Training in float16 is not supported. Use --dtype bfloat16 or float32.")
        if ":" in self.loading.device:
            raise ProbekitError("Choose the GPUs with CUDA_VISIBLE_DEVICES or `accelerate launch`, and not --device.")
        if not all(map(find_spec, ("trl", "peft", "datasets"))):
            raise missing_extra("Training", "train")
        if self.engine == "vllm" and not find_spec("vllm"):
            raise ProbekitError("TRL runs vLLM in the process that trains. Install it here: pip install 'trl[vllm]'.")
