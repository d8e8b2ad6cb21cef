"""Integrated Gradients against plain captum: the same input, baseline, target and steps."""

from functools import partial
from typing import Any

import numpy as np
import torch
from captum.attr import IntegratedGradients

from benchmarks.extraction import ours
from benchmarks.harness import CUDA, DEVICE, TOLERANCE, at_best, once, race, require_equal, verdict
from benchmarks.workloads import HOME, SAMPLES, peer_model, real_model, real_traces
from probekit.data.trace_files import read_traces
from probekit.models.extraction.encoding import Encoded, Encoder
from probekit.models.model import Model
from probekit.models.signals.attributions import baseline_ids

STEPS = 32 if CUDA else 8


def plain_captum(network: Any, model: Model, traces: list[Encoded], batch: int) -> tuple[np.ndarray, float]:
    """Every trace's attributions end to end, and the median completeness error."""
    attributions, errors = [], []
    for trace in traces:
        spans = trace.spans
        targets = torch.from_numpy(spans.response[:16]).to(DEVICE)
        ids = np.concatenate([spans.prompt, spans.response[: len(targets) - 1]])
        both = torch.from_numpy(np.stack([ids, baseline_ids(model, ids, spans.question_start(trace.text[0]))]))
        ends = network.get_input_embeddings()(both.to(DEVICE)).float()

        def forward(embeddings: torch.Tensor, targets: torch.Tensor = targets) -> torch.Tensor:
            output = network(inputs_embeds=embeddings.to(network.dtype), use_cache=False, logits_to_keep=len(targets))
            return output.logits.float().log_softmax(-1)[:, range(len(targets)), targets].sum(1)

        found = IntegratedGradients(forward).attribute(ends[:1], ends[1:], n_steps=STEPS, internal_batch_size=batch)
        with torch.no_grad():
            at_input, at_baseline = forward(ends).tolist()
        attributions.append(found[0].sum(-1).detach().cpu().numpy())
        errors.append(abs(attributions[-1].sum() / (at_input - at_baseline) - 1))
    return np.concatenate(attributions), float(np.median(errors))


def ig() -> None:
    model, path = Model(real_model()), HOME / "ig.jsonl"
    chosen = [trace for trace in read_traces(real_traces()) if trace.response_token_ids][: SAMPLES * (4 if CUDA else 1)]
    path.write_bytes(b"".join(trace.to_line() for trace in chosen))
    traces = list(map(Encoder(model, 16), chosen))

    def read(store: Any) -> tuple[np.ndarray, float]:
        tokens, completeness = (dict(store.sequences(name)) for name in ("ig.tokens", "ig.completeness"))
        return np.concatenate([tokens[t.id] for t in chosen]), float(np.median([c[0] for c in completeness.values()]))

    mine = partial(ours, model, path, read, signals=("ig",), ig_steps=STEPS)
    captum = partial(plain_captum, peer_model(real_model()), model)
    size = at_best("captum", partial(captum, traces[:2]), (STEPS // 4, STEPS // 2, STEPS)).args[-1]
    (expected, our_error), (found, their_error) = once(mine)[0], once(partial(captum, traces, size))[0]
    require_equal("captum", found, expected, 4 * TOLERANCE)
    if our_error > their_error + TOLERANCE:
        raise SystemExit("The completeness error is larger than captum's, so their times mean nothing.")
    print(f"  median completeness error at {STEPS} steps: probekit {our_error:.4f}, captum {their_error:.4f}")
    single = HOME / "ig-single.jsonl"
    single.write_bytes(chosen[0].to_line())
    mine_all, theirs_all, mine_one, theirs_one = race(
        {
            "probekit": mine,
            "captum": partial(captum, traces, size),
            "probekit, one trace": partial(ours, model, single, signals=("ig",), ig_steps=STEPS),
            "captum, one trace": partial(captum, traces[:1], size),
        }
    ).values()
    verdict("speed over captum", theirs_all.seconds / mine_all.seconds, at_least=2)
    verdict("speed over captum on one trace, which shares nothing", theirs_one.seconds / mine_one.seconds, at_least=1)
