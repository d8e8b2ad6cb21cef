"""Whether an architecture that a user added computes the same with probekit's attention as with its own."""

from typing import Any

import numpy as np
import torch

from probekit.core.errors import ProbekitError
from probekit.models.attention import IMPLEMENTATION
from probekit.models.packing import Packing


@torch.no_grad()
def check_architecture(model: Any) -> None:
    """Two traces are packed into one row, so a layer that mixes tokens in any other way shows."""
    network, parts, config = model.network, model.architecture, model.decoder.config
    refusal = f"{model.name} cannot be read as its registered architecture says:"
    if odd := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise ProbekitError(f"{refusal} it has {min(odd)} layers. Only plain causal attention works.")
    traces = [np.arange(5, 45), np.arange(50, 20, -1)]
    packing = Packing([(ids, ids[:0]) for ids in traces])
    try:
        for block in model.blocks:
            block.get_submodule(parts.mlp), block.get_submodule(parts.down_projection or "")
        config._attn_implementation = "eager"
        expected = torch.cat([network(torch.tensor(ids, device=model.input_device)[None]).logits[0] for ids in traces])
        config._attn_implementation = IMPLEMENTATION
        found = model.logits(packing.run(model, packing.attend))
    except (AttributeError, KeyError, TypeError, RuntimeError) as error:
        raise ProbekitError(f"{refusal} {error!r:.200}. Check the paths against print(model).") from error
    tolerance = 1e-3 if model.dtype == torch.float32 else 5e-2
    if not (found - expected).norm() <= tolerance * expected.float().norm():
        raise ProbekitError(f"{refusal} its logits then differ from its own. Only plain causal attention works.")
