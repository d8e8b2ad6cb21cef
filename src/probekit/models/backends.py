"""The libraries through which a block's values are read: torch's own hooks, nnsight or TransformerLens.

Each wraps a network that probekit owns, and leaves attention to its runner. So all three use the same batches and
memory. The libraries are imported late, because importing nnsight patches torch.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from probekit.core.errors import ProbekitError, missing_extra
from probekit.models.devices import raise_if_from_device
from probekit.models.runners.base import Runner
from probekit.models.runners.choice import MODEL_ERRORS
from probekit.models.structure import HookPoint, Structure

_LENS_POINTS = {"neurons": "mlp.out.hook_in", "mlp": "mlp.hook_out", "residual": "hook_out"}


class Hook(NamedTuple):
    layer: int
    signal: str  # the name of a hook point, unless it has a `module`
    read: Callable[[Tensor], None]  # takes [row * token, width] values, which the model may go on to change
    module: str | None = None  # a path from the block; `read` then takes its output in the shape that it has


def run_hooked(network: Any, structure: Structure, forward: Callable[[], None], hooks: Sequence[Hook]) -> None:
    """Call `forward`, and give each hook its values."""
    with ExitStack() as handles:
        for hook in hooks:
            modules, side = _modules(network, structure, hook)
            on_forward = partial(_on_forward, hook, structure, side, len(modules), [])
            for module in modules:
                handles.enter_context(module.register_forward_hook(on_forward))
        forward()


class TorchHooks:
    def __init__(self, runner: Runner) -> None:
        self._network, self._structure = runner.parts.network, runner.parts.structure

    def run(self, forward: Callable[[], None], hooks: Sequence[Hook]) -> None:
        run_hooked(self._network, self._structure, forward, hooks)


class Nnsight(TorchHooks):
    def __init__(self, runner: Runner) -> None:
        from nnsight import NNsight

        super().__init__(runner)
        self._wrapped = NNsight(self._network)
        self._envoys = {envoy._module: envoy for envoy in self._wrapped.modules()}

    def run(self, forward: Callable[[], None], hooks: Sequence[Hook]) -> None:
        points = list(self._structure.hook_points)  # nnsight must be asked in the order of the pass
        hooks = sorted(hooks, key=lambda hook: (hook.layer, points.index(hook.signal)))
        places = [_modules(self._network, self._structure, hook) for hook in hooks]
        with self._wrapped.trace(forward, fn=lambda call: call()):
            for hook, (modules, side) in zip(hooks, places, strict=True):
                values = [_first(getattr(self._envoys[module], side)) for module in modules]
                hook.read(by_token(sum(values[1:], values[0]), self._structure))


class TransformerLens(TorchHooks):
    """It has its own idea of each type's parts, so what it reads is first compared with torch's hooks."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        expected = self._sample(runner, super().run)
        try:
            self._wrap(runner)
            found = self._sample(runner, self.run)
        except (*MODEL_ERRORS, NotImplementedError) as error:
            raise_if_from_device(error)
            raise ProbekitError(f"TransformerLens cannot wrap this model: {error} Use --backend hooks.") from None
        if len(found) != len(expected) or not all(map(_alike, found, expected)):
            raise ProbekitError("TransformerLens reads other values than this model's own. Use --backend hooks.")

    def run(self, forward: Callable[[], None], hooks: Sequence[Hook]) -> None:
        def read(own: Hook, values: Tensor, hook: object) -> None:
            own.read(by_token(values, self._structure))

        handles = [(f"blocks.{each.layer}.{_LENS_POINTS[each.signal]}", partial(read, each)) for each in hooks]
        with self._bridge.hooks(fwd_hooks=handles):
            forward()

    def _wrap(self, runner: Runner) -> None:
        # Its usual loader would run `pip install torchvision` for a multimodal model, and so replace torch.
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        network, config = self._network, runner.parts.decoder.config
        implementation = config._attn_implementation
        self._bridge = build_bridge_from_module(network, type(network).__name__, hf_config=network.config)
        for attention in (block.attn for block in self._bridge.blocks if hasattr(block, "attn")):
            for part in attention.modules():  # its own attention is eager, and knows nothing of packing
                original = getattr(part, "original_component", None)
                if original is not None:
                    vars(part)["forward"] = original.forward  # it would pass an assignment on
            attention.original_component.config._attn_implementation = implementation
        config._attn_implementation = implementation

    @torch.no_grad()
    def _sample(self, runner: Runner, run: Callable[[Callable[[], Any], Sequence[Hook]], None]) -> list[Tensor]:
        values, layout = list[Tensor](), runner.lay_out([(np.arange(5, 9), np.arange(9, 13))])
        read = [(layer, signal) for signal in _LENS_POINTS for layer in self._structure.layers_with(signal)]
        run(partial(runner.replay, layout), [Hook(*each, lambda rows: values.append(rows.clone())) for each in read])
        return values


def backend_named(name: str) -> type[TorchHooks]:
    if name != "hooks" and not find_spec(name.replace("-", "_")):
        raise missing_extra(f"--backend {name}", name)
    return {"hooks": TorchHooks, "nnsight": Nnsight, "transformer-lens": TransformerLens}[name]


def _modules(network: Any, structure: Structure, hook: Hook) -> tuple[list[Any], str]:
    block = network.get_submodule(structure.blocks[hook.layer])
    point = structure.hook_points[hook.signal][hook.layer] if hook.module is None else HookPoint((hook.module,))
    try:
        return list(map(block.get_submodule, point.paths)), point.side
    except AttributeError as error:
        names = ", ".join(name for name, _ in block.named_modules() if name)
        raise ProbekitError(
            f"The signal {hook.signal} cannot be read in layer {hook.layer}: {error}. A block has: {names}."
        ) from None


def _on_forward(
    hook: Hook, structure: Structure, side: str, count: int, seen: list[Tensor], _: object, inputs: Any, output: Any
) -> None:
    seen.append(_first(inputs if side == "input" else output))
    if len(seen) == count:
        values = sum(seen[1:], seen[0])
        seen.clear()
        hook.read(by_token(values, structure) if hook.module is None else values)


def by_token(values: Tensor, structure: Structure) -> Tensor:
    """Several residual streams go side by side."""
    if values.ndim == 4:
        values = (values.movedim(0, 2) if structure.streams_first else values).flatten(2)
    return values.flatten(0, -2)


def _alike(found: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-4 if expected.dtype == torch.float32 else 5e-2
    return found.shape == expected.shape and bool(
        (found - expected).float().norm() <= tolerance * expected.float().norm()
    )


def _first(values: Tensor | tuple[Tensor, ...]) -> Tensor:
    return values[0] if isinstance(values, tuple | list) else values
