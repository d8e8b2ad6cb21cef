"""Options that several commands share."""

from dataclasses import dataclass
from pathlib import Path

from probekit.commands.schema import ModelName, Options, option
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import (
    DEFAULT_POOLS,
    DEFAULT_SIGNALS,
    SEQUENCE_POOLS,
    SIGNALS,
    THINKING_MODES,
    VECTOR_POOLS,
)
from probekit.data.prompts import PLACEHOLDER
from probekit.data.shards import Shard

SET = "a file (JSONL, JSON, CSV, TSV, Parquet), a Hub data set, or a name such as gsm8k:train or builtin"
PROBE = "a trained probe, such as DIR/probe"


@dataclass(frozen=True, kw_only=True)
class WithSeed(Options):
    seed: int = option("seed of every random choice", 0, least=0)


@dataclass(frozen=True, kw_only=True)
class WithQuestions(Options):
    limit: int | None = option("use a seeded sample of this many problems from each set", None, least=1)
    question_column: str | None = option("the column of questions, if its name is unusual", None)


@dataclass(frozen=True, kw_only=True)
class WithAnswers(WithQuestions):
    answer_column: str | None = option("the column of reference answers, if its name is unusual", None)


@dataclass(frozen=True, kw_only=True)
class WithSet(WithAnswers, WithSeed):
    pass


@dataclass(frozen=True, kw_only=True)
class WithTraces(WithSet):
    traces: Path = option("a file of traces", positional=True)
    requests: Path | None = option("for an OpenAI batch's output: its input, or a table of its questions", None)


@dataclass(frozen=True, kw_only=True)
class WithDevice(Options):
    dry_run: bool = option("check the input, print the disk and memory that the job needs, and stop", False)
    device: str = option("auto, cpu, cuda or cuda:N; auto takes CUDA if it is there", "auto")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(WithDevice):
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
class WithShard(Options):
    shard: str | None = option("do only share I/N of the problems, as one job of an array", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        Shard.parse(self.shard)


@dataclass(frozen=True, kw_only=True)
class WithServer(Options):
    server: str | None = option("sample on this OpenAI-style server; its key comes from PROBEKIT_API_KEY", None)
    server_model: str | None = option("the model's name on the server, if that is not --model", None)
    retries: int = option("further tries of a request that fails", 6, least=0)
    timeout: float = option("seconds to wait for one response from the server", 3600.0, least=0.01)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.server_model and not self.server:
            raise ProbekitError("--server-model needs --server.")


def require_share(flag: str, value: float | None) -> None:
    if value is not None and not 0 < value <= 1:
        raise ProbekitError(f"{flag} must be above 0 and at most 1, not {value}.")


@dataclass(frozen=True, kw_only=True)
class WithLoadedModel(ModelOptions):
    model: ModelName = option("a Hub id, a folder or a LoRA adapter; in Python, also a loaded model")
    tokenizer: object | None = option("a loaded model's tokenizer, if not the saved one", None, python_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.revision if not isinstance(self.model, str) else self.tokenizer is not None:
            raise ProbekitError("revision goes with a model's name, and tokenizer with a loaded model. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class WithThinking(Options):
    thinking: str | None = option(
        "how the model's turn begins; by default as its chat template has it", None, choices=THINKING_MODES
    )
    priority: str | None = option("the preference that --thinking priority names; by default helpfulness", None)
    templates: Path | None = option("a folder of prompts that replace ours; see `probekit templates`", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.priority is not None and (self.thinking != "priority" or not self.priority.strip()):
            raise ProbekitError("--priority names a preference, such as harmlessness, and needs --thinking priority.")


@dataclass(frozen=True, kw_only=True)
class WithLoop(Options):
    passes: int = option("the loop accepts a solution after this many passes in a row", 5, least=1)
    failures: int = option("the loop gives up after this many failures in a row", 10, least=1)
    token_budget: int | None = option(
        "the loop's tokens for one problem; by default 32 longest responses", None, least=1
    )


@dataclass(frozen=True, kw_only=True)
class WithDrawing(WithThinking, WithServer, WithSet, ModelOptions):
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
        require_share("--top-p", self.top_p)


@dataclass(frozen=True, kw_only=True)
class WithSampling(WithDrawing, WorkerOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class WithGrader(WithAnswers):
    grader: str = option(
        "auto uses choice for multiple choice, and math otherwise",
        "auto",
        choices=("auto", "math", "choice", "exact"),
    )


@dataclass(frozen=True, kw_only=True)
class WithReplay(WithSet, WorkerOptions):
    batch_tokens: int | None = option("tokens replayed at once; 2048 on CPU, 16384 on a GPU", None, least=1)
    skip_long: bool = option("leave out traces that exceed the model's context, instead of stopping", False)


@dataclass(frozen=True, kw_only=True)
class WithExtraction(WithReplay):
    backend: str | None = option(
        "the library that reads the activations; by default hooks",
        None,
        choices=("hooks", "nnsight", "transformer-lens"),
    )
    signals: tuple[str, ...] = option(f"signals to store: {', '.join(SIGNALS)}, or your own", DEFAULT_SIGNALS)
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
class WithPatterns(Options):
    confidence_window: int | None = option("tokens in the start, middle and end; by default thirds", None, least=1)
    confidence_high: float | None = option("'high' is above this; by default the top third", None)
    confidence_low: float | None = option("'low' is below this; by default the bottom third", None)
    confidence_change: float | None = option("a rise or fall is larger than this; by default the median", None, least=0)


@dataclass(frozen=True, kw_only=True)
class WithProbing(WithPatterns, WithSeed, WithDevice):
    select: str = option(
        "the AUC that chooses the probe; auto is within-problem if 20 problems have both outcomes",
        "auto",
        choices=("auto", "pooled", "within-problem"),
    )
    cut_off: str = option("what to do with traces that were cut off", "exclude", choices=("exclude", "wrong"))
    labels: Path | None = option("a file of your own labels by trace id, to probe in place of correctness", None)
    label_column: str | None = option("its column of labels; by default label", None)
    positive: tuple[str, ...] | None = option(
        "the classes that count as positive, unless they are true and false", None
    )
    classifier: object | None = option("a scikit-learn classifier to fit in place of ours", None, python_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.labels and (self.label_column or self.positive):
            raise ProbekitError("--label-column and --positive need --labels, the file that holds them.")
        if self.labels and self.cut_off == "wrong":
            raise ProbekitError("With --labels, a trace that was cut off keeps its own label. Drop --cut-off.")
