"""What the results say of how many replies could be read."""

from collections.abc import Mapping

from probekit.inference.solving.results import ReplyCounts

_FEW = 0.8


def form_notes(replies: Mapping[str, ReplyCounts], constrained: bool) -> list[str]:
    """From the counts of each kind of reply."""
    total = sum(each["replies"] for each in replies.values())
    forced = sum(each.get("forced", 0) for each in replies.values())
    if constrained:
        return [f"{forced} of {total} replies were cut off or lacked their form, and were continued into it."] * bool(
            forced
        )
    few = [
        f"{kind} ({each['parsed']} of {each['replies']})"
        for kind, each in replies.items()
        if each["parsed"] < _FEW * each["replies"]
    ]
    return [f"Few replies could be read: {', '.join(few)}. --constrain makes each take its form."] * bool(few)
