"""Grouping traces into batches by a budget of tokens."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from probekit.extraction.encoding import Encoded

_WINDOW_BATCHES = 64  # traces are sorted within a window, so memory does not grow with their number


def batches(traces: Iterable[Encoded], budget: int) -> Iterator[list[Encoded]]:
    """Batches of at most `budget` packed tokens, or of one longer trace. Samples of a prompt stay together."""
    window: list[Encoded] = []
    tokens = 0
    for trace in traces:
        window.append(trace)
        tokens += len(trace.spans)
        if tokens >= _WINDOW_BATCHES * budget:
            yield from _fill(window, budget)
            window, tokens = [], 0
    yield from _fill(window, budget)


def _fill(traces: list[Encoded], budget: int) -> Iterator[list[Encoded]]:
    by_prompt = defaultdict(list)
    for trace in sorted(traces, key=lambda trace: -len(trace.spans)):  # a lack of memory then shows at once
        by_prompt[trace.spans.prompt.tobytes()].append(trace)
    batch: list[Encoded] = []
    packed = longest = 0
    for samples in by_prompt.values():
        for index, trace in enumerate(samples):
            added = len(trace.spans.response) if index else len(trace.spans)
            # Attention alone sees padded rows, which are held to a budget of their own.
            padded = (len(batch) + 1) * max(longest, len(trace.spans))
            if batch and (packed + added > budget or padded > 2 * budget):
                yield batch
                batch, packed, longest, added = [], 0, 0, len(trace.spans)
            batch.append(trace)
            packed, longest = packed + added, max(longest, len(trace.spans))
    if batch:
        yield batch
