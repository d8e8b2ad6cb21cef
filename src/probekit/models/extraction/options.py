"""The options of `extract`."""

from probekit.core.options import Address, Options, option
from probekit.data.options import PromptOptions, TraceOptions
from probekit.models.options import ModelOptions
from probekit.models.runtime.options import RayOptions, ShardOptions
from probekit.models.signals.options import SignalOptions


class ReplayOptions(Options):
    batch_tokens: int | None = option(
        "tokens replayed at once, by default 2048 on a CPU and 16384 on a GPU; fewer need less memory", None, least=1
    )
    skip_long: bool = option("leave out traces that exceed the model's context, instead of stopping", False)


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
