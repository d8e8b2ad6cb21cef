"""Each recipe's settings. The defaults are the papers'; docs/training.md says which ones they leave open."""

from dataclasses import dataclass, replace
from typing import Any

from probekit.papers.training.options import TrainOptions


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


_SFT = OptimizerConfig(1e-5, 32)
_GRPO = RecipeSettings(16, 16384, reinforced=OptimizerConfig(1e-6, 8, max_steps=1000, kl=0.001))
_PAM_SFT = OptimizerConfig(1e-5, 64, epochs=3, cosine=True)
_PAM_GRPO = OptimizerConfig(2e-6, 128, kl=0.01)

DEFAULTS = {
    "sft": RecipeSettings(1, 8192, supervised=_SFT),
    "grpo": _GRPO,
    "fork-grpo": _GRPO,
    "meta-star": RecipeSettings(8, 8192, supervised=_SFT),
    "mersl": RecipeSettings(8, 2048, supervised=_SFT, reinforced=OptimizerConfig(1e-6, 128, kl=0.001)),
    "pam-sft": RecipeSettings(8, 8192, 0.95, supervised=_PAM_SFT),
    "pam-dpo": RecipeSettings(8, 8192, 0.95, reinforced=replace(_PAM_SFT, learning_rate=9e-6, epochs=1, kl=0.1)),
    "pam-grpo": RecipeSettings(8, 3092, 0.95, reinforced=_PAM_GRPO),
    "adaptive": RecipeSettings(8, 24576, 0.95, supervised=_PAM_SFT, reinforced=_PAM_GRPO),
}


def recipe_settings(options: TrainOptions) -> RecipeSettings:
    def given(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(options, name)) is not None}

    def changed(stage: OptimizerConfig | None) -> OptimizerConfig | None:
        values = given("learning_rate", "step_problems", "epochs", "max_steps", "kl")
        values = {"max_steps": None, **values} if options.epochs else values
        return stage and replace(stage, **values)

    usual = replace(DEFAULTS[options.recipe], **given("samples", "max_new_tokens", "top_p"))
    return replace(usual, supervised=changed(usual.supervised), reinforced=changed(usual.reinforced))
