"""Every option of every command, once. Nothing here is slow to import, so `--help` is quick."""

from dataclasses import dataclass
from pathlib import Path

from probekit.commands.schema import Address, ModelName, Options, option
from probekit.data.prompts import PLACEHOLDER
from probekit.data.shards import Shard
from probekit.errors import ProbekitError
from probekit.vocabulary import (
    DEFAULT_POOLS,
    DEFAULT_SIGNALS,
    PROBE_STRATEGIES,
    SEQUENCE_POOLS,
    SIGNALS,
    STRATEGIES,
    VECTOR_POOLS,
)

_SET = "a file (JSONL, JSON, CSV, TSV, Parquet), a Hub data set, or a name such as gsm8k:train or builtin"
_PROBE = "a trained probe, such as DIR/probe"
_AS_TRAINED = "; by default as in the probe's traces, or"
_FOR_OWN_SAMPLING = ("server", "seed", "max_new_tokens", "temperature", "top_p", "top_k", "system", "prompt_template")


@dataclass(frozen=True, kw_only=True)
class _Seeded(Options):
    seed: int = option("seed of every random choice", 0, least=0)


@dataclass(frozen=True, kw_only=True)
class _Questions(Options):
    limit: int | None = option("use a seeded sample of this many problems from each set", None, least=1)
    question_column: str | None = option("the column of questions, if its name is unusual", None)


@dataclass(frozen=True, kw_only=True)
class _Answers(_Questions):
    answer_column: str | None = option("the column of reference answers, if its name is unusual", None)


@dataclass(frozen=True, kw_only=True)
class _Reading(_Answers, _Seeded):
    pass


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
class _Served(Options):
    server: str | None = option("sample on this OpenAI-style server; its key comes from PROBEKIT_API_KEY", None)
    server_model: str | None = option("the model's name on the server, if that is not --model", None)
    retries: int = option("further tries of a request that fails", 6, least=0)
    timeout: float = option("seconds to wait for one response from the server", 3600.0, least=0.01)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.server_model and not self.server:
            raise ProbekitError("--server-model needs --server.")


def _require_share(flag: str, value: float | None) -> None:
    if value is not None and not 0 < value <= 1:
        raise ProbekitError(f"{flag} must be above 0 and at most 1, not {value}.")


