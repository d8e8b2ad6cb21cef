"""The options for sampling, and those of `generate`."""

import re
from pathlib import Path

from probekit.core.errors import ProbekitError
from probekit.core.options import Options, option, seed_option
from probekit.core.vocabulary import THINKING_MODES
from probekit.data.memory import MemoryTable
from probekit.data.options import SETS, PromptOptions, SetOptions, ThinkingTagOptions
from probekit.data.prompts import PLACEHOLDER
from probekit.models.options import ModelOptions
from probekit.models.runtime.options import RayOptions, ShardOptions

# The choices of --engine, each with what makes it from an `EngineSetup`. Importing those here would import torch.
ENGINES = {
    "local": "probekit.engines.kinds.local:LocalEngine.of",
    "vllm": "probekit.engines.kinds.vllm:VllmEngine",
}
_LEAST_REPLY = 16  # tokens beyond a thinking budget, for the tags and the shortest answer
_NOT_FOR_VLLM = ("model", "revision", "dtype", "tokenizer", "load-format", "generation-config")


class ThinkingOptions(Options):
    thinking: str | None = option(
        "how the model's turn begins: full switches thinking on, and none off; priority opens it with a sentence that "
        "puts --priority first; metacognition has the model first write a note on the task and its strategy, which "
        "empty-metacognition leaves empty. By default as its chat template has it",
        None,
        choices=THINKING_MODES,
    )
    thinking_budget: int | None = option(
        "after this many tokens of thinking, close it and let the model answer; they count towards --max-new-tokens. "
        "Not with --server",
        None,
        least=1,
    )
    priority: str | None = option(
        "with --thinking priority, the preference that comes first, such as harmlessness; by default helpfulness", None
    )
    templates: Path | None = option("a folder of prompts that replace ours; see `probekit templates`", None)
    marks: ThinkingTagOptions = ThinkingTagOptions()

    def check(self) -> None:
        if self.priority is not None and (self.thinking != "priority" or not self.priority.strip()):
            raise ProbekitError("--priority names a preference, such as harmlessness, and needs --thinking priority.")


class ReplyOptions(Options):
    prefill: str | None = option(f"begin each reply with this text, which may hold {PLACEHOLDER}", None)
    stop_at: tuple[str, ...] | None = option(r"end a response once it holds one of these; \n is a line break", None)

    def check(self) -> None:
        if "" in (self.stop_at or ()):
            raise ProbekitError("--stop-at has an empty string, which would end every response at once. Leave it out.")


class SamplingOptions(Options):
    samples: int = option("responses for each problem", 8, least=1)
    max_new_tokens: int = option(
        "the longest response, with its thinking; the model's context also limits it. A response that reaches it is "
        "cut off, and gets no label",
        16384,
        least=1,
    )
    temperature: float = option("the sampling temperature; 0 is greedy", 1.0, least=0)
    top_p: float = option("sample from the likeliest tokens that reach this probability", 1.0, share=True)
    top_k: int | None = option("sample from this many likeliest tokens; by default all", None, least=1)
    seed: int = seed_option()
    batch_size: int | None = option(
        "responses sampled at once; by default as many as fit, 1024 on vLLM, or 32 on a server", None, least=1
    )
    prompting: PromptOptions = PromptOptions()
    mode: ThinkingOptions = ThinkingOptions()

    def check(self) -> None:
        budget = self.mode.thinking_budget
        if budget and budget + _LEAST_REPLY > self.max_new_tokens:
            raise ProbekitError(
                f"--thinking-budget {budget} leaves no room for an answer within --max-new-tokens "
                f"{self.max_new_tokens}, which counts the thinking too. Lower the budget, or raise the limit to "
                f"{budget + _LEAST_REPLY} or more."
            )


class ServerOptions(Options):
    server: str | None = option(
        "sample on this OpenAI-style server, such as http://localhost:8000/v1. It must run --model, and its key comes "
        "from PROBEKIT_API_KEY",
        None,
    )
    server_model: str | None = option("the model's name on the server, if that is not --model", None)
    retries: int = option("with --server, further tries of a request that fails", 6, least=0)
    timeout: float = option("with --server, the seconds that one try may take", 3600.0, least=0.01)

    def check(self) -> None:
        if self.server_model and not self.server:
            raise ProbekitError("--server-model needs --server.")


class EngineOptions(Options):
    engine: str = option(
        "what samples: our own sampler, or a vLLM that we start and stop, which is faster on a GPU",
        "local",
        choices=ENGINES,
    )
    vllm_python: Path | None = option(
        "with --engine vllm, the Python that has vLLM, which needs no probekit; by default PROBEKIT_VLLM_PYTHON, or "
        "else this one, or else the one beside `vllm` on the PATH",
        None,
    )
    vllm_options: tuple[str, ...] = option(
        "flags of `vllm serve`, without their dashes, such as tensor-parallel-size=2 enforce-eager", ()
    )

    @property
    def enabled(self) -> bool:
        return self.engine == "vllm"

    @property
    def vllm_flags(self) -> list[str]:
        pairs = (each.strip().lstrip("-").partition("=") for each in self.vllm_options)
        return [f"--{name.replace('_', '-')}{equals}{value}" for name, equals, value in pairs]

    def check(self) -> None:
        if not self.enabled and (self.vllm_python or self.vllm_options):
            raise ProbekitError("--vllm-python and --vllm-options need --engine vllm.")
        for name in (each[2:].partition("=")[0] for each in self.vllm_flags):
            if name in _NOT_FOR_VLLM:
                raise ProbekitError(f"probekit sets vLLM's {name} itself. Drop it from --vllm-options.")
            if not re.fullmatch(r"[a-z][\w.-]*", name):
                raise ProbekitError(f"--vllm-options takes words such as max-num-seqs=64, and not {name!r}.")

    def require_no_server(self, remote: ServerOptions) -> None:
        if self.engine != "local" and remote.server:
            raise ProbekitError(
                f"--engine {self.engine} starts an engine, and --server uses one that is running. Give one of them."
            )


class GenerateOptions(Options):
    """Sample responses to a set of problems."""

    problems: tuple[str | MemoryTable, ...] = option(SETS, positional=True)
    out: Path = option("the JSONL file of traces")
    sets: SetOptions
    loading: ModelOptions
    sampling: SamplingOptions
    reply: ReplyOptions
    remote: ServerOptions
    vllm: EngineOptions
    ray: RayOptions
    array: ShardOptions

    def check(self) -> None:
        self.vllm.require_no_server(self.remote)
        if self.vllm.engine != "local" and self.ray.enabled:
            raise ProbekitError(
                f"--engine {self.vllm.engine} needs no --workers. Give --shard, or --vllm-options "
                "tensor-parallel-size=N."
            )
        if self.remote.server and self.ray.enabled:
            raise ProbekitError("--server needs no --workers. Set how many requests run at once with --batch-size.")
