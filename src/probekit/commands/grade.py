"""`grade`: traces to labelled traces."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from probekit.commands.given import read_given_traces, require_replaceable
from probekit.commands.options import GradeOptions
from probekit.commands.schema import command
from probekit.core.console import progress, say, warn
from probekit.core.errors import ProbekitError
from probekit.core.files import replacing
from probekit.data.thinking import CLOSE, OPEN
from probekit.data.traces import Trace
from probekit.grading.grader import grade_traces


@command(GradeOptions)
def grade(options: GradeOptions) -> Path:
    """Set each trace's `correct` to true, false, or null with a reason. Returns the new file's path."""
    require_replaceable(options, options.out, "grade", "correct")
    write_graded(grade_traces(read_given_traces(options), grader=options.grader), options.traces, options.out)
    return options.out


def write_graded(traces: Iterable[Trace], source: Path, out: Path) -> None:
    outcomes = Counter[str]()
    references = closed_only = untagged = 0
    with replacing(out) as file, progress("grade", None, "trace") as bar:
        for trace in traces:
            file.write(trace.to_line())
            outcomes[{True: "right", False: "wrong", None: str(trace.grade_reason)}[trace.correct]] += 1
            references += bool(trace.answer)
            if not (trace.prompt or trace.reasoning or trace.cut_off or OPEN in trace.response):
                closed_only += CLOSE in trace.response
                untagged += CLOSE not in trace.response
            bar.update()
        if not references:
            raise ProbekitError(
                f"{source} has no reference answers to grade against. "
                "Add an 'answer' column, or name one with --answer-column."
            )
    say(f"{out}: " + "; ".join(f"{outcome}: {count}" for outcome, count in outcomes.most_common()) + ".")
    if closed_only and untagged:
        warn(
            f"{closed_only} responses close a thinking span that their prompt must have opened, and {untagged} do "
            "not, so those may be cut off. They were graded as finished: add `prompt` or `finish_reason` to say."
        )
