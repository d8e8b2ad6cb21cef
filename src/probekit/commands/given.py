"""The traces that a command is given, and the file that it may write them back to."""

from collections.abc import Iterator
from pathlib import Path

from probekit.commands.options.groups import WithTraces
from probekit.core.errors import ProbekitError
from probekit.data.traces import LINE_START, Trace, read_traces, require_jsonl


def read_given_traces(options: WithTraces) -> Iterator[Trace]:
    columns = {"question_column": options.question_column, "answer_column": options.answer_column}
    return read_traces(options.traces, limit=options.limit, seed=options.seed, requests=options.requests, **columns)


def require_replaceable(options: WithTraces, out: Path, command: str, field: str) -> None:
    """`out` must be new, or the input itself, or from an earlier call, which `field` shows."""
    require_jsonl(out)
    if out.resolve() == options.traces.resolve():
        if options.limit:
            raise ProbekitError(f"With --limit, writing {out} in place would lose traces. Give a new --out.")
    elif out.exists():
        with out.open("rb") as file:
            line = file.readline()
        if line and not (line.startswith(LINE_START) and f'"{field}": '.encode() in line):
            raise ProbekitError(f"{out} exists, and `probekit {command}` did not write it. Give a new --out.")
