"""What a probe sees in each token of a stored trace, and which tokens its direction promotes."""

from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from probekit.analysis.results import Lens, LensToken, TokenScores
from probekit.models.model import Model
from probekit.models.text import decode, token_texts
from probekit.monitoring.projector import WHOLE, ProbeProjector
from probekit.monitoring.replay import Replay
from probekit.probing.saved import Probe
from probekit.signals.spans import Spans

_LENS_TOKENS = 15
_SCALE = 100.0  # of the state that the final norm is given, so that its epsilon counts for nothing


def token_scores(model: Model, probe: Probe, spans: Spans, whole: bool) -> TokenScores:
    """Of the response, or of the `whole` text. The last score is the one that the probe gives the trace."""
    ids, prompt, pool = [*spans.prompt.tolist(), *spans.response.tolist()], len(spans.prompt), probe.pool or ""
    first = 0 if whole else prompt
    projector = ProbeProjector(probe)
    replay, start = Replay(model, projector, projector.reads_topk), max(first, 1)
    margins = np.full(len(ids), np.nan)  # the very first token has values unlike any other's
    opening = replay.start(ids[:start], prompt)
    if ids[start:]:
        margins[start:] = replay.feed(ids[start:])[:, WHOLE.start]
    pooled = np.zeros(len(ids), bool)
    pooled[(spans.queries if probe.signal == "attention" else spans.positions)(pool)] = True
    if pooled[start - 1]:
        margins[start - 1] = opening[0, WHOLE.start]
    if pool in ("last", "prompt"):
        running = np.where(np.arange(len(ids)) < prompt, margins, margins[prompt - 1]) if pool == "prompt" else margins
    else:
        with np.errstate(invalid="ignore"):
            running = np.where(pooled, margins, 0).cumsum() / pooled.cumsum()
    return {
        "texts": token_texts(model.tokenizer, ids)[first:],
        "margins": _rounded(margins[first:]),
        "scores": _rounded(expit(running[first:] + probe.bias)),
    }


def _rounded(values: np.ndarray) -> list[float | None]:
    return [round(each, 4) if np.isfinite(each) else None for each in values.tolist()]


@torch.inference_mode()
def logit_lens(model: Model, probe: Probe) -> Lens:
    """Half the gap between the logits of the direction and of its opposite, by the model's own last norm and head."""
    nothing: Lens = {"reason": None, "promoted": [], "suppressed": []}
    if probe.layer is None or probe.signal not in ("mlp", "residual", "neurons"):
        return nothing | {"reason": f"{probe.signal} is not written to the residual stream"}
    blocks, direction = model.runner.parts.blocks, torch.tensor(probe.weight / (np.linalg.norm(probe.weight) or 1))
    if probe.signal == "neurons":
        down = blocks[probe.layer].get_submodule(model.structure.sites["neurons"][probe.layer].paths[0])
        both = down(torch.stack([direction, -direction]).to(next(down.parameters()).device, model.dtype)).float()
        direction = both[0] - both[1]
    states = _SCALE * torch.stack([direction, -direction]) / direction.norm().clamp(min=1e-12)
    fits = list[bool]()

    def replaced(_: object, __: object, output: Any) -> Any:
        own: Tensor = output[0] if isinstance(output, tuple | list) else output
        fits.append(own.numel() == states.numel())
        new = states.to(own).view_as(own) if fits[-1] else own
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
