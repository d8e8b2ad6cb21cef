"""Where each architecture keeps its parts.

probekit lays out attention itself (see `attention.py`), which is right only for a decoder whose tokens meet
through causal attention, with at most a sliding window and a soft cap. A recurrent or chunked layer would run
without complaint and give wrong values, so an architecture is listed only with a test against plain eager.
"""

from dataclasses import dataclass

from probekit.errors import ProbekitError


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


def architecture_of(model_type: str, name: str) -> Architecture:
    if model_type not in ARCHITECTURES:
        raise ProbekitError(
            f"{name} is a '{model_type}' model, whose signals probekit cannot read. "
            f"Choose a model of one of these types: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[model_type]
