"""The logit lens: which tokens a probe's direction promotes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from probekit.models.model import Model
from probekit.models.signals.registry import signal_named
from probekit.models.text import decode
from probekit.probes.analysis.results import Lens, LensToken
from probekit.probes.saved import Probe

_LENS_TOKENS = 15
_SCALE = 100.0  # of the state that the final norm is given, so that its epsilon counts for nothing


@torch.inference_mode()
def logit_lens(model: Model, probe: Probe) -> Lens:
    """Half the gap between the logits of the direction and of its opposite, by the model's own last norm and head."""
    nothing: Lens = {"reason": None, "promoted": [], "suppressed": []}
    if probe.layer is None or not signal_named(probe.signal).is_activation:
        return nothing | {"reason": f"{probe.signal} is not written to the residual stream"}
    if probe.attends:
        return nothing | {"reason": "an attention probe has no single direction"}
    blocks, weight = model.runner.parts.blocks, probe.direction().weight
    direction = torch.tensor(weight / (np.linalg.norm(weight) or 1))
    if probe.signal == "neurons":
        down = blocks[probe.layer].get_submodule(model.structure.hook_points["neurons"][probe.layer].paths[0])
        both = down(torch.stack([direction, -direction]).to(next(down.parameters()).device, model.dtype)).float()
        direction = both[0] - both[1]
    states = _SCALE * torch.stack([direction, -direction]) / direction.norm().clamp(min=1e-12)
    fits = list[bool]()

    def replaced(_: object, __: object, output: Any) -> Any:
        stream: Tensor = output[0] if isinstance(output, tuple | list) else output
        fits.append(stream.numel() == states.numel())
        new = states.to(stream).view_as(stream) if fits[-1] else stream
        return type(output)([new, *output[1:]]) if isinstance(output, tuple | list) else new

    with blocks[model.structure.layers_with("residual")[-1]].register_forward_hook(replaced):
        hidden = model.runner.replay(model.runner.lay_out([(np.array([5]), np.array([6]))]))
    if not all(fits):
        return nothing | {"reason": "this model has several residual streams"}
    logits = model.logits(hidden)[:, : len(model.tokenizer)]
    gaps = (logits[0] - logits[1]) / 2

    def listed(sign: int) -> list[LensToken]:
        ids = (sign * gaps).topk(min(_LENS_TOKENS, len(gaps))).indices.tolist()
        return [{"text": decode(model.tokenizer, [each]), "logit": float(gaps[each])} for each in ids]

    return {"reason": None, "promoted": listed(1), "suppressed": listed(-1)}
