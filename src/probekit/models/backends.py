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

from probekit.core.errors import ProbekitError, missing_extra
from probekit.models.architectures import Architecture
from probekit.models.extensions import custom_signals


class Hook(NamedTuple):
    layer: int
    signal: str
    read: Callable[[Tensor], None]


def sites() -> list[str]:
    """The signals that a hook can read. Ours are in the order in which a block reaches them."""
    return ["neurons", "mlp", "residual", *custom_signals()]


class TorchHooks:
    def __init__(self, network: Any, architecture: Architecture) -> None:
        self._blocks = network.get_decoder().get_submodule(architecture.blocks)
        self._paths = {"neurons": architecture.down_projection or "", "mlp": architecture.mlp, "residual": ""}

    def run(self, forward: Callable[[], None], hooks: Sequence[Hook]) -> None:
        """Call `forward`, and give each hook its values. Hooks come in the order of the pass."""
        with ExitStack() as handles:
            for hook in hooks:
                handles.enter_context(self._module(hook).register_forward_hook(partial(_on_forward, hook)))
            forward()

    def _module(self, hook: Hook) -> Any:
        block = self._blocks[hook.layer]
        if hook.signal in self._paths:
            return block.get_submodule(self._paths[hook.signal])
        try:
            return block.get_submodule(custom_signals()[hook.signal].module)
        except AttributeError as error:
            names = ", ".join(name for name, _ in block.named_modules() if name)
            raise ProbekitError(f"The signal {hook.signal} cannot be read: {error}. A block has: {names}.") from None


class Nnsight(TorchHooks):
    def __init__(self, network: Any, architecture: Architecture) -> None:
        from nnsight import NNsight

        super().__init__(network, architecture)
        self._wrapped = NNsight(network)
        self._envoys = {envoy._module: envoy for envoy in self._wrapped.modules()}

    def run(self, forward: Callable[[], None], hooks: Sequence[Hook]) -> None:
        envoys = [self._envoys[self._module(hook)] for hook in hooks]
        with self._wrapped.trace(forward, fn=lambda call: call()):
            for hook, envoy in zip(hooks, envoys, strict=True):
                hook.read(envoy.input if hook.signal == "neurons" else _first(envoy.output))


class TransformerLens(TorchHooks):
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

    def run(self, forward: Callable[[], None], hooks: Sequence[Hook]) -> None:
        points = {"neurons": "mlp.out.hook_in", "mlp": "mlp.hook_out", "residual": "hook_out"}
        handles = [
            (f"blocks.{each.layer}.{points[each.signal]}", lambda values, hook, read=each.read: read(values))
            for each in hooks
        ]
        with self._bridge.hooks(fwd_hooks=handles):
            forward()


def backend_named(name: str) -> type[TorchHooks]:
    if name != "hooks" and not find_spec(name.replace("-", "_")):
        raise missing_extra(f"--backend {name}", name)
    return {"hooks": TorchHooks, "nnsight": Nnsight, "transformer-lens": TransformerLens}[name]


def _on_forward(hook: Hook, _: object, inputs: tuple[Tensor, ...], output: Any) -> None:
    values = _first(inputs if hook.signal == "neurons" else output)
    hook.read(_transformed(hook.signal, values) if hook.signal in custom_signals() else values)


def _transformed(name: str, values: Tensor) -> Tensor:
    """[batch, token, feature]. The transform gets a copy, so it cannot change what the model computes."""
    transform = custom_signals()[name].transform
    rows = values.flatten(0, 1).float().clone() if values.ndim == 3 else None
    found = transform(rows) if transform and rows is not None else rows
    if rows is None or not isinstance(found, Tensor) or found.shape[:1] != rows.shape[:1]:
        raise ProbekitError(
            f"The signal {name} needs a module whose output is [batch, token, width], and a transform that gives a "
            "tensor with a row for each of its rows."
        )
    return found.reshape(*values.shape[:2], -1)


def _first(values: Tensor | tuple[Tensor, ...]) -> Tensor:
    return values[0] if isinstance(values, tuple) else values
