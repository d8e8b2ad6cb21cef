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
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from probekit.core.errors import ProbekitError
from probekit.models.checkpoints import Checkpoint, Source, stop_ids_of
from probekit.models.model import Model, logits_agree
from probekit.models.options import ModelOptions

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

    def load_weights(self, dtype: torch.dtype, device_map: str | torch.device) -> Any:
        theirs = self._network
        with init_empty_weights(include_buffers=False):
            config = copy.deepcopy(self.config)
            ours = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=dtype)
        shared: dict[int, nn.Parameter] = {}  # so that tied weights stay tied
        blanks = chain(ours.named_parameters(remove_duplicate=False), ours.named_buffers(remove_duplicate=False))
        for name, blank in blanks:
            tensor = reduce(lambda owner, step: getattr(owner, step, None), name.split("."), theirs)
            if not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.shape != blank.shape:
                raise ProbekitError(f"The loaded model's {name} is missing, packed or offloaded. {_ADVICE}")
            if isinstance(blank, nn.Parameter):
                tensor = shared.setdefault(tensor.data_ptr(), nn.Parameter(tensor.data, requires_grad=False))
            else:  # made from the config, because `model.to(dtype)` rounds the rotary frequencies too
                tensor = blank.to(tensor.device)
            owner, _, leaf = name.rpartition(".")
            setattr(ours.get_submodule(owner), leaf, tensor)
        if len(set(getattr(theirs, "hf_device_map", {}).values())) > 1:
            dispatch_model(ours, theirs.hf_device_map)
        self._require_same_output(ours.eval())
        return ours

    @torch.no_grad()
    def _require_same_output(self, ours: Any) -> None:
        theirs = self._network
        ids = torch.arange(8, 24, device=theirs.device)[None]
        modes = {module: module.training for module in theirs.modules()}
        try:
            theirs.eval()
            expected = theirs(ids, use_cache=False).logits
        finally:
            for module, training in modes.items():
                module.training = training
        if not logits_agree(ours(ids, use_cache=False).logits, expected, ours.dtype):
            raise ProbekitError(f"The loaded model computes something else than its weights alone do. {_ADVICE}")
