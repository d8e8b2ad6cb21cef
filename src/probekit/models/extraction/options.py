"""The options of `extract`."""

from probekit.core.errors import ProbekitError
from probekit.core.options import Address, Options, option
from probekit.core.vocabulary import DEFAULT_POOLS, DEFAULT_SIGNALS, SEQUENCE_POOLS, SIGNALS, VECTOR_POOLS
from probekit.data.options import PromptOptions, TraceOptions
from probekit.models.options import ModelOptions
from probekit.models.runtime.options import RayOptions, ShardOptions


class ReplayOptions(Options):
    batch_tokens: int | None = option("tokens replayed at once; 2048 on CPU, 16384 on a GPU", None, least=1)
    skip_long: bool = option("leave out traces that exceed the model's context, instead of stopping", False)


class SignalOptions(Options):
    signals: tuple[str, ...] = option(f"signals to store: {', '.join(SIGNALS)}, or your own", DEFAULT_SIGNALS)
    layers: tuple[int, ...] | None = option("blocks, from 0, or from -1 backwards; by default all", None)
    pool: tuple[str, ...] = option("spans of tokens to pool over", DEFAULT_POOLS, choices=VECTOR_POOLS + SEQUENCE_POOLS)
    first_tokens: int = option("tokens in the `first` span", 16, least=1)
    attention_rows: bool = option("store raw attention rows too", False)
    ig_target: str = option("the span whose log-probability IG explains", "first", choices=("first", "answer"))
    ig_steps: int = option("points on IG's path", 32, least=2)
    backend: str | None = option(
        "the library that reads the activations; by default hooks",
        None,
        choices=("hooks", "nnsight", "transformer-lens"),
    )

    def check(self) -> None:
        if self.attention_rows and "attention" not in self.signals:
            raise ProbekitError("--attention-rows needs the attention signal. Add it to --signals.")


class ExtractOptions(Options):
    """Replay traces through a model, and store its internal signals."""

    source: TraceOptions
    out: Address | None = option("the Zarr store, as a path or URL; by default activations/NAME.zarr", None)
    loading: ModelOptions
    prompting: PromptOptions
    capture: SignalOptions
    replay: ReplayOptions
    ray: RayOptions = RayOptions()
    array: ShardOptions = ShardOptions()

    @property
    def unanswered(self) -> bool:
        """If only the prompts are pooled, the questions need no responses."""
        return self.capture.pool == ("prompt",)
