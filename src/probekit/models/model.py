"""A causal language model, as the rest of probekit sees it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from probekit.core.cache import cache_key
from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.core.memory import release_memory
from probekit.models.architectures import UNREADABLE, may_pack
from probekit.models.backends import TorchHooks, backend_named
from probekit.models.checkpoints import Checkpoint
from probekit.models.cpu import use_onednn
from probekit.models.devices import choose_device, choose_device_map, choose_dtype, total_memory
from probekit.models.extensions import registered_architecture
from probekit.models.fingerprints import files_digest, weight_digests
from probekit.models.half_weights import half_weight_bytes, is_saved_as_declared, load_half_weights, should_stay_half
from probekit.models.parts import Parts
from probekit.models.quantisation import keep_differentiable, quantisation_of, weight_bytes
from probekit.models.runners.base import Runner
from probekit.models.runners.choice import choose_runner
from probekit.models.sizes import Sizes
from probekit.models.structure import find_structure
from probekit.store.migrations.identities import with_earlier

_WORTH_RELEASING = 10**8  # bytes of weights; a collection takes a good part of a second


class Model:
    """The config and tokenizer load at once. The weights load when they are first needed."""

    def __init__(
        self,
        source: str | Checkpoint,
        revision: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        backend: str | None = None,
        spread: bool = False,
        is_updated: bool = False,
    ) -> None:
        """With `spread`, it uses every visible GPU even if it fits one. `is_updated` is for weights in training."""
        self.device = choose_device(device)
        self.dtype = choose_dtype(dtype, self.device)
        self.dtype_name = str(self.dtype).removeprefix("torch.")
        self.backend_name = backend or "hooks"
        self._backend = backend_named(self.backend_name)
        self.checkpoint = checkpoint = Checkpoint(source, revision) if isinstance(source, str) else source
        self.name, self.revision = checkpoint.name, checkpoint.revision
        self.tokenizer, self.stop_ids = checkpoint.tokenizer, checkpoint.stop_ids
        self.config, self.context_length = checkpoint.config.get_text_config(), checkpoint.context_length
        if cause := UNREADABLE.get(self.config.model_type):
            raise ProbekitError(f"{self.name} cannot be read: {cause}. Choose a model of another type.")
        self.quantisation = quantisation_of(checkpoint.config, self.name, self.device)
        self.is_exact = self.dtype == torch.float32 and (not self.quantisation or self.quantisation.is_plain)
        self.has_gradients = not self.quantisation or self.quantisation.has_gradients
        skeleton = checkpoint.skeleton()
        self.structure = find_structure(skeleton, self.name, registered_architecture(checkpoint.config.model_type))
        self.layers = len(self.structure.blocks)
        self.sizes = Sizes.of(self.config, self.structure, self.dtype.itemsize)
        self.weight_bytes = weight_bytes(skeleton, self.structure, self.dtype, self.quantisation)
        is_plain = self.device.type == "cpu" and not (self.quantisation or is_updated)
        is_ours = self.backend_name != "transformer-lens"  # which wraps the layers in its own
        self._stays_half = is_plain and is_ours and should_stay_half(checkpoint, self.dtype, self.weight_bytes)
        self._is_widened = self._stays_half and self.dtype == torch.float32
        if self._is_widened:
            self.weight_bytes = half_weight_bytes(skeleton)
        self._device_map = choose_device_map(self.device, self.weight_bytes, spread)
        self.may_pack = may_pack(self.config)
        self.asynchronous = self.device.type == "cuda"  # so the host should queue work, and not wait for it
        self.batch_tokens = 2048 if self.device.type == "cpu" else 16384  # enough to keep the device busy
        self.batch_rows = 128 if self.device.type == "cpu" else 512  # the same, when sampling
        self.head_tokens = 256 if self.device.type == "cpu" else 1024  # in one slice for the output head
        self.backward_tokens = self.batch_tokens // 4  # a backward pass keeps the activations of every layer

    @cached_property
    def runner(self) -> Runner:
        if self._is_widened:
            network = load_half_weights(self.checkpoint)
        else:
            network = self.checkpoint.load_weights(self.dtype, self._device_map)
        parts = Parts(network, self.structure)
        if self.quantisation:  # its first pass may rewrite the weights
            keep_differentiable(network)
            _, self._digest_as_loaded = weight_digests(parts)
        else:
            use_onednn(network, self._is_widened, self._stays_half and is_saved_as_declared(self.checkpoint))
        runner = choose_runner(parts, self.checkpoint, self.may_pack, self.is_exact, self.batch_tokens)
        for note in runner.notes:
            warn(f"{self.name}: {note}")
        return runner

    @property
    def network(self) -> Any:
        return self.runner.parts.network

    @cached_property
    def backend(self) -> TorchHooks:
        _ = self.weight_settings  # before a library adds weights of its own
        return self._backend(self.runner)

    @cached_property
    def devices(self) -> list[torch.device]:
        """Those that hold the weights, or will."""
        spread = self._device_map == "balanced"
        return [torch.device("cuda", i) for i in range(torch.cuda.device_count())] if spread else [self.device]

    @property
    def spare_bytes(self) -> int:
        """Beside the weights. It is from total memory, not free memory, so that a rerun plans the same way."""
        return sum(map(total_memory, self.devices)) - self.weight_bytes

    def unload(self) -> None:
        is_large = "runner" in vars(self) and self.weight_bytes > _WORTH_RELEASING
        for name in ("runner", "backend"):
            vars(self).pop(name, None)
        if is_large:
            release_memory()

    @property
    def is_loaded(self) -> bool:
        return "runner" in vars(self) or self.checkpoint.in_memory

    @property
    def input_device(self) -> torch.device:
        return self.runner.parts.device

    @contextmanager
    def stopping_after(self, layer: int | None) -> Iterator[None]:
        """Leave the `with` block once a pass is through this layer and its hooks. None runs every layer."""
        if layer is None:
            yield
            return
        block = self.network.get_submodule(self.structure.blocks[layer])
        with block.register_forward_hook(_stop), suppress(_StopForward):
            yield

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., vocab] float32 logits, as the model's own forward pass gives them."""
        return self.runner.parts.logits(hidden)

    @cached_property
    def weight_settings(self) -> dict[str, str]:
        """What a file records of the weights, under `weights`."""
        parts = self.runner.parts
        if self.quantisation:
            return with_earlier("weights", files_digest(self.checkpoint.weight_files), self._digest_as_loaded)
        return with_earlier("weights", *weight_digests(parts))

    @property
    def fingerprint(self) -> str:
        return self.weight_settings["weights"]

    @property
    def identity(self) -> str:
        """Of all that decides its output for given tokens."""
        return cache_key(weights=self.fingerprint, dtype=self.dtype_name, config=self.checkpoint.config_settings)

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        return self.checkpoint.vocabulary_digest


class _StopForward(Exception):
    """The rest of the forward pass is not needed."""


def _stop(*_: object) -> None:
    raise _StopForward
