"""Each signal and the sampler, beside the model's own plain forward pass."""

from collections import deque

import numpy as np
import torch

from probekit.engines.doctor.results import Check
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.local import LocalScheduler
from probekit.engines.scheduling import Recorder, SequenceState
from probekit.models.extraction.capture import Capture
from probekit.models.model import Model
from probekit.models.runners.base import Cache
from probekit.models.signals.plain import PlainPass, plain_logprobs
from probekit.models.signals.registry import BUILT_IN
from probekit.models.signals.spans import Spans
from probekit.store.layout import Grid

_RESPONSE, _DRAWN = 24, 8


def run_checks(model: Model, ids: np.ndarray) -> list[Check]:
    """`ids` is a text of the length to check at. Its last tokens are read, in a batch with a shorter trace."""
    short, trace = (Spans(model.tokenizer, each[:-_RESPONSE], each[-_RESPONSE:], 1) for each in (ids[2:][-30:], ids))
    batch = [short, trace][-len(model.runner.passes([len(short), len(trace)])[-1]) :]
    signals = [signal for signal in BUILT_IN if signal.is_probed]
    grids = {signal.name: Grid(signal.checked_pools, tuple(signal.layers(model))) for signal in signals}
    captured = {name: grid for name, grid in grids.items() if grid.pools and grid.layers}
    values, plain = Capture(model, captured, batch).launch().collect()[-1], PlainPass(model, trace)
    checks = []
    for signal in signals:
        grid = grids[signal.name]
        pair = signal.beside_plain(values.get(signal.name, {}), plain) if grid.layers else None
        layers = grid.numbered_layers if grid.has_layers else None
        checks.append(_check(signal.name, _error(*pair, model) if pair else None, model, signal.tolerance, layers))
    return [*checks, _check("sampler", _sampler_error(model, ids), model)]


def _check(name: str, error: float | None, model: Model, scale: int = 1, layers: list[int] | None = None) -> Check:
    tolerance = scale * (1e-3 if model.is_exact else 0.1)
    return Check(name=name, error=error, tolerance=tolerance, ok=error is None or error <= tolerance, layers=layers)


@torch.no_grad()
def _sampler_error(model: Model, ids: np.ndarray) -> float:
    """The distributions that a batch of unequal prompts draws its tokens from."""
    prompts = [ids[:-_DRAWN], ids[2:14]]

    def step(cache: Cache, _: object, tokens: torch.Tensor, __: object) -> tuple[torch.Tensor, torch.Tensor]:
        logits = model.logits(model.runner.extend(cache, tokens[:, None])[:, 0])
        return logits, logits.log_softmax(-1)

    scheduler, recorders = LocalScheduler(model, len(prompts), step), [Recorder() for _ in prompts]
    sequences = [
        SequenceState(
            str(seed), Request(tuple(prompt.tolist()), seed), Sampling(_DRAWN), model.context_length, recorders[seed]
        )
        for seed, prompt in enumerate(prompts)
    ]
    deque(scheduler.run(sequences), maxlen=0)
    errors = []
    for prompt, sequence, recorder in zip(prompts, sequences, recorders, strict=True):
        whole = np.array([*prompt, *sequence.tokens])
        drawn_at = np.arange(len(prompt) - 1, len(whole))
        expected = plain_logprobs(model.runner.parts, whole, drawn_at).cpu().numpy()
        found, expected = (each.clip(min=-1e3) for each in (np.stack(recorder.projected), expected))
        found, expected = (each - each.mean(1, keepdims=True) for each in (found, expected))
        errors.append(_error(found[None], expected[None], model))
    return max(errors)


def _error(found: np.ndarray, expected: np.ndarray, model: Model) -> float:
    """In the worst layer of [layer, token, column] values.

    With less than float32, rounding may send a token to another expert, so the median token counts, not the worst.
    """
    errors = np.linalg.norm(found - expected, axis=2) / np.linalg.norm(expected, axis=2).clip(min=1e-20)
    return float(np.max((np.max if model.is_exact else np.median)(errors, axis=1)))
