"""A causal language model, as the rest of probekit sees it."""

import copy
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.models.architectures import ARCHITECTURES, Sizes
from probekit.models.attention import IMPLEMENTATION, AttentionCall, Observe, Packing
from probekit.models.backends import TorchHooks, backend_named
from probekit.models.cache import KVCache
from probekit.models.checkpoints import Checkpoint
from probekit.models.cpu import use_onednn
from probekit.models.devices import choose_device, choose_device_map, choose_dtype
from probekit.models.extensions import architecture_of


class Model:
    """The config and tokenizer load at once. The weights load when they are first needed."""

    def __init__(
        self,
        source: str | Checkpoint,
        revision: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        backend: str | None = None,
    ) -> None:
        self.device = choose_device(device)
        self.dtype = choose_dtype(dtype, self.device)
        self.dtype_name = str(self.dtype).removeprefix("torch.")
        self.backend_name = backend or "hooks"
        self._backend = backend_named(self.backend_name)
        self.checkpoint = checkpoint = Checkpoint(source, revision) if isinstance(source, str) else source
        self.name, self.revision = checkpoint.name, checkpoint.revision
        self.tokenizer, self.stop_ids = checkpoint.tokenizer, checkpoint.stop_ids
        self.architecture = architecture_of(checkpoint.config.model_type, self.name)
        self.config = checkpoint.config.get_text_config()
        self.layers: int = self.config.num_hidden_layers
        self.sizes = Sizes.of(self.config, self.dtype.itemsize)
        self.context = checkpoint.context
        if (getattr(self.config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
            raise ProbekitError(
                f"{self.name} uses LongRoPE, under which a token's values depend on the longest trace in its "
                "batch. Choose a model with another kind of rotary embedding."
            )
        self.asynchronous = self.device.type == "cuda"  # so the host should queue work, and not wait for it
        self.batch_tokens = 2048 if self.device.type == "cpu" else 16384  # enough to keep the device busy
        self.batch_rows = 128 if self.device.type == "cpu" else 512  # the same, when sampling
        self.head_tokens = 256 if self.device.type == "cpu" else 1024  # in one slice for the output head
        self.backward_tokens = self.batch_tokens // 4  # a backward pass keeps the activations of every layer

    @cached_property
    def network(self) -> Any:
        network = self.checkpoint.load_weights(self.dtype, choose_device_map(self.device, self.weight_bytes))
        network.get_decoder().config._attn_implementation = IMPLEMENTATION
        use_onednn(network)
        if self.checkpoint.config.model_type not in ARCHITECTURES:
            trial = copy.copy(self)  # so that a network that fails is never this model's
            trial.network = network
            _check_architecture(trial)
        return network

    @cached_property
    def backend(self) -> TorchHooks:
        _ = self.fingerprint  # before a library adds weights of its own
        return self._backend(self.network, self.architecture)

    @cached_property
    def weight_bytes(self) -> int:
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(self.checkpoint.config)
        return skeleton.num_parameters() * self.dtype.itemsize

    @cached_property
    def devices(self) -> list[torch.device]:
        """Those that hold the weights, or will."""
        spread = choose_device_map(self.device, self.weight_bytes) == "balanced"
        return [torch.device("cuda", i) for i in range(torch.cuda.device_count())] if spread else [self.device]

    def unload(self) -> None:
        for name in ("network", "decoder", "backend"):
            vars(self).pop(name, None)

    @property
    def is_loaded(self) -> bool:
        return "network" in vars(self) or self.checkpoint.in_memory

    @cached_property
    def decoder(self) -> Any:
        return self.network.get_decoder()

    @property
    def blocks(self) -> nn.ModuleList:
        return self.decoder.get_submodule(self.architecture.blocks)

    @property
    def input_device(self) -> torch.device:
        return self.decoder.get_input_embeddings().weight.device

    def embed(self, ids: Tensor) -> Tensor:
        """[..., hidden]: what the decoder receives for these ids, Gemma's scaling included."""
        return self.decoder.get_input_embeddings()(ids.to(self.input_device))

    def run_packed(self, packing: Packing, observe: Observe | None = None) -> Tensor:
        """[token, hidden] states of the packed row, after the final norm."""
        ids, positions = packing.inputs.on(self.input_device)
        return self._run(packing, self.embed(ids), positions, observe)[0]

    def run_cached(self, cache: KVCache, embeddings: Tensor, observe: Observe | None = None) -> Tensor:
        """[row, token, hidden] states, after the final norm, of tokens that follow those in the cache and join it."""
        return self._run(cache, embeddings, cache.advance(embeddings.shape[1]), observe)

    def _run(self, layout: Packing | KVCache, embeddings: Tensor, positions: Tensor, observe: Observe | None) -> Tensor:
        def attend(call: AttentionCall) -> Tensor:
            call = layout.unpack(call) if isinstance(layout, Packing) else layout.update(call)
            if observe:
                observe(call)
            return layout.attend(call)

        output = self.decoder(
            inputs_embeds=embeddings,
            position_ids=positions.to(embeddings.device),
            use_cache=False,
            output_hidden_states=False,
            output_attentions=False,
            attend=attend,
        )
        return output.last_hidden_state

    @contextmanager
    def stopping_after(self, layer: int | None) -> Iterator[None]:
        """Leave the `with` block once a pass is through this layer and its hooks. None runs every layer."""
        if layer is None:
            yield
            return
        with self.blocks[layer].register_forward_hook(_stop), suppress(_StopForward):
            yield

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., vocab] float32 logits, as the model's own forward pass gives them."""
        logits = self.network.get_output_embeddings()(hidden).float()
        cap = getattr(self.config, "final_logit_softcapping", None)
        return logits if cap is None else torch.tanh(logits / cap) * cap

    @cached_property
    def fingerprint(self) -> str:
        """A digest of every weight, the same whether they were loaded as float32 or bfloat16."""
        weights = [*self.decoder.parameters(), self.network.get_output_embeddings().weight]
        layers = {weight: layer for layer, block in enumerate(self.blocks) for weight in block.parameters()}
        # Sorted, because versions of transformers may list a block's weights in another order.
        digests = sorted(b"%d" % layers.get(weight, -1) + _digest(weight) for weight in weights)
        return hashlib.sha256(b"".join(digests)).hexdigest()[:16]

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        return digest(json.dumps(sorted(self.tokenizer.get_vocab().items())))


@torch.no_grad()
def _check_architecture(model: Model) -> None:
    """Compare probekit's logits with the network's own. A layer that mixes two packed traces shows in them."""
    config, refusal = model.decoder.config, f"{model.name} cannot be read as its registered architecture says:"
    if odd := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise ProbekitError(f"{refusal} it has {min(odd)} layers. Only plain causal attention works.")
    traces, parts = [np.arange(5, 45), np.arange(50, 20, -1)], model.architecture
    try:
        for block in model.blocks:
            block.get_submodule(parts.mlp), block.get_submodule(parts.down_projection or "")
        config._attn_implementation = "eager"
        expected = [model.network(torch.tensor(ids, device=model.input_device)[None]).logits[0] for ids in traces]
        config._attn_implementation = IMPLEMENTATION
        found = model.logits(model.run_packed(Packing([(ids, ids[:0]) for ids in traces])))
    except (AttributeError, KeyError, TypeError, RuntimeError) as error:
        raise ProbekitError(f"{refusal} {error!r:.200}. Check the paths against print(model).") from error
    if not logits_agree(found, torch.cat(expected), model.dtype):
        raise ProbekitError(f"{refusal} its logits then differ from its own. Only plain causal attention works.")


def logits_agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    tolerance = 1e-3 if dtype == torch.float32 else 5e-2  # the two may use different attention kernels
    return bool((found.float() - expected).norm() <= tolerance * expected.float().norm())


class _StopForward(Exception):
    """No later layer is needed."""


def _stop(*_: object) -> None:
    raise _StopForward


def _digest(weight: Tensor) -> bytes:
    """Sums of the bits along rows and columns: they notice any one changed value, and stay on the device."""
    hashed = hashlib.sha256()
    for block in weight.reshape(-1, weight.shape[-1]).split(1024):
        bits = block.bfloat16().view(torch.int16).int()
        sums = torch.cat([bits.sum(0, dtype=torch.int32), bits.sum(1, dtype=torch.int32)])
        hashed.update(sums.cpu().numpy().tobytes())
    return hashed.digest()
