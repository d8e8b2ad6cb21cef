"""The recipes that `train` can run. A new one is a function in `recipes.py`, and an entry here.

The settings are the papers' for their Qwen models. These are ours, since the papers give none: the epochs of sft,
meta-star, mersl and adaptive; the samples of meta-star and pam-sft; the KL weight of mersl and adaptive; the problems
in a step of pam-grpo; and the learning rate of adaptive.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class OptimizerConfig:
    learning_rate: float
    step_problems: int  # problems or examples in one optimiser step, over all processes
    epochs: float = 1
    max_steps: int | None = None
    kl: float = 0.0  # in DPO, its beta
    cosine: bool = False  # with a tenth of warm-up and a weight decay of 0.05; otherwise the rate is constant


@dataclass(frozen=True)
class RecipeSettings:
    samples: int
    max_new_tokens: int
    top_p: float = 1.0
    supervised: OptimizerConfig | None = None
    reinforced: OptimizerConfig | None = None  # GRPO or DPO


class Recipe(NamedTuple):
    settings: RecipeSettings
    options: tuple[str, ...]  # that it takes, of those that some recipes refuse
    templates: tuple[str, ...] = ()  # that it can use, so that a change to any other leaves its folders resumable


_SFT = OptimizerConfig(1e-5, 32)
_GRPO = RecipeSettings(16, 16384, reinforced=OptimizerConfig(1e-6, 8, max_steps=1000, kl=0.001))
_PAM_SFT = OptimizerConfig(1e-5, 64, epochs=3, cosine=True)
_PAM_GRPO = OptimizerConfig(2e-6, 128, kl=0.01)
_ROLLOUTS = ("judge", "kl", "engine")
_FORKS = ("fork_signal", "forks", "fork_points", "fork_threshold", "fork_share", "probe", "transfer")
_SCORES = ("baseline", "judge", "kl", "reward_model", "fine_grained", "fine_weight")
_ROLES = ("plan", "loop_planner", "follow_plan", "loop_verifier", "loop_corrector")
_BLOCKS = ("metacognition_writer", "metacognition_cue", "metacognition_reply_cue", "score_answer")
_SCORED = ("thinking_metacognition", "score_answer", "score_metacognition", "score_thinking")

RECIPES = {
    "sft": Recipe(RecipeSettings(1, 8192, supervised=_SFT), ("baseline", "parts", "teacher"), ("plan",)),
    "grpo": Recipe(_GRPO, _ROLLOUTS),
    "fork-grpo": Recipe(_GRPO, (*_ROLLOUTS, *_FORKS)),
    "meta-star": Recipe(
        RecipeSettings(8, 8192, supervised=_SFT),
        ("baseline", "judge", "iterations"),
        ("difficulty", "plan", "follow_plan"),
    ),
    "mersl": Recipe(
        RecipeSettings(8, 2048, supervised=_SFT, reinforced=OptimizerConfig(1e-6, 128, kl=0.001)),
        (*_ROLLOUTS, "teacher", "stages", "seeds"),
        _ROLES,
    ),
    "pam-sft": Recipe(
        RecipeSettings(8, 8192, 0.95, supervised=_PAM_SFT), ("baseline", "teacher", "judge", "reward_model"), _BLOCKS
    ),
    "pam-dpo": Recipe(
        RecipeSettings(8, 8192, 0.95, reinforced=replace(_PAM_SFT, learning_rate=9e-6, epochs=1, kl=0.1)),
        _SCORES,
        _SCORED,
    ),
    "pam-grpo": Recipe(RecipeSettings(8, 3092, 0.95, reinforced=_PAM_GRPO), (*_SCORES, "engine"), _SCORED),
    "adaptive": Recipe(
        RecipeSettings(8, 24576, 0.95, supervised=_PAM_SFT, reinforced=_PAM_GRPO),
        _ROLLOUTS,
        ("adaptive_conciseness", "adaptive_correctness"),
    ),
}
