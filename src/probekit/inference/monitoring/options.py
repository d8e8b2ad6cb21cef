"""The options of `monitor` and `score`."""

from pathlib import Path
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.core.options import Options, option
from probekit.data.memory import MemoryTable
from probekit.data.options import SET, PromptOptions, SetOptions, TraceOptions
from probekit.engines.options import EngineOptions, ReplyOptions, ServerOptions, ThinkingOptions
from probekit.models.extraction.options import ReplayOptions
from probekit.models.options import ModelOptions
from probekit.models.runtime.options import RayOptions
from probekit.probes.options import PROBE_HELP

_AS_TRAINED = "; by default as in the probe's traces, or"


def transfer_option() -> Any:
    return option("use the probe although the model, the dtype or the prompt is not its own", False)


def stop_option() -> Any:
    return option("close the thinking once the exit probe says that the answer has settled", None, choices=("think",))


def require_own_engine(stop: str | None, remote: ServerOptions) -> None:
    if stop in ("abandon", "think") and remote.server:
        raise ProbekitError(f"--stop {stop} needs live scores. Use --engine vllm in place of --server.")


class ProbeSamplingOptions(Options):
    """Whatever is not given is as it was for the traces that trained the probe."""

    seed: int | None = option(f"seed of every random choice{_AS_TRAINED} 0", None, least=0)
    max_new_tokens: int | None = option(f"the longest response{_AS_TRAINED} 16384", None, least=1)
    temperature: float | None = option(f"0 is greedy{_AS_TRAINED} 1", None, least=0)
    top_p: float | None = option(
        f"sample from the likeliest tokens that reach this probability{_AS_TRAINED} 1", None, share=True
    )
    top_k: int | None = option(f"sample from this many likeliest tokens{_AS_TRAINED} all", None, least=1)
    prompting: PromptOptions
    mode: ThinkingOptions
    reply: ReplyOptions


class MonitorOptions(Options):
    """Stream an answer with the running probability that it will be right."""

    probe: Path | Any = option(PROBE_HELP)
    transfer: bool = transfer_option()
    stop: str | None = stop_option()
    prompt: str | None = option("the question to answer", None)
    prompts: str | MemoryTable | None = option(f"several questions: a .txt file with one on each line, or {SET}", None)
    samples: int = option("responses for each question", 1, least=1)
    batch_size: int = option("responses sampled at once; in a shell, more than one needs --json", 1, least=1)
    on_event: Any = option("a function that is given each token and trace", None)
    sets: SetOptions
    loading: ModelOptions
    sampling: ProbeSamplingOptions
    remote: ServerOptions
    vllm: EngineOptions

    def check(self) -> None:
        self.vllm.require_no_server(self.remote)
        require_own_engine(self.stop, self.remote)
        if self.prompt is not None and (self.prompts is not None or not self.prompt.strip()):
            raise ProbekitError("Give either --prompt with a question, or --prompts with a file.")
        if self.prompt is None and self.prompts is None:
            if not self.loading.is_loaded:
                raise ProbekitError("Give --prompt with a question, or --prompts with a file.")
            sampling = self.sampling.keywords() | {"server": self.remote.server, "templates": None}
            sampling |= {"stop": self.stop, "engine": self.vllm.enabled or None}
            given = [name for name, value in sampling.items() if value is not None]
            if given:
                raise ProbekitError(f"Without a prompt, your own model.generate does the sampling. Drop {given[0]}.")
        if self.remote.server and self.batch_size > 1:
            raise ProbekitError("With --server, responses are followed one at a time. Leave --batch-size out.")
        if self.on_event is not None and not callable(self.on_event):
            raise ProbekitError("on_event must be a function of one event.")


class ScoreOptions(Options):
    """Add a probe's score, such as the probability of being right, to each trace."""

    source: TraceOptions
    probe: Path | Any = option(PROBE_HELP)
    out: Path = option("the JSONL file of scored traces")
    transfer: bool = transfer_option()
    loading: ModelOptions
    prompting: PromptOptions
    replay: ReplayOptions
    ray: RayOptions
