"""From problems to a probe and its report."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from probekit.analysis.options import CompareOptions
from probekit.api.command import command
from probekit.core.vocabulary import DEFAULT_POOLS, DEFAULT_SIGNALS
from probekit.extraction.options import ExtractOptions
from probekit.generation.options import GenerateOptions
from probekit.grading.options import GradeOptions
from probekit.pipeline.options import DemoOptions, ProbeOptions, RunOptions
from probekit.reporting.options import ReportOptions

if TYPE_CHECKING:
    from probekit.api.types import LabelsArg, Layers, ModelArg, Names, Needs, PathArg, StoreArg, TableArg
    from probekit.reporting.summary import Results
    from probekit.store.reader import Store


@command(DemoOptions, "pipeline.run:open_demo")
def demo(*, out: PathArg = Path("runs/demo")) -> Results:
    """Run every stage on SmolLM2-135M-Instruct and easy built-in problems, and return the results."""


@overload
def run(*, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def run(
    *,
    train: TableArg | Iterable[TableArg],
    out: PathArg,
    model: ModelArg,
    test: TableArg | Iterable[TableArg] = (),
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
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
    workers: int | None = None,
    ray_address: str | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_worker: int | None = None,
    grader: str = "auto",
    signals: Names = DEFAULT_SIGNALS,
    layers: Layers | None = None,
    pool: Names = DEFAULT_POOLS,
    first_tokens: int = 16,
    attention_rows: bool = False,
    ig_target: str = "first",
    ig_steps: int = 32,
    backend: str | None = None,
    batch_tokens: int | None = None,
    skip_long: bool = False,
    select: str = "auto",
    cut_off: str = "exclude",
    labels: LabelsArg | None = None,
    label_column: str | None = None,
    positive: Names | None = None,
    classifier: Any = None,
    confidence_window: int | None = None,
    confidence_high: float | None = None,
    confidence_low: float | None = None,
    confidence_change: float | None = None,
    dry_run: bool = False,
) -> Results:
    """Generate, grade and extract each set, then probe and report. Returns the results.

    `out` gets `traces/`, `graded/` and `activations/`, and all that `probe` and `report` write. Running it again
    resumes it. A dry run returns its estimate.
    """


@command(RunOptions, "pipeline.run:RunJob.open")
def run(*_: Any, **__: Any) -> Any: ...


@overload
def generate(problems: TableArg, *, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def generate(
    problems: TableArg,
    *,
    out: PathArg,
    model: ModelArg,
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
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
    workers: int | None = None,
    ray_address: str | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_worker: int | None = None,
    shard: str | None = None,
    dry_run: bool = False,
) -> Path:
    """Sample responses to a set of problems into a JSONL file, and return its path.

    Running it again resumes it, or adds samples and problems. A dry run returns its estimate.
    """


@command(GenerateOptions, "generation.job:GenerationJob.open")
def generate(*_: Any, **__: Any) -> Any: ...


@command(GradeOptions, "grading.job:GradeJob.open")
def grade(
    traces: TableArg,
    *,
    out: PathArg,
    requests: TableArg | None = None,
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    seed: int = 0,
    grader: str = "auto",
) -> Path:
    """Set each trace's `correct` to true, false, or null with a reason. Returns the new file's path."""


@overload
def extract(traces: TableArg, *, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def extract(
    traces: TableArg,
    *,
    model: ModelArg,
    requests: TableArg | None = None,
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    seed: int = 0,
    out: StoreArg | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    system: str | None = None,
    prompt_template: str | None = None,
    signals: Names = DEFAULT_SIGNALS,
    layers: Layers | None = None,
    pool: Names = DEFAULT_POOLS,
    first_tokens: int = 16,
    attention_rows: bool = False,
    ig_target: str = "first",
    ig_steps: int = 32,
    backend: str | None = None,
    batch_tokens: int | None = None,
    skip_long: bool = False,
    workers: int | None = None,
    ray_address: str | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_worker: int | None = None,
    shard: str | None = None,
    dry_run: bool = False,
) -> Store:
    """Replay traces through a model, add its signals to a Zarr store, and return the store.

    Running it again resumes it, mends damage, or adds traces, signals, layers and pools. A dry run returns its
    estimate.
    """


@command(ExtractOptions, "extraction.job:ExtractionJob.open")
def extract(*_: Any, **__: Any) -> Any: ...


@overload
def probe(stores: StoreArg | Iterable[StoreArg], *, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def probe(
    stores: StoreArg | Iterable[StoreArg],
    *,
    out: PathArg,
    test: StoreArg | Iterable[StoreArg] = (),
    signals: Names | None = None,
    layers: Layers | None = None,
    pool: Names | None = None,
    transfer: bool = False,
    select: str = "auto",
    cut_off: str = "exclude",
    labels: LabelsArg | None = None,
    label_column: str | None = None,
    positive: Names | None = None,
    classifier: Any = None,
    seed: int = 0,
    device: str = "auto",
    confidence_window: int | None = None,
    confidence_high: float | None = None,
    confidence_low: float | None = None,
    confidence_change: float | None = None,
    dry_run: bool = False,
) -> Results:
    """Train a probe on each signal, layer and pool, choose one, and test it against the baselines.

    Writes `results.json`, `probe/` and `live-probe/` in `out`, and returns the results. A dry run returns its estimate.
    """


@command(ProbeOptions, "pipeline.probe:ProbeJob.open")
def probe(*_: Any, **__: Any) -> Any: ...


@command(ReportOptions)
def report(folder: PathArg) -> Path:
    """Write `report.html` and `figures/` from a folder's result files alone, and return the page's path."""
    from probekit.reporting.report import write_report

    return write_report(Path(folder))


@command(CompareOptions, "analysis.comparison:CompareJob.open")
def compare(folders: PathArg | Iterable[PathArg], *, out: PathArg, seed: int = 0) -> Results:
    """Give paired differences in AUC, by layer, between the first run and each of the others.

    Writes `results.json`, `report.html` and `figures/` in `out`, and returns the results.
    """
