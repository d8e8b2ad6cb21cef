"""Quantised checkpoints: whether this machine can load one, and how large it then is."""

import copy
import shlex
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AutoHfQuantizer

from probekit.core.errors import ProbekitError
from probekit.models.structure import Structure

_PACKAGES = {
    "awq": ("gptqmodel",),
    "bitsandbytes": ("bitsandbytes",),
    "compressed-tensors": ("compressed-tensors",),
    "gptq": ("gptqmodel", "optimum"),
}
_SCALE_BITS = 0.5  # for each weight, at most; bitsandbytes has a float32 for every 64


@dataclass(frozen=True)
class Quantisation:
    method: str
    bits: float | None  # of a weight in memory; None if transformers expands the weights on this machine
    rounds_activations: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether it computes as a model that was never quantised would."""
        return self.bits is None and not self.rounds_activations

    @property
    def has_gradients(self) -> bool:
        """Rounding has none. Other libraries' kernels may have no backward pass, and be skipped in silence."""
        return self.is_plain or self.method == "bitsandbytes"


def quantisation_settings(config: Any) -> dict[str, Any] | None:
    found = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    return found if found is None or isinstance(found, dict) else found.to_dict()


def quantisation_of(config: Any, name: str, device: torch.device) -> Quantisation | None:
    """It refuses a checkpoint that cannot be loaded here."""
    settings = quantisation_settings(config)
    if not settings:
        return None
    small = 4 if settings.get("load_in_4bit") else 8 if settings.get("load_in_8bit") else None
    method = "bitsandbytes" if small else str(settings.get("quant_method"))
    if not small and method not in AUTO_QUANTIZATION_CONFIG_MAPPING:  # transformers would load it as if it were not
        raise ProbekitError(
            f"{name} is quantised with {method}, which transformers cannot load. Choose another checkpoint."
        )
    try:
        quantiser = AutoHfQuantizer.from_config(copy.deepcopy(settings), pre_quantized=True)
        quantiser.validate_environment(device_map={"": device}, weights_only=True)
    except (ImportError, RuntimeError, ValueError) as error:
        command = shlex.join([sys.executable, "-m", "pip", "install", "--upgrade", *_PACKAGES.get(method, ())])
        known = method in _PACKAGES and not isinstance(error, ValueError)
        remedy = f"Install what it needs with: {command}" if known else "Mend that, or choose another checkpoint."
        raise ProbekitError(
            f"{name} is quantised with {method}, and cannot be loaded here ({error}). {remedy}"
        ) from error
    # compressed-tensors expands its weights at the first forward pass.
    expanded = getattr(quantiser.quantization_config, "dequantize", False) or method == "compressed-tensors"
    bits = None if expanded else small or settings.get("bits") or (4 if "fp4" in method else 8)
    groups = (settings.get("config_groups") or {}).values()
    rounds = any(not isinstance(g, dict) or g.get("input_activations") or g.get("output_activations") for g in groups)
    return Quantisation(method, bits, rounds or bool(settings.get("kv_cache_scheme")))


def keep_differentiable(network: nn.Module) -> None:
    """On some CPUs, bitsandbytes would repack 4-bit weights for a kernel that has no backward pass."""
    for module in network.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            vars(module)["support_avx512bf16_for_cpu"] = False


def weight_bytes(skeleton: Any, structure: Structure, dtype: torch.dtype, quantisation: Quantisation | None) -> int:
    """Only the blocks' matrices are quantised: MXFP4 takes the experts' alone, and bitsandbytes all but those."""
    whole = skeleton.num_parameters() * dtype.itemsize
    if quantisation is None or quantisation.bits is None:
        return whole
    linear = experts = 0
    for module in (module for path in structure.blocks for module in skeleton.get_submodule(path).modules()):
        linear += module.weight.numel() if isinstance(module, nn.Linear) else 0
        experts += sum(
            w.numel() for w in module.parameters(recurse=False) if w.ndim == 3 and "Experts" in type(module).__name__
        )
    count = {"mxfp4": experts, "bitsandbytes": linear}.get(quantisation.method, linear + experts)
    return whole - int(count * (dtype.itemsize - (quantisation.bits + _SCALE_BITS) / 8))
