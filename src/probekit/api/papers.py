"""The papers' tests and training recipes."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from probekit.api.command import command
from probekit.data.options import TemplatesOptions
from probekit.evals.options import EvalOptions
from probekit.training.options import TrainOptions

if TYPE_CHECKING:
    from probekit.api.types import Names, Needs, PathArg, ProbeArg, TableArg
    from probekit.reporting.summary import Results


@overload
def eval(test: str, problems: TableArg, *, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def eval(
    test: str,
    problems: TableArg,
    *,
    model: PathArg | Iterable[PathArg],
    out: PathArg,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    solutions: str = "auto",
    rewrite: str = "rule",
    rival_column: str | None = None,
    loop: bool = False,
    grader: str = "auto",
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    samples: int = 8,
    max_new_tokens: int = 16384,
    temperature: float = 1.0,
    top_p: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    system: str | None = None,
    prompt_template: str | None = None,
    thinking: str | None = None,
    priority: str | None = None,
    templates: PathArg | None = None,
    server: str | None = None,
    server_model: str | None = None,
    retries: int = 6,
    timeout: float = 3600.0,
    judge: PathArg | None = None,
    judge_server: str | None = None,
    judge_server_model: str | None = None,
    difficulty_column: str | None = None,
    difficulty_bounds: Iterable[float] | None = None,
    passes: int = 5,
    failures: int = 10,
    token_budget: int | None = None,
    confidence_window: int | None = None,
    confidence_high: float | None = None,
    confidence_low: float | None = None,
    confidence_change: float | None = None,
    dry_run: bool = False,
) -> Results:
    """Run a test on each model, and return the results.

    `out` gets `replies.jsonl`, `records/`, `results.json`, `report.html` and `figures/`. Earlier tests and models
    in it stay, and replies that it holds are not drawn again. A dry run returns its estimate.
    """


@command(EvalOptions, "evals.job:EvalJob.open")
def eval(*_: Any, **__: Any) -> Any: ...


@overload
def train(recipe: str, problems: TableArg | Iterable[TableArg], *, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def train(
    recipe: str,
    problems: TableArg | Iterable[TableArg],
    *,
    model: PathArg,
    out: PathArg,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    system: str | None = None,
    prompt_template: str | None = None,
    seed: int = 0,
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    grader: str = "auto",
    judge: PathArg | None = None,
    judge_server: str | None = None,
    judge_server_model: str | None = None,
    difficulty_column: str | None = None,
    difficulty_bounds: Iterable[float] | None = None,
    lora: bool = False,
    lora_rank: int = 16,
    max_steps: int | None = None,
    epochs: float | None = None,
    learning_rate: float | None = None,
    step_problems: int | None = None,
    micro_batch: int = 2,
    kl: float | None = None,
    save_every: int = 20,
    samples: int | None = None,
    max_new_tokens: int | None = None,
    temperature: float = 1.0,
    top_p: float | None = None,
    batch_size: int | None = None,
    templates: PathArg | None = None,
    baseline: bool = False,
    parts: Names = ("difficulty", "plan"),
    unrated: str = "easy",
    teacher: PathArg | None = None,
    teacher_server: str | None = None,
    teacher_server_model: str | None = None,
    fork_signal: str = "token-confidence",
    forks: int = 1,
    fork_points: int = 1,
    fork_threshold: float | None = None,
    fork_share: float = 0.5,
    probe: ProbeArg | None = None,
    iterations: int = 4,
    stages: Names = ("cold-start", "plan", "correct"),
    seeds: int = 2,
    reward_model: PathArg | None = None,
    fine_grained: bool = False,
    fine_weight: float = 1.0,
    dry_run: bool = False,
) -> Results:
    """Tune a model by a recipe, save it in `out/model`, and return the results.

    A second call resumes from the last checkpoint, and may raise `max_steps`. A dry run returns its estimate.
    """


@command(TrainOptions, "training.job:TrainJob.open")
def train(*_: Any, **__: Any) -> Any: ...


@command(TemplatesOptions)
def templates(*, out: PathArg) -> Path:
    """Copy each prompt into `out`, unless a file of its name is there, and return the folder."""
    from probekit.data.prompts import copy_templates

    return copy_templates(Path(out))
