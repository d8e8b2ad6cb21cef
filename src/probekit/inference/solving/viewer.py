"""What the report's viewer shows of a trace: each token with its score, confidence and attribution."""

from pathlib import Path

import numpy as np
import torch

from probekit.core.cache import Cache, cache_key
from probekit.core.console import progress
from probekit.core.errors import ProbekitError
from probekit.core.files import write_json
from probekit.data.grading.answers import answer_lead
from probekit.data.trace_files import read_traces
from probekit.data.traces import Trace
from probekit.inference.solving.results import Attributions, TraceView
from probekit.inference.solving.sampling import SampleFile
from probekit.models.signals.attributions import integrated_gradients
from probekit.models.signals.spans import Spans
from probekit.models.text import token_texts
from probekit.store.results import FORMAT_VERSION, VIEWER


def write_views(file: SampleFile, drawn: list[str], cache: Cache, folder: Path) -> None:
    """Of the named samples, the first right and the first other answers, in turn."""
    count, samples = file.options.view, file.samples
    ranked = sorted((name for name in drawn if samples[name].tokens), key=lambda name: not samples[name].answer)
    kinds = [[name for name in ranked if bool(samples[name].right) == right] for right in (True, False)]
    names = [kind[place] for place in range(count) for kind in kinds if place < len(kind)][:count]
    views = []
    with progress("viewer", len(names), "trace", quiet=not names) as bar:
        for trace in read_traces(file.path):
            if trace.id in names:
                views.append(_view(file, trace, cache))
                bar.update()
    write_json(folder / VIEWER, {"format_version": FORMAT_VERSION, "traces": views}, indent=None)


def _view(file: SampleFile, trace: Trace, cache: Cache) -> TraceView:
    prompt, response, sample = trace.prompt_token_ids or [], trace.response_token_ids or [], file.samples[trace.id]
    return {
        "id": trace.id,
        "reference": trace.answer,
        "cut_off": trace.cut_off,
        "prompt_tokens": len(prompt),
        "texts": token_texts(file.engine.checkpoint.tokenizer, prompt + response),
        "score": trace.extra.get("score"),
        "scores": trace.extra.get("scores", []),
        "confidences": trace.extra.get("confidences") or [None] * len(response),
        "ig": _attributions(file, trace, cache),
        "answer": sample.answer,
        "right": sample.right,
    }


def _attributions(file: SampleFile, trace: Trace, cache: Cache) -> Attributions:
    tokenizer, steps = file.engine.checkpoint.tokenizer, file.options.ig_steps
    prompt, response = np.array(trace.prompt_token_ids), np.array(trace.response_token_ids)
    lead = answer_lead(trace.prefill)
    spans = Spans(tokenizer, prompt, response, 16, trace.choices, lead, trace.thinking_tags, trace.question)
    target = file.options.ig_target if len(spans.positions(file.options.ig_target)) else "first"
    start, targets = spans.question_start(trace.question), spans.positions(target)
    none: Attributions = {"target": target, "attributions": [], "error": None, "reason": None}
    if file.engine.is_remote and not file.probe:
        return none | {"reason": "the model is on a server"}
    if not len(targets):
        return none | {"reason": "the span is empty"}
    key = cache_key(sampling=trace.extra["sampling"], ids=[prompt, response], start=start, targets=targets, steps=steps)
    if cache.get(key) is None:
        try:
            (found,) = integrated_gradients(file.engine.model, prompt, start, [(response, targets)], steps)
        except (ProbekitError, torch.OutOfMemoryError):
            return none | {"reason": "it does not fit in memory"}
        cache.put(key, [float(found.error), *found.tokens.tolist()])
    error, *attributions = cache.get(key)
    if not np.isfinite([error, *attributions]).all():
        return none | {"reason": "its values are not finite"}
    return none | {"attributions": attributions, "error": error}
