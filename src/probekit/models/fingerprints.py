"""What tells one model from another: digests of its weights, and the settings that change its output."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig

from probekit.core.digests import digest
from probekit.models.architectures import DESCRIBED, setting
from probekit.models.parts import Parts
from probekit.store.migrations.identities import with_earlier

# What in a config changes the output, and does not show in the weights.
_BEHAVIOUR = (
    "activation_function", "attn_logit_softcapping", "final_logit_softcapping", "hidden_act", "hidden_activation",
    "layer_norm_epsilon", "no_rope_layers", "norm_topk_prob", "num_attention_heads", "num_experts_per_tok",
    "query_pre_attn_scalar", "rms_norm_eps", "rope_parameters", "scale_attn_by_inverse_layer_idx",
    "scale_attn_weights", "sliding_window",
)  # fmt: skip
_IDLE = re.compile("drop|init|token_id|use_cache|loss|^output_|jitter|max_position|tie_word|kernels|_config$")


def config_settings(config: Any) -> dict[str, dict[str, Any]]:
    """The part of a text config that a file records, under `config`.

    Of the other types' own settings it takes those that are not at their default, so that a setting which a later
    transformers adds changes nothing.
    """
    listed = {name: setting(config, name) for name in _BEHAVIOUR}
    kinds = setting(config, "layer_types")
    if listed["sliding_window"] and kinds:
        listed["sliding_layers"] = [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]
    listed = {"model_type": config.model_type} | {name: value for name, value in listed.items() if value is not None}
    common, of_type = {field.name for field in dataclasses.fields(PreTrainedConfig)}, {}
    for field in () if config.model_type in DESCRIBED else dataclasses.fields(config):
        value = setting(config, field.name)
        if field.name not in common and not _IDLE.search(field.name) and value not in (field.default, None):
            of_type[field.name] = value
    return with_earlier("config", _as_json(listed | of_type), _as_json(listed))


def chat_template_setting(tokenizer: Any) -> dict[str, str]:
    return {"chat_template": digest(str(tokenizer.chat_template))}


def weight_digests(parts: Parts) -> tuple[str, str]:
    """Of every weight, and of those that all types have. They are the same in float32 and in bfloat16.

    Only some types have saved buffers, or a head that is more than one matrix.
    """
    usual = [*parts.decoder.parameters(), parts.head.weight]
    layers = {
        weight: layer for layer, block in enumerate(parts.blocks) for weight in (*block.parameters(), *block.buffers())
    }
    saved = parts.decoder.state_dict().keys()
    more = [buffer for name, buffer in parts.decoder.named_buffers() if name in saved]
    counted, body = set(usual), parts.structure.decoder.partition(".")[0]
    more += [w for name, w in parts.network.named_parameters() if not name.startswith(f"{body}.") and w not in counted]
    of_usual, of_more = ([b"%d" % layers.get(each, -1) + _digest(each) for each in group] for group in (usual, more))
    return _combined(of_usual + of_more), _combined(of_usual)


def files_digest(files: Iterable[Path]) -> str:
    """Of the tensors as they are saved. Quantised weights take another form in memory on each kind of hardware."""
    digests = []
    for file in files:
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                values = tensors.get_tensor(name).flatten().view(torch.uint8)
                digests.append(name.encode() + hashlib.sha256(values.numpy()).digest())
    return _combined(digests)


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(settings, default=str), parse_constant=str)


def _combined(digests: list[bytes]) -> str:
    """Sorted, because versions of transformers may list a block's weights in another order."""
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def _digest(weight: Tensor) -> bytes:
    """Sums of the bits along rows and columns: they notice any one changed value, and stay on the device."""
    hashed, weight = hashlib.sha256(), torch.atleast_1d(weight.data)
    for block in weight.reshape(-1, weight.shape[-1]).split(1024) if weight.numel() else ():
        bits = block.bfloat16().view(torch.int16).int()
        sums = torch.cat([bits.sum(0, dtype=torch.int32), bits.sum(1, dtype=torch.int32)])
        hashed.update(sums.cpu().numpy().tobytes())
    return hashed.digest()
