"""What probekit knows of model types beyond what their modules show."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Architecture:
    """Where the user says that a type keeps its parts."""

    blocks: str = "layers"  # path from the decoder
    mlp: str = "mlp"  # path from a block
    down_projection: str | None = "mlp.down_proj"  # its input is the hidden neurons; None with experts


# Types whose every setting that matters is in the list that `fingerprints` has.
DESCRIBED = frozenset((
    "gemma2", "gemma3_text", "gpt2", "llama", "mistral", "mixtral", "olmo2", "qwen2", "qwen3", "qwen3_moe", "smollm3",
))  # fmt: skip

# Types of text decoder that the packed runner may take. It lays out attention itself, which is right only if tokens
# meet through attention alone. Any other layer would run without complaint and give wrong values, so a type is listed
# only with a test against its own forward pass.
PACKED = DESCRIBED | frozenset((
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


def setting(config: Any, name: str) -> Any:
    """Its value for the whole model, or None. Asking a config itself raises if some layers have their own."""
    name = config.attribute_map.get(name, name)
    return vars(config)[name] if name in vars(config) else getattr(config, name, None)


def rope_switch(config: Any) -> int:
    """The length past which LongRoPE gives every token of a pass other frequencies."""
    rope = setting(config, "rope_parameters") or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else NO_SWITCH


def may_pack(config: Any) -> bool:
    """As far as a text config can tell. A comparison on loading has the last word."""
    plain = set(setting(config, "layer_types") or ()) <= {"full_attention", "sliding_attention"}
    return config.model_type in PACKED and plain and rope_switch(config) == NO_SWITCH
