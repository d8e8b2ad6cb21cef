"""What the report's viewer shows of a trace: each token with its score, confidence and attribution."""

import numpy as np
import torch

from probekit.core.errors import ProbekitError
from probekit.data.traces import Trace
from probekit.models.model import Model
from probekit.models.text import IncrementalDetokenizer
from probekit.signals.ig import integrated_gradients
from probekit.signals.spans import Spans
from probekit.solving.results import Attributions, TraceView
from probekit.solving.voting import Sample


def view(model: Model, trace: Trace, sample: Sample, target: str, steps: int) -> TraceView:
    prompt, response = trace.prompt_token_ids or [], trace.response_token_ids or []
    spans = Spans(model.tokenizer, np.array(prompt), np.array(response), 16, trace.choices)
    if not len(spans.positions(target)):
        target = "first"
    ig: Attributions = {"target": target, "attributions": [], "error": None, "reason": "the span is empty"}
    if len(targets := spans.positions(target)):
        try:
            start = spans.question_start(trace.question)
            (found,) = integrated_gradients(model, spans.prompt, start, [(spans.response, targets)], steps)
        except (ProbekitError, torch.OutOfMemoryError):
            ig["reason"] = "it does not fit in memory"
        else:
            ig["reason"] = "its values are not finite"
            if np.isfinite([*found.tokens, found.error]).all():
                ig |= {"attributions": found.tokens.tolist(), "error": float(found.error), "reason": None}
    detokenizer, ids = IncrementalDetokenizer(model.tokenizer), prompt + response
    return {
        "id": trace.id,
        "reference": trace.answer,
        "cut_off": trace.cut_off,
        "prompt_tokens": len(prompt),
        "texts": [detokenizer.add(token, count == len(ids)) or "" for count, token in enumerate(ids, 1)],
        "score": trace.extra.get("score"),
        "scores": trace.extra.get("scores", []),
        "confidences": trace.extra["confidences"],
        "ig": ig,
        "answer": sample.answer,
        "right": sample.right if trace.answer else None,
    }
