"""The forms that the papers ask a reply to take, and counts of those that could be read."""

from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict

from probekit.data.grading.grader import Grader
from probekit.data.thinking import CLOSE, OPEN
from probekit.data.traces import Trace
from probekit.data.verdicts import read_tagged
from probekit.engines.constraints import OutputConstraint, forced
from probekit.reports.wording import Rows

_FEW = 0.8


class ReplyCounts(TypedDict):
    replies: int
    parsed: int
    forced: NotRequired[int]  # by --constrain


def tag_constraint(tag: str, start: str = "") -> OutputConstraint:
    def is_met(reply: Trace) -> bool:
        return bool(not reply.cut_off and read_tagged(reply.reply, tag))

    return OutputConstraint(tag, f"<{tag}>{start}", is_met, closing=f"</{tag}>")


def answer_constraint(grader: Grader) -> OutputConstraint:
    return OutputConstraint(
        "answer", "The final answer is \\boxed{", lambda reply: bool(grader.answer(reply)), closing="}", limit=32
    )


PLAN_CONSTRAINT = tag_constraint("plan", "\n1.")


def plan_of(reply: Trace) -> str:
    """If the plan had to be asked for again, it is that one alone."""
    return (read_tagged(reply.reply, "plan") if "plan" in forced(reply) else reply.reply) or ""


def tokens_of(reply: Trace) -> int:
    return len(reply.response_token_ids or ())


def has_thought(trace: Trace) -> bool:
    """A model may think even after an empty span, whether we wrote that or it did."""
    return bool(trace.thinking) or any(tag in (trace.reply or "") for tag in (OPEN, CLOSE))


def parsing_notes(replies: Mapping[str, ReplyCounts], constrained: bool) -> list[str]:
    """From the counts of each kind of reply."""
    few, continued, notes = [], [], []
    for kind, each in replies.items():
        if each["parsed"] < _FEW * each["replies"]:
            few.append(f"{kind} ({each['parsed']} of {each['replies']})")
        if each.get("forced"):
            continued.append(f"{kind} ({each['forced']} of {each['replies']})")
    if continued:
        notes.append(f"Replies that were cut off or lacked their form were continued into it: {', '.join(continued)}.")
    if few:
        remedy = "" if constrained else " --constrain makes each take its form."
        notes.append(f"Few replies could be read: {', '.join(few)}.{remedy}")
    return notes


def parsed_rows(columns: Sequence[Mapping[str, ReplyCounts]]) -> Rows:
    kinds = dict.fromkeys(kind for column in columns for kind in column)
    return [
        [f"Parsed: {kind}", *(_parsed(column[kind]) if kind in column else "-" for column in columns)] for kind in kinds
    ]


def _parsed(counts: ReplyCounts) -> str:
    causes = {"cut off": counts.get("cut_off"), "with no room": counts.get("too_long"), "forced": counts.get("forced")}
    share = f"{counts['parsed']} of {counts['replies']} ({counts['parsed'] / counts['replies']:.0%})"
    return ", ".join([share, *(f"{count} {cause}" for cause, count in causes.items() if count)])
