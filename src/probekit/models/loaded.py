"""A model that the user has already loaded, in transformers, nnsight or TransformerLens.

probekit builds a plain network of its own around the same tensors. That takes no memory, and nothing that
probekit or a back end does to it can reach the user's object.
"""

import copy
import sys
from functools import reduce
from itertools import chain
from typing import Any

import torch
from accelerate import dispatch_model, init_empty_weights
from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedModel,
)

from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.models.architectures import setting
from probekit.models.checkpoints import Checkpoint, Source, stop_ids_of
from probekit.models.model import Model
from probekit.models.options import ModelOptions
from probekit.models.quantisation import quantisation_settings
from probekit.models.unmodified import computes_the_same, has_hooks

_ADVICE = (
    "A store's recipe vouches for the weights alone. Remove any hooks or edits, merge any adapter, and leave "
    "quantisation and TransformerLens's compatibility mode off; or give the model's name or folder."
)


def open_model(options: ModelOptions, backend: str | None = "hooks") -> Model:
    """With no `backend`, a loaded model is read through the library that it came in."""
    if options.is_loaded:
        return from_loaded_model(options, backend)
    return Model(options.model, options.revision, options.device, options.dtype, backend)


def from_loaded_model(options: ModelOptions, backend: str | None) -> Model:
    loaded, tokenizer = options.model, options.tokenizer
    library, network = unwrap(loaded)
    if not isinstance(network, PreTrainedModel) or network.get_output_embeddings() is None:
        raise ProbekitError(
            f"model is a {type(loaded).__name__}. Give a name, a folder, or a causal language model from "
            "transformers, nnsight or TransformerLens. Merge a PEFT model first, with merge_and_unload()."
        )
    if quantisation_settings(network.config):
        raise ProbekitError(f"The loaded model is quantised. {_ADVICE}")
    home, own = network.device, str(network.dtype).removeprefix("torch.")
    if options.dtype not in ("auto", own) or options.device not in ("auto", home.type, str(home)):
        raise ProbekitError(f"The loaded model is {own} on {home}. Leave dtype and device out, or convert it first.")
    if tokenizer is None and library == "nnsight":
        tokenizer = getattr(loaded, "tokenizer", None)
    if tokenizer is None:  # TransformerLens's own comes last, because it adds a BOS that the model may not use
        tokenizer = _saved_tokenizer(network) or getattr(loaded, "tokenizer", None)
    if tokenizer is None:
        raise ProbekitError("No tokenizer was saved with the loaded model. Pass one as tokenizer=.")
    return Model(_Loaded(network, tokenizer), None, str(home), own, backend or library)


def unwrap(loaded: Any) -> tuple[str, Any]:
    nnsight, lens = sys.modules.get("nnsight"), sys.modules.get("transformer_lens.model_bridge")
    if nnsight and isinstance(loaded, nnsight.Envoy):
        if loaded._edits:
            raise ProbekitError(f"The nnsight model has edits. {_ADVICE}")
        if not vars(loaded).get("dispatched", True):
            loaded.dispatch()  # as its first trace would
        return "nnsight", loaded._module
    if lens and isinstance(loaded, lens.TransformerBridge):
        if loaded.compatibility_mode:
            raise ProbekitError(f"Compatibility mode has rewritten the model's weights. {_ADVICE}")
        return "transformer-lens", loaded.original_model
    return "hooks", loaded


def _saved_tokenizer(network: Any) -> Any:
    source = Source(network.name_or_path, getattr(network.config, "_commit_hash", None))
    try:
        return source.load(AutoTokenizer) if source.name and source.file("tokenizer_config.json") else None
    except (OSError, ValueError):
        return None


class _Loaded(Checkpoint):
    in_memory = True

    def __init__(self, network: Any, tokenizer: Any) -> None:
        self._network, self.tokenizer = network, tokenizer
        self.name = network.name_or_path or type(network).__name__
        self.revision = getattr(network.config, "_commit_hash", None)
        self.config = copy.deepcopy(network.config)
        self.stop_ids = stop_ids_of(tokenizer, self.config, getattr(network, "generation_config", None))

    @property
    def loader(self) -> Any:
        """Its weights have the names of its own class, which may be the one that also reads images."""
        with_images: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(self.config), ())
        own = isinstance(self._network, with_images) and not self.config.is_encoder_decoder
        return AutoModelForImageTextToText if own else super().loader

    def load_weights(self, dtype: torch.dtype, device_map: str | torch.device) -> Any:
        theirs = self._network
        with init_empty_weights(include_buffers=False):
            ours = self.loader.from_config(copy.deepcopy(self.config), dtype=dtype)
        shared: dict[int, nn.Parameter] = {}  # so that tied weights stay tied
        saved, derived = ours.state_dict().keys(), {}
        blanks = chain(ours.named_parameters(remove_duplicate=False), ours.named_buffers(remove_duplicate=False))
        for name, blank in list(blanks):
            tensor = reduce(lambda owner, step: getattr(owner, step, None), name.split("."), theirs)
            if not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.shape != blank.shape:
                raise ProbekitError(f"The loaded model's {name} is missing, packed or offloaded. {_ADVICE}")
            if isinstance(blank, nn.Parameter):
                tensor = shared.setdefault(tensor.data_ptr(), nn.Parameter(tensor.data, requires_grad=False))
            elif name not in saved:
                derived[name] = blank.to(tensor.device), tensor
            _assign(ours, name, tensor)
        if len(set(getattr(theirs, "hf_device_map", {}).values())) > 1:
            dispatch_model(ours, theirs.hf_device_map)
        if not computes_the_same(ours.eval(), theirs):
            raise ProbekitError(f"The loaded model computes something else than its weights alone do. {_ADVICE}")
        for name, (fresh, tensor) in derived.items():  # `model.to(dtype)` rounds the rotary frequencies too
            if not torch.allclose(fresh.float(), tensor.float(), rtol=1e-2, atol=1e-7) and not self._rescales:
                raise ProbekitError(f"The loaded model's {name} is not what its config gives. {_ADVICE}")
            _assign(ours, name, fresh)
        if has_hooks(theirs):
            warn("the loaded model has hooks, which changed nothing in a short trial. probekit does not run them.")
        return ours

    @property
    def _rescales(self) -> bool:
        """Whether a forward pass may itself change the rotary frequencies."""
        rope = setting(self.config.get_text_config(), "rope_parameters") or {}
        return rope.get("rope_type") in ("dynamic", "longrope")


def _assign(network: Any, name: str, tensor: torch.Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(network.get_submodule(owner), leaf, tensor)