@dataclass(frozen=True, kw_only=True)
class _Loadable(ModelOptions):
    model: ModelName = option("a Hub id, a folder or a LoRA adapter; in Python, also a loaded model")
    tokenizer: object | None = option("a loaded model's tokenizer, if not the saved one", None, python_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.revision if not isinstance(self.model, str) else self.tokenizer is not None:
            raise ProbekitError("revision goes with a model's name, and tokenizer with a loaded model. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class _Sampling(_Served, _Reading, WorkerOptions):
    samples: int = option("responses for each problem", 8, least=1)
    max_new_tokens: int = option("the longest response; the model's context also limits it", 16384, least=1)
    temperature: float = option("0 is greedy", 1.0, least=0)
    top_p: float = option("sample from the likeliest tokens that reach this probability", 1.0)
    top_k: int | None = option("sample from this many likeliest tokens", None, least=1)
    batch_size: int | None = option(
        "responses sampled at once; by default, as many as fit, or 32 on a server", None, least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_share("--top-p", self.top_p)


@dataclass(frozen=True, kw_only=True)
class _Grading(_Answers):
    grader: str = option(
        "auto uses choice for multiple choice, and math otherwise",
        "auto",
        choices=("auto", "math", "choice", "exact"),
    )


@dataclass(frozen=True, kw_only=True)
class _Replaying(_Reading, WorkerOptions):
    batch_tokens: int | None = option("tokens replayed at once; 2048 on CPU, 16384 on a GPU", None, least=1)
    skip_long: bool = option("leave out traces that exceed the model's context, instead of stopping", False)


@dataclass(frozen=True, kw_only=True)
class _Extracting(_Replaying):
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
class GradeOptions(_Grading, _Seeded):
    """Label each trace right or wrong."""

    traces: Path = option("a file of traces with reference answers", positional=True)
    out: Path = option("the JSONL file of labelled traces")


@dataclass(frozen=True, kw_only=True)
class ExtractOptions(_Loadable, _Sharded, _Extracting):
    """Replay traces through a model, and store its internal signals."""

    traces: Path = option("a file of traces", positional=True)
    out: Address | None = option("the Zarr store, as a path or URL; by default activations/NAME.zarr", None)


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

    folder: Path = option("a folder that `probe`, `run`, `compare` or `solve` wrote", positional=True)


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


@dataclass(frozen=True, kw_only=True)
class WatchOptions(_Questions, _Loadable):
    seed: int | None = option(f"seed of every random choice{_AS_TRAINED} 0", None, least=0)
    max_new_tokens: int | None = option(f"the longest response{_AS_TRAINED} 16384", None, least=1)
    temperature: float | None = option(f"0 is greedy{_AS_TRAINED} 1", None, least=0)
    top_p: float | None = option(f"sample from the likeliest tokens that reach this probability{_AS_TRAINED} 1", None)
    top_k: int | None = option(f"sample from this many likeliest tokens{_AS_TRAINED} all", None, least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_share("--top-p", self.top_p)


@dataclass(frozen=True, kw_only=True)
class MonitorOptions(_Served, WatchOptions):
    """Stream an answer with the running probability that it will be right."""

    probe: Path = option(_PROBE)
    prompt: str | None = option("the question", None)
    prompts: str | None = option(f"several questions: a .txt file with one on each line, or {_SET}", None)
    samples: int = option("responses for each question", 1, least=1)
    batch_size: int = option("responses sampled at once", 1, least=1)
    on_event: object | None = option("a function that is given each token and trace", None, python_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt is not None and (self.prompts is not None or not self.prompt.strip()):
            raise ProbekitError("Give either --prompt with a question, or --prompts with a file.")
        if self.prompt is None and self.prompts is None:
            if isinstance(self.model, str):
                raise ProbekitError("Give --prompt with a question, or --prompts with a file.")
            if given := [name for name in _FOR_OWN_SAMPLING if getattr(self, name) is not None]:
                raise ProbekitError(f"Without a prompt, your own model.generate does the sampling. Drop {given[0]}.")
        if self.server and self.batch_size > 1:
            raise ProbekitError("With --server, responses are followed one at a time. Leave --batch-size out.")
        if self.on_event is not None and not callable(self.on_event):
            raise ProbekitError("on_event must be a function of one event.")


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(_Replaying):
    """Add a probe's probability of being right to each trace."""

    traces: Path = option("a file of traces", positional=True)
    probe: Path = option(_PROBE)
    out: Path = option("the JSONL file of scored traces")


@dataclass(frozen=True, kw_only=True)
class SolveOptions(_Grading, WatchOptions):
    """Answer problems by a vote among samples, perhaps stopping early, and show what each strategy costs."""

    problems: str = option(_SET, positional=True)
    out: Path = option("the folder for samples, answers and the report")
    strategy: str = option("how the answer is chosen", "majority", choices=STRATEGIES)
    probe: Path | None = option(_PROBE, None)
    samples: int = option("the most responses for each problem", 8, least=1)
    batch_size: int | None = option("responses sampled at once; by default, as many as fit", None, least=1)
    stop: str | None = option("a rule that stops early", None, choices=("abandon", "settle", "think", "abstain"))
    risk: float | None = option("the tolerated risk of stopping; without --stop, the rules are only replayed", None)
    delta: float = option("the chance that the calibration misleads", 0.1)
    calibration: str | None = option("a set that fixes the threshold; by default half of the problems", None)
    confidence_measure: str = option(
        "a response's confidence, from its windows", "lowest", choices=("lowest", "bottom-tenth", "tail", "mean")
    )
    confidence_window: int = option("tokens in such a window", 2048, least=1)
    keep: float = option("the most confident share of answers that confidence-filtered lets vote", 0.5)
    view: int = option("traces in the report's viewer; each costs one attribution", 2, least=0)
    ig_target: str = option("the span whose log-probability IG explains", "answer", choices=("first", "answer"))
    ig_steps: int = option("points on IG's path", 32, least=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_share("--keep", self.keep)
        for name, value in (("--risk", self.risk), ("--delta", self.delta)):
            if value is not None and not 0 < value < 1:
                raise ProbekitError(f"{name} must lie between 0 and 1, such as 0.1, not {value}.")
        if self.risk is None and (self.stop or self.calibration):
            raise ProbekitError("--stop and --calibration need the risk that you tolerate, such as --risk 0.05.")
        if not self.probe and (self.strategy in PROBE_STRATEGIES or self.stop in ("abandon", "think")):
            needy = self.strategy if self.strategy in PROBE_STRATEGIES else self.stop
            raise ProbekitError(f"{needy} needs a trained probe. Give --probe DIR/probe.")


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
    "monitor": MonitorOptions,
    "score": ScoreOptions,
    "solve": SolveOptions,
}
