"""What a token costs. These are estimates for planning, made before any weight loads."""

from dataclasses import dataclass
from typing import Any

from probekit.models.architectures import setting
from probekit.models.structure import Structure


@dataclass(frozen=True)
class Sizes:
    hidden: int
    neurons: int  # that one token uses in one block
    heads: int
    cache_bytes: int  # keys and values, as if every layer had them
    block_bytes: int  # alive at once inside one block
    state_tokens: int  # what a row's recurrent states take, in tokens of cache

    @classmethod
    def of(cls, config: Any, structure: Structure, itemsize: int) -> "Sizes":
        def size(name: str, default: int = 0) -> int:
            value = setting(config, name)
            return (max(value) if isinstance(value, list) else value) or default

        hidden, heads = size("hidden_size"), structure.heads or size("num_attention_heads", 1)
        dim = size("qk_nope_head_dim") + size("qk_rope_head_dim") or size("head_dim", hidden // heads)
        keys = size("num_key_value_heads", heads) * dim
        routed = size("moe_intermediate_size", size("intermediate_size", 4 * hidden)) * size("num_experts_per_tok", 1)
        neurons = structure.neurons or routed
        block = 5 * hidden + max(3 * neurons, 6 * (heads * dim + keys))
        # The float32 state of a delta rule, or of a state-space layer, whose values are twice the hidden size.
        delta = size("linear_num_value_heads") * size("linear_key_head_dim") * size("linear_value_head_dim")
        delta += size("linear_num_heads") * size("linear_head_dim") ** 2
        space = 2 * hidden * size("ssm_state_size", size("mamba_d_state", size("state_size")))
        state, layers = 4 * (delta or space), len(structure.blocks)
        cache, recurrent = 2 * layers * keys * itemsize, layers - len(structure.attention) or layers
        # What transformers' own scans hold for each token, unless their kernels are installed.
        scan = state // 16 if delta else state // 3 if size("chunk_size", size("mamba_chunk_size")) else 4 * state
        return cls(hidden, neurons, heads, cache, block * itemsize + scan, -(-recurrent * state // cache))
