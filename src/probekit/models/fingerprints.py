"""Digests that tell one model's weights from another's."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from probekit.core.digests import Identity
from probekit.models.runner import Parts


def loaded_identity(parts: Parts) -> Identity:
    """The same whether the weights were loaded as float32 or bfloat16.

    The earlier digest left out what only some types have: saved buffers, and a head that is more than one matrix.
    """
    weights = [*parts.decoder.parameters(), parts.head.weight]
    layers = {
        weight: layer for layer, block in enumerate(parts.blocks) for weight in (*block.parameters(), *block.buffers())
    }
    saved = parts.decoder.state_dict().keys()
    more = [buffer for name, buffer in parts.decoder.named_buffers() if name in saved]
    counted, body = set(weights), parts.structure.decoder.partition(".")[0]
    more += [w for name, w in parts.network.named_parameters() if not name.startswith(f"{body}.") and w not in counted]
    earlier, added = ([b"%d" % layers.get(each, -1) + _digest(each) for each in group] for group in (weights, more))
    return Identity(_combined(earlier + added), _combined(earlier))


def files_digest(files: Iterable[Path]) -> str:
    """Of the tensors as they are saved. Quantised weights take another form in memory on each kind of hardware."""
    digests = []
    for file in files:
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                values = tensors.get_tensor(name).flatten().view(torch.uint8)
                digests.append(name.encode() + hashlib.sha256(values.numpy()).digest())
    return _combined(digests)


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
