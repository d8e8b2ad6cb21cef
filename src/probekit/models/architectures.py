"""What probekit knows of model types beyond what their modules show."""

import dataclasses
import json
import re
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from probekit.core.digests import Identity


@dataclass(frozen=True)
class Architecture:
    """Where the user says that a type keeps its parts."""

    blocks: str = "layers"  # path from the decoder
    mlp: str = "mlp"  # path from a block
    down_projection: str | None = "mlp.down_proj"  # its input is the hidden neurons; None with experts


# Types whose every setting that matters is in `_BEHAVIOUR`.
_DESCRIBED = frozenset((
    "gemma2", "gemma3_text", "gpt2", "llama", "mistral", "mixtral", "olmo2", "qwen2", "qwen3", "qwen3_moe", "smollm3",
))  # fmt: skip

# Types of text decoder that the packed runner may take. It lays out attention itself, which is right only if tokens
# meet through attention alone. Any other layer would run without complaint and give wrong values, so a type is listed
# only with a test against its own forward pass.
PACKED = _DESCRIBED | frozenset((
    "afmoe", "apertus", "arcee", "aria_text", "axk1", "beam", "biogpt", "bitnet", "cohere", "cohere2", "cohere2_moe",
    "cohere_compass_text", "cwm", "dbrx", "deepseek_v2", "deepseek_v3", "dots1", "ernie4_5", "ernie4_5_moe", "exaone4",
    "exaone_moe", "flex_olmo", "flint", "gemma", "gemma3n_text", "gemma4_text", "gemma4_unified_text", "glm", "glm4",
    "glm4_moe", "glm4_moe_lite", "gpt_bigcode", "gpt_neox", "gpt_oss", "granite", "granitemoe", "granitemoeshared",
    "helium", "hunyuan_v1_dense", "hunyuan_v1_moe", "hy_v3", "hyperclovax", "internlm3", "iquestcoder", "jais2",
    "jetmoe", "kolibri1", "mellum", "mimo_v2_flash", "minicpm3", "minimax_m2", "ministral", "ministral3", "mistral4",
    "modernbert-decoder", "nanochat", "olmo", "olmo3", "olmoe", "opt", "persimmon", "phi", "phi3", "phimoe",
    "qwen2_moe", "seed_oss", "solar_open", "starcoder2", "vaultgemma", "youtu",
))  # fmt: skip

# Types that scale attention by a token's place in the cache, so that padding matters, but only in a long trace.
UNPADDED = frozenset(("inkling_text", "inkling2_text", "llama4_text"))

UNREADABLE = {
    "hrm_text": "it runs its blocks in cycles, so a layer has no one value at a token",
    "moshi": "its cache has a window that its forward pass lacks, so the two disagree on a long trace",
    "prophetnet": "it predicts several tokens at once, in streams of their own",
    "reformer": "it pads and sorts tokens in chunks, so a token's values depend on the trace's length",
}

NO_SWITCH = 2**62

# What in a config changes the output, and does not show in the weights.
_BEHAVIOUR = (
    "activation_function", "attn_logit_softcapping", "final_logit_softcapping", "hidden_act", "hidden_activation",
    "layer_norm_epsilon", "no_rope_layers", "norm_topk_prob", "num_attention_heads", "num_experts_per_tok",
    "query_pre_attn_scalar", "rms_norm_eps", "rope_parameters", "scale_attn_by_inverse_layer_idx",
    "scale_attn_weights", "sliding_window",
)  # fmt: skip
_IDLE = re.compile("drop|init|token_id|use_cache|loss|^output_|jitter|max_position|tie_word|kernels|_config$")


def setting(config: Any, name: str) -> Any:
    """Its value for the whole model, or None. Asking a config itself raises if some layers have their own."""
    name = config.attribute_map.get(name, name)
    return vars(config)[name] if name in vars(config) else getattr(config, name, None)


def rope_switch(config: Any) -> int:
    """The length past which LongRoPE gives every token of a pass other frequencies."""
    rope = setting(config, "rope_parameters") or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else NO_SWITCH


def may_pack(config: Any) -> bool:
    """As far as a text config can tell. A trial on loading has the last word."""
    plain = set(setting(config, "layer_types") or ()) <= {"full_attention", "sliding_attention"}
    return config.model_type in PACKED and plain and rope_switch(config) == NO_SWITCH


def behaviour_of(config: Any) -> Identity[dict[str, Any]]:
    """The part of a text config that a recipe records.

    Of the other types' own settings it takes those that are not at their default, so that a setting which a later
    transformers adds changes nothing.
    """
    found = {name: setting(config, name) for name in _BEHAVIOUR}
    if found["sliding_window"] and (kinds := setting(config, "layer_types")):
        found["sliding_layers"] = [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]
    found = {"model_type": config.model_type} | {name: value for name, value in found.items() if value is not None}
    common, own = {field.name for field in dataclasses.fields(PreTrainedConfig)}, {}
    for field in () if config.model_type in _DESCRIBED else dataclasses.fields(config):
        value = setting(config, field.name)
        if field.name not in common and not _IDLE.search(field.name) and value not in (field.default, None):
            own[field.name] = value
    return Identity(*(json.loads(json.dumps(each, default=str), parse_constant=str) for each in (found | own, found)))
