"""A trained probe at work."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from probekit.api.command import command
from probekit.monitoring.options import MonitorOptions, ScoreOptions
from probekit.solving.options import SolveOptions

if TYPE_CHECKING:
    from probekit.api.types import ModelArg, Names, Needs, PathArg, ProbeArg, TableArg
    from probekit.monitoring.job import Monitor
    from probekit.reporting.summary import Results


@overload
def monitor(*, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def monitor(
    *,
    probe: ProbeArg,
    model: ModelArg,
    prompt: str | None = None,
    prompts: TableArg | None = None,
    samples: int = 1,
    batch_size: int = 1,
    on_event: Callable[[Any], object] | None = None,
    limit: int | None = None,
    question_column: str | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    seed: int | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    system: str | None = None,
    prompt_template: str | None = None,
    thinking: str | None = None,
    priority: str | None = None,
    templates: PathArg | None = None,
    server: str | None = None,
    server_model: str | None = None,
    retries: int = 6,
    timeout: float = 3600.0,
    dry_run: bool = False,
) -> Monitor:
    """Follow generation with a probe.

    With a prompt, iterate over the result: it gives a dict for each token, and then one for the finished trace.
    With a loaded model and no prompt, use it in a `with` block around your own `model.generate`. Either way, its
    `traces` are the finished ones, and `on_event` sees each dict as it is made. A dry run returns its estimate.
    """


@command(MonitorOptions, "monitoring.job:MonitorJob.open")
def monitor(*_: Any, **__: Any) -> Any: ...


@overload
def score(traces: TableArg, *, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def score(
    traces: TableArg,
    *,
    probe: ProbeArg,
    out: PathArg,
    model: ModelArg,
    requests: TableArg | None = None,
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    seed: int = 0,
    tokenizer: Any = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    system: str | None = None,
    prompt_template: str | None = None,
    batch_tokens: int | None = None,
    skip_long: bool = False,
    workers: int | None = None,
    ray_address: str | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_worker: int | None = None,
    dry_run: bool = False,
) -> Path:
    """Add `score`, the probability of being right, to each trace. Returns the new file's path.

    A second call resumes one that was stopped. A dry run returns its estimate.
    """


@command(ScoreOptions, "monitoring.score:ScoreJob.open")
def score(*_: Any, **__: Any) -> Any: ...


@overload
def solve(problems: TableArg, *, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def solve(
    problems: TableArg,
    *,
    out: PathArg,
    model: ModelArg,
    strategy: str = "majority",
    probe: ProbeArg | None = None,
    samples: int = 8,
    batch_size: int | None = None,
    stop: str | None = None,
    risk: float | None = None,
    delta: float = 0.1,
    calibration: TableArg | None = None,
    confidence_measure: str = "lowest",
    confidence_window: int = 2048,
    keep: float = 0.5,
    view: int = 2,
    ig_target: str = "answer",
    ig_steps: int = 32,
    ablations: Names = (),
    trust: float = 0.9,
    grader: str = "auto",
    passes: int = 5,
    failures: int = 10,
    token_budget: int | None = None,
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    seed: int | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    system: str | None = None,
    prompt_template: str | None = None,
    thinking: str | None = None,
    priority: str | None = None,
    templates: PathArg | None = None,
    server: str | None = None,
    server_model: str | None = None,
    retries: int = 6,
    timeout: float = 3600.0,
    dry_run: bool = False,
) -> Results:
    """Answer each problem from several samples or by the reasoning loop, and return the results.

    `out` gets `solutions.jsonl`, `results.json`, `report.html`, `figures/` and `samples/`. A second call reuses
    the samples, so other strategies are cheap to try. A dry run returns its estimate.
    """


@command(SolveOptions, "solving.job:open_solve")
def solve(*_: Any, **__: Any) -> Any: ...
