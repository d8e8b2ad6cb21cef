# Generated from the options by `make stub`. Do not edit.
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, overload

from probekit.api.types import GraderArg, LabelsArg, ModelArg, Needs, PathArg, ProbeArg, StoreArg, TableArg
from probekit.engines.doctor.results import Diagnosis
from probekit.inference.monitoring.job import Monitor
from probekit.reports.summary import Results
from probekit.store.reader import Store

@overload
def demo(*, config: PathArg, **options: Any) -> Results: ...
@overload
def demo(
    *,
    out: PathArg = ...,
    seed: int = 0,
    skip_embeddings: bool = False,
    config: PathArg | None = None,
) -> Results:
    """Run every stage on SmolLM2-135M-Instruct and easy built-in problems, and return the results."""

@overload
def run(*, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def run(*, config: PathArg, **options: Any) -> Results: ...
@overload
def run(
    *,
    train: TableArg | Iterable[TableArg],
    out: PathArg,
    model: ModelArg,
    test: TableArg | Iterable[TableArg] = (),
    response_column: str | None = None,
    tools_as_text: bool = False,
    skip_embeddings: bool = False,
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    context_column: str | Iterable[str] | None = None,
    answer_lists: str | None = None,
    system: str | None = None,
    prompt_template: str | None = None,
    tokenizer: Any | None = None,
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
    thinking: str | None = None,
    thinking_budget: int | None = None,
    priority: str | None = None,
    templates: PathArg | None = None,
    thinking_tags: str | Iterable[str] | None = None,
    prefill: str | None = None,
    stop_at: str | Iterable[str] | None = None,
    server: str | None = None,
    server_model: str | None = None,
    retries: int = 6,
    timeout: float = 3600.0,
    engine: str = "local",
    vllm_python: PathArg | None = None,
    vllm_options: str | Iterable[str] = (),
    workers: int | None = None,
    ray_address: str | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_worker: int | None = None,
    grader: GraderArg = "auto",
    tolerance: float | None = None,
    judge: PathArg | None = None,
    judge_server: str | None = None,
    judge_server_model: str | None = None,
    constrain: bool = False,
    signals: str | Iterable[str] = ("topk", "mlp", "attention"),
    layers: int | Iterable[int] | None = None,
    pool: str | Iterable[str] = ("first", "last", "mean", "prompt"),
    first_tokens: int = 16,
    attention_rows: bool = False,
    force_answers: bool = False,
    ig_target: str = "first",
    ig_steps: int = 32,
    backend: str | None = None,
    batch_tokens: int | None = None,
    skip_long: bool = False,
    unit: str = "trace",
    select: str = "auto",
    cut_off: str = "exclude",
    labels: LabelsArg | None = None,
    label_column: str | None = None,
    positive: str | Iterable[str] | None = None,
    scores: TableArg | Iterable[TableArg] = (),
    score_column: str | Iterable[str] | None = None,
    p_true: bool = False,
    control_embedding: str | None = None,
    control_model: str | None = None,
    control_stores: StoreArg | Iterable[StoreArg] | None = None,
    method: str = "logistic",
    attention_window: int = 16,
    cross: bool = False,
    classifier: Any | None = None,
    early_exit: bool = False,
    risk: float = 0.05,
    delta: float = 0.1,
    exit_rule: str = "probe_with_confidence",
    confidence_window: int | None = None,
    confidence_high: float | None = None,
    confidence_low: float | None = None,
    confidence_change: float | None = None,
    dry_run: bool = False,
    config: PathArg | None = None,
) -> Results:
    """Generate, grade and extract each set, then probe and report. Returns the results.

    `out` gets `traces/`, `graded/` and `activations/`, and all that `probe` and `report` write. Running it again
    resumes it. With a `response_column`, or a `unit` of step or token, the sets hold labelled responses, and
    nothing is sampled. A dry run returns its estimate."""

@overload
def generate(problems: TableArg | Iterable[TableArg], *, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def generate(*, config: PathArg, **options: Any) -> Path: ...
@overload
def generate(
    problems: TableArg | Iterable[TableArg],
    *,
    out: PathArg,
    model: ModelArg,
    probe: ProbeArg | None = None,
    stop: str | None = None,
    transfer: bool = False,
    seed: int = 0,
    max_new_tokens: int = 16384,
    temperature: float = 1.0,
    top_p: float = 1.0,
    top_k: int | None = None,
    system: str | None = None,
    prompt_template: str | None = None,
    thinking: str | None = None,
    thinking_budget: int | None = None,
    priority: str | None = None,
    templates: PathArg | None = None,
    thinking_tags: str | Iterable[str] | None = None,
    prefill: str | None = None,
    stop_at: str | Iterable[str] | None = None,
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    context_column: str | Iterable[str] | None = None,
    answer_lists: str | None = None,
    tokenizer: Any | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    samples: int = 8,
    batch_size: int | None = None,
    server: str | None = None,
    server_model: str | None = None,
    retries: int = 6,
    timeout: float = 3600.0,
    engine: str = "local",
    vllm_python: PathArg | None = None,
    vllm_options: str | Iterable[str] = (),
    workers: int | None = None,
    ray_address: str | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_worker: int | None = None,
    shard: str | None = None,
    dry_run: bool = False,
    config: PathArg | None = None,
) -> Path:
    """Sample responses to a set of problems into a JSONL file, and return its path.

    Running it again resumes it, or adds samples and problems. A dry run returns its estimate."""

@overload
def grade(*, config: PathArg, **options: Any) -> Path: ...
@overload
def grade(
    traces: TableArg | Iterable[TableArg],
    *,
    out: PathArg,
    device: str = "auto",
    dtype: str = "auto",
    templates: PathArg | None = None,
    response_column: str | None = None,
    requests: TableArg | None = None,
    tools_as_text: bool = False,
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    context_column: str | Iterable[str] | None = None,
    answer_lists: str | None = None,
    thinking_tags: str | Iterable[str] | None = None,
    seed: int = 0,
    grader: GraderArg = "auto",
    tolerance: float | None = None,
    judge: PathArg | None = None,
    judge_server: str | None = None,
    judge_server_model: str | None = None,
    constrain: bool = False,
    config: PathArg | None = None,
) -> Path:
    """Set each trace's `correct` to true, false, or null with a reason. Returns the new file's path."""

@overload
def extract(traces: TableArg | Iterable[TableArg], *, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def extract(*, config: PathArg, **options: Any) -> Store: ...
@overload
def extract(
    traces: TableArg | Iterable[TableArg],
    *,
    model: ModelArg,
    out: StoreArg | None = None,
    response_column: str | None = None,
    text_column: str | None = None,
    requests: TableArg | None = None,
    tools_as_text: bool = False,
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    context_column: str | Iterable[str] | None = None,
    answer_lists: str | None = None,
    thinking_tags: str | Iterable[str] | None = None,
    seed: int = 0,
    tokenizer: Any | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    system: str | None = None,
    prompt_template: str | None = None,
    signals: str | Iterable[str] = ("topk", "mlp", "attention"),
    layers: int | Iterable[int] | None = None,
    pool: str | Iterable[str] = ("first", "last", "mean", "prompt"),
    first_tokens: int = 16,
    attention_rows: bool = False,
    force_answers: bool = False,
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
    config: PathArg | None = None,
) -> Store:
    """Replay traces through a model, add its signals to a Zarr store, and return the store.

    Running it again resumes it, mends damage, or adds traces, signals, layers and pools. A dry run returns its
    estimate."""

@overload
def probe(stores: StoreArg | Iterable[StoreArg], *, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def probe(*, config: PathArg, **options: Any) -> Results: ...
@overload
def probe(
    stores: StoreArg | Iterable[StoreArg],
    *,
    out: PathArg,
    test: StoreArg | Iterable[StoreArg] = (),
    signals: str | Iterable[str] | None = None,
    layers: int | Iterable[int] | None = None,
    pool: str | Iterable[str] | None = None,
    model: ModelArg | None = None,
    tokenizer: Any | None = None,
    transfer: bool = False,
    unit: str = "trace",
    select: str = "auto",
    cut_off: str = "exclude",
    labels: LabelsArg | None = None,
    label_column: str | None = None,
    positive: str | Iterable[str] | None = None,
    scores: TableArg | Iterable[TableArg] = (),
    score_column: str | Iterable[str] | None = None,
    p_true: bool = False,
    control_embedding: str | None = None,
    control_model: str | None = None,
    control_stores: StoreArg | Iterable[StoreArg] | None = None,
    method: str = "logistic",
    attention_window: int = 16,
    cross: bool = False,
    classifier: Any | None = None,
    seed: int = 0,
    device: str = "auto",
    early_exit: bool = False,
    risk: float = 0.05,
    delta: float = 0.1,
    exit_rule: str = "probe_with_confidence",
    confidence_window: int | None = None,
    confidence_high: float | None = None,
    confidence_low: float | None = None,
    confidence_change: float | None = None,
    dry_run: bool = False,
    config: PathArg | None = None,
) -> Results:
    """Train a probe on each signal, layer and pool, choose one, and test it against the baselines.

    Writes `results.json`, `probe/` and `stacked-probe/` in `out`, and returns the results. With `early_exit`,
    it writes `exit-probe/` in place of those two, and with a `unit` of step or token, `probe/` alone.
    A dry run returns its estimate."""

@overload
def recalibrate(*, config: PathArg, **options: Any) -> Results: ...
@overload
def recalibrate(
    stores: StoreArg | Iterable[StoreArg],
    *,
    probe: ProbeArg,
    out: PathArg,
    labels: LabelsArg | None = None,
    label_column: str | None = None,
    positive: str | Iterable[str] | None = None,
    cut_off: str = "exclude",
    risk: float | None = None,
    delta: float | None = None,
    transfer: bool = False,
    seed: int = 0,
    config: PathArg | None = None,
) -> Results:
    """Fit a saved probe's probabilities, or an exit probe's threshold, to a few new traces, and say whether it helped.

    Writes `results.json`, `report.html` and `probe/` or `exit-probe/` in `out`, and returns the results."""

@overload
def compare(*, config: PathArg, **options: Any) -> Results: ...
@overload
def compare(
    folders: PathArg | Iterable[PathArg],
    *,
    out: PathArg,
    seed: int = 0,
    config: PathArg | None = None,
) -> Results:
    """Give paired differences in AUC, by layer, between the first run and each of the others.

    Writes `results.json`, `report.html` and `figures/` in `out`, and returns the results."""

@overload
def monitor(*, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def monitor(*, config: PathArg, **options: Any) -> Monitor: ...
@overload
def monitor(
    *,
    probe: ProbeArg,
    model: ModelArg,
    transfer: bool = False,
    stop: str | None = None,
    prompt: str | None = None,
    prompts: TableArg | None = None,
    samples: int = 1,
    batch_size: int = 1,
    on_event: Callable[[Any], object] | None = None,
    limit: int | None = None,
    question_column: str | None = None,
    context_column: str | Iterable[str] | None = None,
    system: str | None = None,
    prompt_template: str | None = None,
    tokenizer: Any | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    seed: int | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    thinking: str | None = None,
    thinking_budget: int | None = None,
    priority: str | None = None,
    templates: PathArg | None = None,
    thinking_tags: str | Iterable[str] | None = None,
    prefill: str | None = None,
    stop_at: str | Iterable[str] | None = None,
    server: str | None = None,
    server_model: str | None = None,
    retries: int = 6,
    timeout: float = 3600.0,
    engine: str = "local",
    vllm_python: PathArg | None = None,
    vllm_options: str | Iterable[str] = (),
    dry_run: bool = False,
    config: PathArg | None = None,
) -> Monitor:
    """Follow generation with a probe.

    With a prompt, iterate over the result: it gives a dict for each token, and then one for the finished trace.
    With a loaded model and no prompt, use it in a `with` block around your own `model.generate`. Either way, its
    `traces` are the finished ones, and `on_event` sees each dict as it is made. A dry run returns its estimate."""

@overload
def score(traces: TableArg | Iterable[TableArg], *, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def score(*, config: PathArg, **options: Any) -> Path: ...
@overload
def score(
    traces: TableArg | Iterable[TableArg],
    *,
    probe: ProbeArg,
    out: PathArg,
    model: ModelArg,
    transfer: bool = False,
    response_column: str | None = None,
    text_column: str | None = None,
    requests: TableArg | None = None,
    tools_as_text: bool = False,
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    context_column: str | Iterable[str] | None = None,
    answer_lists: str | None = None,
    thinking_tags: str | Iterable[str] | None = None,
    seed: int = 0,
    tokenizer: Any | None = None,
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
    config: PathArg | None = None,
) -> Path:
    """Add `score`, the probability of being right, to each trace. Returns the new file's path.

    With a probe of a number, `score` is that number. With one of classes, `scores` has the probability of each.
    One of steps adds `step_scores` and `first_error`, and one of tokens `token_scores`, `spans` and `span_texts`.
    A second call resumes one that was stopped. A dry run returns its estimate."""

@overload
def solve(problems: TableArg | Iterable[TableArg], *, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def solve(*, config: PathArg, **options: Any) -> Results: ...
@overload
def solve(
    problems: TableArg | Iterable[TableArg],
    *,
    out: PathArg,
    model: ModelArg,
    samples: int = 8,
    strategy: str = "majority",
    probe: ProbeArg | None = None,
    transfer: bool = False,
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
    ablations: str | Iterable[str] = (),
    trust: float = 0.9,
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    context_column: str | Iterable[str] | None = None,
    answer_lists: str | None = None,
    system: str | None = None,
    prompt_template: str | None = None,
    tokenizer: Any | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    seed: int | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    thinking: str | None = None,
    thinking_budget: int | None = None,
    priority: str | None = None,
    templates: PathArg | None = None,
    thinking_tags: str | Iterable[str] | None = None,
    prefill: str | None = None,
    stop_at: str | Iterable[str] | None = None,
    grader: GraderArg = "auto",
    tolerance: float | None = None,
    judge: PathArg | None = None,
    judge_server: str | None = None,
    judge_server_model: str | None = None,
    constrain: bool = False,
    server: str | None = None,
    server_model: str | None = None,
    retries: int = 6,
    timeout: float = 3600.0,
    engine: str = "local",
    vllm_python: PathArg | None = None,
    vllm_options: str | Iterable[str] = (),
    passes: int = 5,
    failures: int = 10,
    token_budget: int | None = None,
    dry_run: bool = False,
    config: PathArg | None = None,
) -> Results:
    """Answer each problem from several samples or by the reasoning loop, and return the results.

    `out` gets `solutions.jsonl`, `results.json`, `report.html`, `figures/` and `samples/`. A second call reuses
    the samples, so other strategies are cheap to try. A dry run returns its estimate."""

@overload
def steer(problems: TableArg | Iterable[TableArg], *, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def steer(*, config: PathArg, **options: Any) -> Results: ...
@overload
def steer(
    problems: TableArg | Iterable[TableArg],
    *,
    out: PathArg,
    model: ModelArg,
    probe: ProbeArg,
    samples: int = 1,
    strengths: float | Iterable[float] = (-4.0, -1.0, 1.0, 4.0),
    ablate: float | Iterable[float] = (1.0,),
    class_name: str | None = None,
    controls: int = 8,
    transfer: bool = False,
    batch_size: int | None = None,
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    context_column: str | Iterable[str] | None = None,
    answer_lists: str | None = None,
    system: str | None = None,
    prompt_template: str | None = None,
    tokenizer: Any | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    seed: int | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    thinking: str | None = None,
    thinking_budget: int | None = None,
    priority: str | None = None,
    templates: PathArg | None = None,
    thinking_tags: str | Iterable[str] | None = None,
    prefill: str | None = None,
    stop_at: str | Iterable[str] | None = None,
    grader: GraderArg = "auto",
    tolerance: float | None = None,
    judge: PathArg | None = None,
    judge_server: str | None = None,
    judge_server_model: str | None = None,
    constrain: bool = False,
    dry_run: bool = False,
    config: PathArg | None = None,
) -> Results:
    """Sample with a probe's direction added or ablated, and with random ones, and return the paired results.

    `out` gets `samples/`, `records/`, `results.json`, `report.html` and `figures/`. A second call resumes, and may add
    strengths, problems or samples. A dry run returns its estimate."""

@overload
def serve(*, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def serve(*, config: PathArg, **options: Any) -> None: ...
@overload
def serve(
    *,
    probe: ProbeArg,
    model: ModelArg,
    transfer: bool = False,
    stop: str | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    thresholds: PathArg | Iterable[PathArg] = (),
    batch_size: int | None = None,
    max_queue: int = 256,
    max_request_bytes: int = 2097152,
    drain_timeout: int = 600,
    tokenizer: Any | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    system: str | None = None,
    prompt_template: str | None = None,
    thinking: str | None = None,
    thinking_budget: int | None = None,
    priority: str | None = None,
    templates: PathArg | None = None,
    thinking_tags: str | Iterable[str] | None = None,
    prefill: str | None = None,
    stop_at: str | Iterable[str] | None = None,
    engine: str = "local",
    vllm_python: PathArg | None = None,
    vllm_options: str | Iterable[str] = (),
    dry_run: bool = False,
    config: PathArg | None = None,
) -> None:
    """Run an OpenAI-style chat server whose every choice carries the probe's score.

    It returns after SIGTERM or Ctrl-C, once the running requests have ended. A dry run returns its estimate."""

@overload
def eval(test: str, problems: TableArg | Iterable[TableArg], *, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def eval(*, config: PathArg, **options: Any) -> Results: ...
@overload
def eval(
    test: str,
    problems: TableArg | Iterable[TableArg],
    *,
    model: PathArg | Iterable[PathArg],
    out: PathArg,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    solutions: str = "auto",
    rewrite: str = "rule",
    rival_column: str | None = None,
    judge_thinking: str | None = None,
    loop: bool = False,
    grader: GraderArg = "auto",
    tolerance: float | None = None,
    judge: PathArg | None = None,
    judge_server: str | None = None,
    judge_server_model: str | None = None,
    constrain: bool = False,
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    context_column: str | Iterable[str] | None = None,
    answer_lists: str | None = None,
    system: str | None = None,
    prompt_template: str | None = None,
    samples: int = 8,
    max_new_tokens: int = 16384,
    temperature: float = 1.0,
    top_p: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    thinking: str | None = None,
    thinking_budget: int | None = None,
    priority: str | None = None,
    templates: PathArg | None = None,
    thinking_tags: str | Iterable[str] | None = None,
    server: str | None = None,
    server_model: str | None = None,
    retries: int = 6,
    timeout: float = 3600.0,
    engine: str = "local",
    vllm_python: PathArg | None = None,
    vllm_options: str | Iterable[str] = (),
    difficulty_column: str | None = None,
    difficulty_bounds: float | Iterable[float] | None = None,
    passes: int = 5,
    failures: int = 10,
    token_budget: int | None = None,
    confidence_window: int | None = None,
    confidence_high: float | None = None,
    confidence_low: float | None = None,
    confidence_change: float | None = None,
    dry_run: bool = False,
    config: PathArg | None = None,
) -> Results:
    """Run a test on each model, and return the results.

    `out` gets `replies.jsonl`, `records/`, `results.json`, `report.html` and `figures/`. Earlier tests and models
    in it stay, and replies that it holds are not drawn again. A dry run returns its estimate."""

@overload
def train(recipe: str, problems: TableArg | Iterable[TableArg], *, dry_run: Literal[True], **options: Any) -> Needs: ...
@overload
def train(*, config: PathArg, **options: Any) -> Results: ...
@overload
def train(
    recipe: str,
    problems: TableArg | Iterable[TableArg],
    *,
    model: ModelArg,
    out: PathArg,
    seed: int = 0,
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
    parts: str | Iterable[str] = ("difficulty", "plan"),
    unrated: str = "easy",
    teacher: PathArg | None = None,
    teacher_server: str | None = None,
    teacher_server_model: str | None = None,
    teacher_thinking: str | None = None,
    judge_thinking: str | None = None,
    fork_signal: str = "token-confidence",
    forks: int = 1,
    fork_points: int = 1,
    fork_threshold: float | None = None,
    fork_share: float = 0.5,
    probe: ProbeArg | None = None,
    transfer: bool = False,
    iterations: int = 4,
    stages: str | Iterable[str] = ("cold-start", "plan", "correct"),
    seeds: int = 2,
    reward_model: PathArg | None = None,
    fine_grained: bool = False,
    fine_weight: float = 1.0,
    engine: str = "local",
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    system: str | None = None,
    prompt_template: str | None = None,
    limit: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    context_column: str | Iterable[str] | None = None,
    answer_lists: str | None = None,
    grader: GraderArg = "auto",
    tolerance: float | None = None,
    judge: PathArg | None = None,
    judge_server: str | None = None,
    judge_server_model: str | None = None,
    constrain: bool = False,
    difficulty_column: str | None = None,
    difficulty_bounds: float | Iterable[float] | None = None,
    dry_run: bool = False,
    config: PathArg | None = None,
) -> Results:
    """Tune a model by a recipe, save it in `out/model`, and return the results.

    A second call resumes from the last checkpoint, and may raise `max_steps`. A dry run returns its estimate."""

@overload
def doctor(*, config: PathArg, **options: Any) -> Diagnosis: ...
@overload
def doctor(
    *,
    model: ModelArg,
    random_weights: bool = False,
    lengths: int | Iterable[int] | None = None,
    check_tokens: int | None = None,
    tokenizer: Any | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    config: PathArg | None = None,
) -> Diagnosis:
    """Compare every signal and the sampler with the model's own forward pass, time them, and return the findings."""
