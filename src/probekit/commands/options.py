"""Every option of every command, once. Nothing here is slow to import, so `--help` is quick."""

from dataclasses import dataclass
from pathlib import Path

from probekit.commands.schema import Address, ModelName, Options, option
from probekit.data.prompts import PLACEHOLDER
from probekit.data.shards import Shard
from probekit.errors import ProbekitError
from probekit.vocabulary import DEFAULT_POOLS, DEFAULT_SIGNALS, SEQUENCE_POOLS, SIGNALS, VECTOR_POOLS

_SET = "a file (JSONL, JSON, CSV, TSV, Parquet), a Hub data set, or a name such as gsm8k:train or builtin"


@dataclass(frozen=True, kw_only=True)
class _Seeded(Options):
    seed: int = option("seed of every random choice", 0, least=0)


@dataclass(frozen=True, kw_only=True)
class _Reading(_Seeded):
    limit: int | None = option("use a seeded sample of this many problems from each set", None, least=1)
    question_column: str | None = option("the column of questions, if its name is unusual", None)
    answer_column: str | None = option("the column of reference answers, if its name is unusual", None)


@dataclass(frozen=True, kw_only=True)
class _OnDevice(Options):
    dry_run: bool = option("check the input, print the disk and memory that the job needs, and stop", False)
    device: str = option("auto, cpu, cuda or cuda:N; auto takes CUDA if it is there", "auto")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(_OnDevice):
    model: str = option("a Hub id, a folder or a LoRA adapter")
    revision: str | None = option("a branch, tag or commit on the Hub", None)
    dtype: str = option(
        "auto is bfloat16 on CUDA and float32 on CPU",
        "auto",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    system: str | None = option("a system message", None)
    prompt_template: str | None = option(
        f"the user's message, with {PLACEHOLDER} in it; when sampling, the default asks for a boxed answer",
        None,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt_template is not None and PLACEHOLDER not in self.prompt_template:
            raise ProbekitError(f"--prompt-template must hold {PLACEHOLDER}, where the question goes.")


@dataclass(frozen=True, kw_only=True)
class WorkerOptions(ModelOptions):
    workers: int | None = option("run this many copies of the model on Ray", None, least=1)
    ray_address: str | None = option("a Ray cluster to join, such as auto; by default, --workers starts one", None)
    gpus_per_worker: float | None = option("by default 1, if there are GPUs", None, least=0)
    cpus_per_worker: int | None = option("by default an equal share of this machine, or 1 on a cluster", None, least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.on_ray and (self.gpus_per_worker is not None or self.cpus_per_worker):
            raise ProbekitError("--gpus-per-worker and --cpus-per-worker need --workers or --ray-address.")
        if self.gpus_per_worker and self.gpus_per_worker > 1 and self.gpus_per_worker % 1:
            raise ProbekitError("--gpus-per-worker must be a whole number, or a fraction below 1.")
        if self.on_ray and not isinstance(self.model, str):
            raise ProbekitError("Workers cannot share a loaded model. Give its name or folder, or leave workers out.")

    @property
    def on_ray(self) -> bool:
        return bool(self.workers or self.ray_address)


@dataclass(frozen=True, kw_only=True)
class _Sharded(Options):
    shard: str | None = option("do only share I/N of the problems, as one job of an array", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        Shard.parse(self.shard)


@dataclass(frozen=True, kw_only=True)
class _Sampling(_Reading, WorkerOptions):
    samples: int = option("responses for each problem", 8, least=1)
    max_new_tokens: int = option("the longest response; the model's context also limits it", 16384, least=1)
    temperature: float = option("0 is greedy", 1.0, least=0)
    top_p: float = option("sample from the likeliest tokens that reach this probability", 1.0)
    top_k: int | None = option("sample from this many likeliest tokens", None, least=1)
    batch_size: int | None = option(
        "responses sampled at once; by default, as many as fit, or 32 on a server", None, least=1
    )
    server: str | None = option("sample on this OpenAI-style server; its key comes from PROBEKIT_API_KEY", None)
    server_model: str | None = option("the model's name on the server, if that is not --model", None)
    retries: int = option("further tries of a request that fails", 6, least=0)
    timeout: float = option("seconds to wait for one response from the server", 3600.0, least=0.01)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.top_p <= 1:
            raise ProbekitError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")
        if self.server_model and not self.server:
            raise ProbekitError("--server-model needs --server.")


@dataclass(frozen=True, kw_only=True)
class _Grading(_Reading):
    grader: str = option(
        "auto uses choice for multiple choice, and math otherwise",
        "auto",
        choices=("auto", "math", "choice", "exact"),
    )


@dataclass(frozen=True, kw_only=True)
class _Extracting(_Reading, WorkerOptions):
    backend: str | None = option(
        "the library that reads the activations; by default hooks",
        None,
        choices=("hooks", "nnsight", "transformer-lens"),
    )
    signals: tuple[str, ...] = option("signals to store", DEFAULT_SIGNALS, choices=SIGNALS)
    layers: tuple[int, ...] | None = option("blocks, from 0, or from -1 backwards; by default all", None)
    pool: tuple[str, ...] = option("spans of tokens to pool over", DEFAULT_POOLS, choices=VECTOR_POOLS + SEQUENCE_POOLS)
    first_tokens: int = option("tokens in the `first` span", 16, least=1)
    attention_rows: bool = option("store raw attention rows too", False)
    ig_target: str = option("the span whose log-probability IG explains", "first", choices=("first", "answer"))
    ig_steps: int = option("points on IG's path", 32, least=2)
    batch_tokens: int | None = option("tokens replayed at once; 2048 on CPU, 16384 on a GPU", None, least=1)
    skip_long: bool = option("leave out traces that exceed the model's context, instead of stopping", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention_rows and "attention" not in self.signals:
            raise ProbekitError("--attention-rows needs the attention signal. Add it to --signals.")


@dataclass(frozen=True, kw_only=True)
class _Probing(_Seeded, _OnDevice):
    select: str = option(
        "the AUC that chooses the probe; auto is within-problem if 20 problems have both outcomes",
        "auto",
        choices=("auto", "pooled", "within-problem"),
    )
    cut_off: str = option("what to do with traces that were cut off", "exclude", choices=("exclude", "wrong"))
    confidence_window: int | None = option("tokens in the start, middle and end; by default thirds", None, least=1)
    confidence_high: float | None = option("'high' is above this; by default the top third of training", None)
    confidence_low: float | None = option("'low' is below this; by default the bottom third of training", None)
    confidence_change: float | None = option(
        "a rise or fall is larger than this; by default the training median", None, least=0
    )


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(_Sharded, _Sampling):
    """Sample responses to a set of problems."""

    problems: str = option(_SET, positional=True)
    out: Path = option("the JSONL file of traces")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.server and self.on_ray:
            raise ProbekitError("--server needs no --workers. Set how many requests run at once with --batch-size.")


@dataclass(frozen=True, kw_only=True)
class GradeOptions(_Grading):
    """Label each trace right or wrong."""

    traces: Path = option("a file of traces with reference answers", positional=True)
    out: Path = option("the JSONL file of labelled traces")


@dataclass(frozen=True, kw_only=True)
class ExtractOptions(_Sharded, _Extracting):
    """Replay traces through a model, and store its internal signals."""

    traces: Path = option("a file of traces", positional=True)
    model: ModelName = option("a Hub id, a folder or a LoRA adapter; in Python, also a loaded model")
    tokenizer: object | None = option("a loaded model's tokenizer, if not the saved one", None, python_only=True)
    out: Address | None = option("the Zarr store, as a path or URL; by default activations/NAME.zarr", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.revision if not isinstance(self.model, str) else self.tokenizer is not None:
            raise ProbekitError("revision goes with a model's name, and tokenizer with a loaded model. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class InfoOptions(Options):
    """Describe a store."""

    store: Address = option("a Zarr store", positional=True)


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(InfoOptions):
    """Check every byte of a store, and name any damage."""


@dataclass(frozen=True, kw_only=True)
class ExportOptions(InfoOptions):
    """Write a store as one HDF5 file."""

    out: Path = option("the HDF5 file")


@dataclass(frozen=True, kw_only=True)
class ProbeOptions(_Probing):
    """Train a probe on each signal, layer and pool, and test the best against baselines."""

    stores: tuple[Address, ...] = option("the stores to train on", positional=True)
    out: Path = option("the folder for results and the probe")
    test: tuple[Address, ...] = option("stores to test on, out of distribution", ())
    signals: tuple[str, ...] | None = option("signals to probe; by default all stored", None, choices=SIGNALS)
    layers: tuple[int, ...] | None = option("layers to probe; by default all stored", None)
    pool: tuple[str, ...] | None = option("pools to probe; by default all stored", None, choices=VECTOR_POOLS)
    transfer: bool = option("allow stores of different models", False)


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Options):
    """Draw the figures and the HTML page."""

    folder: Path = option("a folder that `probe`, `run` or `compare` wrote", positional=True)


@dataclass(frozen=True, kw_only=True)
class CompareOptions(_Seeded):
    """Set runs on the same problems side by side."""

    folders: tuple[Path, ...] = option("the runs; each is compared with the first", positional=True)
    out: Path = option("the folder for the comparison")


@dataclass(frozen=True, kw_only=True)
class RunOptions(_Probing, _Extracting, _Grading, _Sampling):
    """Generate, grade, extract, probe and report, resuming where an earlier run stopped."""

    train: tuple[str, ...] = option(f"the sets to train on: each is {_SET}")
    out: Path = option("the folder for every stage's output")
    test: tuple[str, ...] = option("sets to test on, out of distribution", ())


@dataclass(frozen=True, kw_only=True)
class DemoOptions(Options):
    """Run the whole job on a small model and built-in problems."""

    out: Path = option("the folder for every stage's output", Path("runs/demo"))


COMMANDS: dict[str, type[Options]] = {
    "demo": DemoOptions,
    "run": RunOptions,
    "generate": GenerateOptions,
    "grade": GradeOptions,
    "extract": ExtractOptions,
    "info": InfoOptions,
    "verify": VerifyOptions,
    "export": ExportOptions,
    "probe": ProbeOptions,
    "report": ReportOptions,
    "compare": CompareOptions,
}
