"""Finding the responses whose thinking never closed, in a file that does not say that their prompts opened it."""

from collections.abc import Iterable

from probekit.data.thinking import format_of
from probekit.data.traces import Trace

_STRAY = 0.1  # of the responses; a model that does not think may write a closing tag now and then


def unclosed_ids(traces: Iterable[Trace]) -> set[str]:
    """Where responses close a span that they did not open, the prompts opened it, and one with no tag is unfinished."""
    closing, untagged = 0, set()
    for trace in traces:
        marks = format_of("", trace.response, trace.thinking_tags)
        if trace.prompt or trace.reasoning or trace.cut_off or (marks.sign or marks.open) in trace.response:
            continue
        if marks.close in trace.response:
            closing += 1
        elif not trace.finish_reason:
            untagged.add(trace.id)
    return untagged if closing > _STRAY * (closing + len(untagged)) else set()
