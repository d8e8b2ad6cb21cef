"""What the report's viewer shows of a trace: each token with its score, confidence and attribution."""

import numpy as np
import torch

from probekit.core.console import progress
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.files import read_if_current, write_json
from probekit.core.results import FORMAT_VERSION, VIEWER
from probekit.data.grading.answers import answer_lead
from probekit.data.trace_files import read_traces
from probekit.data.traces import Trace
from probekit.inference.solving.results import Attributions, TraceView
from probekit.inference.solving.sampling import SampleFile
from probekit.models.signals.ig import integrated_gradients
from probekit.models.signals.spans import Spans
from probekit.models.text import token_texts


def write_views(file: SampleFile, drawn: list[str]) -> None:
    """Of the named samples, the first right and the first other answers, in turn. Views that are on disk are kept."""
    options = file.options
    ranked = sorted((name for name in drawn if file.samples[name].tokens), key=lambda n: not file.samples[n].answer)
    kinds = [[name for name in ranked if bool(file.samples[name].right) == right] for right in (True, False)]
    names = [kind[place] for place in range(options.view) for kind in kinds if place < len(kind)][: options.view]
    traces = [trace for trace in read_traces(file.path) if trace.id in names]
    settings = options.ig_target, options.ig_steps, [(file.samples[n].answer, file.samples[n].right) for n in names]
    inputs, path = digest(settings, *(trace.to_line() for trace in traces)), options.out / VIEWER
    if read_if_current(path, inputs=inputs):
        return
    views = []
    with progress("viewer", len(traces), "trace", quiet=not traces) as bar:
        for trace in traces:
            views.append(_view(file, trace))
            bar.update()
    write_json(path, {"format_version": FORMAT_VERSION, "inputs": inputs, "traces": views}, indent=None)


def _view(file: SampleFile, trace: Trace) -> TraceView:
    model, sample, target, steps = file.model, file.samples[trace.id], file.options.ig_target, file.options.ig_steps
    prompt, response = trace.prompt_token_ids or [], trace.response_token_ids or []
    spans = Spans(
        model.tokenizer,
        np.array(prompt),
        np.array(response),
        16,
        trace.choices,
        answer_lead(trace.prefill),
        trace.thinking_tags,
        trace.question,
    )
    if not len(spans.positions(target)):
        target = "first"
    ig: Attributions = {"target": target, "attributions": [], "error": None, "reason": "the span is empty"}
    if file.options.remote.server and not file.probe:
        ig["reason"] = "the model is on a server"
    elif len(targets := spans.positions(target)):
        try:
            start = spans.question_start(trace.question)
            (found,) = integrated_gradients(model, spans.prompt, start, [(spans.response, targets)], steps)
        except (ProbekitError, torch.OutOfMemoryError):
            ig["reason"] = "it does not fit in memory"
        else:
            ig["reason"] = "its values are not finite"
            if np.isfinite([*found.tokens, found.error]).all():
                ig |= {"attributions": found.tokens.tolist(), "error": float(found.error), "reason": None}
    return {
        "id": trace.id,
        "reference": trace.answer,
        "cut_off": trace.cut_off,
        "prompt_tokens": len(prompt),
        "texts": token_texts(model.tokenizer, prompt + response),
        "score": trace.extra.get("score"),
        "scores": trace.extra.get("scores", []),
        "confidences": trace.extra.get("confidences") or [None] * len(response),
        "ig": ig,
        "answer": sample.answer,
        "right": sample.right,
    }
