"""Traces that version 0.1.0 graded."""

from probekit.data.adapters.verl import without_dated_header
from probekit.data.traces import Trace


def upgraded_system(trace: Trace, system: str | None) -> str | None:
    """That of a verl log still held the dated header which the chat template adds."""
    is_from_verl = trace.extra.get("sent_message") is not None and "reward" in trace.extra
    return without_dated_header(system) if is_from_verl else system
