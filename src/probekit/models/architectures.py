"""Where each architecture keeps its parts.

probekit lays out attention itself (see `attention.py`), which is right only for a decoder whose tokens meet
through causal attention, with at most a sliding window and a soft cap. A recurrent or chunked layer would run
without complaint and give wrong values, so an architecture is listed only with a test against plain eager.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Architecture:
    blocks: str = "layers"  # path from the decoder
    mlp: str = "mlp"  # path from a block
    down_projection: str | None = "mlp.down_proj"  # its input is the hidden neurons; None with experts


_DENSE = Architecture()
_EXPERTS = Architecture(down_projection=None)

ARCHITECTURES = {
    "gemma2": _DENSE,
    "gemma3": _DENSE,
    "gemma3_text": _DENSE,
    "gpt2": Architecture(blocks="h", down_projection="mlp.c_proj"),
    "llama": _DENSE,
    "mistral": _DENSE,
    "mixtral": _EXPERTS,
    "olmo2": _DENSE,
    "qwen2": _DENSE,
    "qwen3": _DENSE,
    "qwen3_moe": _EXPERTS,
    "smollm3": _DENSE,
}

# What in these architectures' configs changes their output, and does not show in their weights.
BEHAVIOUR = (
    "activation_function", "attn_logit_softcapping", "final_logit_softcapping", "hidden_act", "hidden_activation",
    "layer_norm_epsilon", "no_rope_layers", "norm_topk_prob", "num_attention_heads", "num_experts_per_tok",
    "query_pre_attn_scalar", "rms_norm_eps", "rope_parameters", "scale_attn_by_inverse_layer_idx",
    "scale_attn_weights", "sliding_window",
)  # fmt: skip


@dataclass(frozen=True)
class Sizes:
    """What a token costs, from the config alone. The byte counts are estimates for planning."""

    hidden: int
    neurons: int  # that one token uses in one block
    heads: int
    cache_bytes: int  # keys and values, over all layers
    block_bytes: int  # alive at once inside one block

    @classmethod
    def of(cls, config: Any, itemsize: int) -> "Sizes":
        hidden, heads = config.hidden_size, config.num_attention_heads
        dim = getattr(config, "head_dim", None) or hidden // heads
        keys = getattr(config, "num_key_value_heads", heads) * dim
        dense = getattr(config, "intermediate_size", None) or getattr(config, "n_inner", None) or 4 * hidden
        neurons = getattr(config, "moe_intermediate_size", dense) * getattr(config, "num_experts_per_tok", 1)
        block = 5 * hidden + max(3 * neurons, 6 * (heads * dim + keys))
        return cls(hidden, neurons, heads, 2 * config.num_hidden_layers * keys * itemsize, block * itemsize)
