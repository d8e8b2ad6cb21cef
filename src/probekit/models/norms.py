"""RMS norms in one kernel on a GPU, where transformers spells each as eight, most of them in float32."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


def fuse_norms(network: nn.Module) -> None:
    """Switch each norm whose own code is the usual one, line for line, so that it rounds at the same places."""
    for norm in network.modules():
        if _is_usual(norm) and norm.weight.is_cuda and "forward" not in vars(norm):  # accelerate's moves tensors
            norm.forward = partial(_forward, norm)


def _is_usual(norm: Any) -> bool:
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    own, usual = getattr(type(norm).forward, "__code__", None), LlamaRMSNorm.forward.__code__
    return all(getattr(own, part, None) == getattr(usual, part) for part in ("co_code", "co_consts", "co_names"))


def _forward(norm: Any, hidden_states: Tensor) -> Tensor:
    return norm.weight * F.rms_norm(hidden_states, hidden_states.shape[-1:], eps=norm.variance_epsilon)
