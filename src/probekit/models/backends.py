"""The libraries through which a block's values are read: torch's own hooks, nnsight or TransformerLens.

Each wraps a network that probekit owns, and leaves attention to `attention.py`. So all three pack batches, and
none builds a [token, token] matrix. The libraries are imported late, because importing nnsight patches torch.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from torch import Tensor

from probekit.errors import ProbekitError, missing_extra
from probekit.models.architectures import Architecture
from probekit.models.extensions import OwnSignal, own_signals


class Tap(NamedTuple):
    layer: int
    signal: str
    read: Callable[[Tensor], None]


def sites() -> list[str]:
    """The signals that a tap can read. Ours are in the order in which a block reaches them."""
    return ["neurons", "mlp", "residual", *own_signals()]


class Hooks:
    def __init__(self, network: Any, architecture: Architecture) -> None:
        self._blocks = network.get_decoder().get_submodule(architecture.blocks)
        self._paths = {"neurons": architecture.down_projection or "", "mlp": architecture.mlp, "residual": ""}

    def run(self, forward: Callable[[], None], taps: Sequence[Tap]) -> None:
        """Call `forward`, and show each tap its values as they pass. Taps come in the order of the pass."""
        with ExitStack() as hooks:
            for tap in taps:
                hooks.enter_context(self._module(tap).register_forward_hook(partial(self._show, tap)))
            forward()

    def _module(self, tap: Tap) -> Any:
        block = self._blocks[tap.layer]
        if tap.signal in self._paths:
            return block.get_submodule(self._paths[tap.signal])
        try:
            return block.get_submodule(own_signals()[tap.signal].module)
        except AttributeError as error:
            names = ", ".join(name for name, _ in block.named_modules() if name)
            raise ProbekitError(f"The signal {tap.signal} cannot be read: {error}. A block has: {names}.") from None

    @staticmethod
    def _show(tap: Tap, _: object, inputs: tuple[Tensor, ...], output: Any) -> None:
        values = _first(inputs if tap.signal == "neurons" else output)
        if own := own_signals().get(tap.signal):
            values = _transformed(tap.signal, own, values)
        tap.read(values)


class Nnsight(Hooks):
    def __init__(self, network: Any, architecture: Architecture) -> None:
        from nnsight import NNsight

        super().__init__(network, architecture)
        self._wrapped = NNsight(network)
        self._envoys = {envoy._module: envoy for envoy in self._wrapped.modules()}

    def run(self, forward: Callable[[], None], taps: Sequence[Tap]) -> None:
        envoys = [self._envoys[self._module(tap)] for tap in taps]
        with self._wrapped.trace(forward, fn=lambda call: call()):
            for tap, envoy in zip(taps, envoys, strict=True):
                tap.read(envoy.input if tap.signal == "neurons" else _first(envoy.output))


class TransformerLens(Hooks):
    _POINTS = (("neurons", "mlp.out.hook_in"), ("mlp", "mlp.hook_out"), ("residual", "hook_out"))

    def __init__(self, network: Any, architecture: Architecture) -> None:
        # Its usual loader would run `pip install torchvision` for a multimodal model, and so replace torch.
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        config = network.get_decoder().config
        implementation = config._attn_implementation
        try:
            self._bridge = build_bridge_from_module(network, type(network).__name__, hf_config=network.config)
        except ValueError as error:
            raise ProbekitError(f"TransformerLens cannot wrap this model: {error} Use --backend hooks.") from None
        for block in self._bridge.blocks:  # its own attention is eager, and knows nothing of packing
            for part in block.attn.modules():
                if (original := getattr(part, "original_component", None)) is not None:
                    vars(part)["forward"] = original.forward  # it would pass an assignment on
            block.attn.original_component.config._attn_implementation = implementation
        config._attn_implementation = implementation

    def run(self, forward: Callable[[], None], taps: Sequence[Tap]) -> None:
        points = dict(self._POINTS)
        hooks = [
            (f"blocks.{tap.layer}.{points[tap.signal]}", lambda values, hook, read=tap.read: read(values))
            for tap in taps
        ]
        with self._bridge.hooks(fwd_hooks=hooks):
            forward()


def backend_named(name: str) -> type[Hooks]:
    if name != "hooks" and not find_spec(name.replace("-", "_")):
        raise missing_extra(f"--backend {name}", name)
    return {"hooks": Hooks, "nnsight": Nnsight, "transformer-lens": TransformerLens}[name]


def _transformed(name: str, signal: OwnSignal, values: Tensor) -> Tensor:
    """[batch, token, feature]. The transform gets a copy, so it cannot change what the model computes."""
    rows = values.flatten(0, 1).float().clone() if values.ndim == 3 else None
    found = signal.transform(rows) if signal.transform and rows is not None else rows
    if rows is None or not isinstance(found, Tensor) or found.shape[:1] != rows.shape[:1]:
        raise ProbekitError(
            f"The signal {name} needs a module whose output is [batch, token, width], and a transform that gives a "
            "tensor with a row for each of its rows."
        )
    return found.reshape(*values.shape[:2], -1)


def _first(values: Tensor | tuple[Tensor, ...]) -> Tensor:
    return values[0] if isinstance(values, tuple) else values
