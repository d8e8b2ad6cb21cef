"""Each signal and the sampler, beside the model's own plain forward pass."""

from collections import deque

import numpy as np
import torch

from probekit.core.vocabulary import CHOSEN_COLUMN
from probekit.engines.doctor.plain import plain_attributions, plain_logprobs, plain_values
from probekit.engines.doctor.results import Check
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.local import LocalScheduler
from probekit.engines.scheduling import Recorder, SequenceState
from probekit.models.extraction.capture import Capture
from probekit.models.model import Model
from probekit.models.runner import Cache
from probekit.models.signals.ig import baseline_ids, integrated_gradients
from probekit.models.signals.spans import Spans
from probekit.store.layout import Grid

_POOLS = {"mlp": "tokens", "neurons": "tokens", "residual": "tokens", "attention": "rows"}
_RESPONSE, _DRAWN, _IG_TOKENS, _IG_STEPS = 24, 8, 20, 2


def run_checks(model: Model, ids: np.ndarray) -> list[Check]:
    """`ids` is a text of the length to check at."""
    errors = _signal_errors(model, ids) | {
        "ig": _ig_error(model, ids[:_IG_TOKENS]),
        "sampler": _sampler_error(model, ids),
    }
    checks: list[Check] = []
    for name, error in errors.items():
        tolerance = 1e-3 if model.is_exact else 0.1
        tolerance *= 3 if name == "ig" else 1  # a gradient is rounded on the way back too
        layers = model.structure.layers_with(name) if name in _POOLS else None
        ok = error is None or error <= tolerance
        checks.append(Check(name=name, error=error, tolerance=tolerance, ok=ok, layers=layers))
    return checks


def _signal_errors(model: Model, ids: np.ndarray) -> dict[str, float | None]:
    """The last tokens of the text, in a batch with a shorter trace before it."""
    short, trace = (Spans(model.tokenizer, each[:-_RESPONSE], each[-_RESPONSE:], 1) for each in (ids[2:][-30:], ids))
    plan = {name: Grid((pool,), tuple(own)) for name, pool in _POOLS.items() if (own := model.structure.sites[name])}
    batch = [short, trace][-len(model.runner.passes([len(short), len(trace)])[-1]) :]
    values = Capture(model, plan | {"topk": Grid(("tokens",), (None,))}, batch).launch().collect()[-1]
    queries = trace.queries("rows")
    expected = plain_values(model.runner.parts, ids, trace.positions("tokens"), queries)
    found = {name: values[name][_POOLS[name]] for name in plan}
    if "attention" in found:
        by_query = found["attention"].reshape(len(found["attention"]), len(queries), len(ids), -1)
        found["attention"] = by_query.swapaxes(2, 3).reshape(*by_query.shape[:2], -1)
    errors = {name: _error(found[name], expected[name], model) if name in found else None for name in _POOLS}
    chosen = values["topk"]["tokens"][:, None, :, CHOSEN_COLUMN]
    return {"topk": _error(chosen, expected["topk"].swapaxes(1, 2), model)} | errors


def _ig_error(model: Model, ids: np.ndarray) -> float | None:
    if model.quantisation and not model.quantisation.has_gradients:
        return None
    start, targets = len(ids) // 2, np.arange(len(ids) - 3, len(ids))
    (found,) = integrated_gradients(model, ids[:-3], start, [(ids[-3:], targets)], _IG_STEPS)
    expected = plain_attributions(model.runner.parts, ids, baseline_ids(model, ids, start), targets, _IG_STEPS)
    return _error(found.tokens[None, None], expected[None, None], model)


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
            str(seed), Request(tuple(prompt.tolist()), seed), Sampling(_DRAWN), model.context, recorders[seed]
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
