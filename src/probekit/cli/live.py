"""Printing the monitor's events as they come."""

import io
import json
import os
import sys
from collections.abc import Iterable
from typing import Any

from probekit.core.console import printable

_UNSURE = 6  # a token of lower confidence is underlined


def print_events(events: Iterable[dict[str, Any]], as_json: bool) -> None:
    coloured = bool(os.environ.get("FORCE_COLOR")) or (sys.stdout.isatty() and not os.environ.get("NO_COLOR"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal cannot show
    in_line = False
    for event in events:
        if as_json:
            sys.stdout.write(json.dumps(event) + "\n")
        elif event["event"] == "token":
            sys.stdout.write(_token(event, coloured, in_line))
            in_line = not event["text"].endswith("\n")
        else:
            sys.stdout.write(_ending(event))
        sys.stdout.flush()


def _token(token: dict[str, Any], coloured: bool, in_line: bool) -> str:
    """Colour runs from orange, for surely wrong, to blue. The scores follow each line."""
    line, newline, rest = printable(token["text"]).partition("\n")
    scores = f"  [{_scores(token, token['confidence'])}]" if newline and (line or in_line) else ""
    if coloured:
        share = 0.5 if token["score"] is None else token["score"]
        colour = ";".join(str(round(low + share * (high - low))) for low, high in ((230, 40), (110, 150), (0, 255)))
        unsure = ";4" if token["confidence"] is not None and token["confidence"] < _UNSURE else ""
        line, rest = (text and f"\x1b[38;2;{colour}{unsure}m{text}\x1b[0m" for text in (line, rest))
        scores = scores and f"\x1b[2m{scores}\x1b[0m"
    return line + scores + newline + rest


def _ending(trace: dict[str, Any]) -> str:
    known = [value for value in trace["confidences"] if value is not None]
    scores = _scores(trace, sum(known) / len(known) if known else None)
    cut_off = "; cut off, which counts as a failure whatever the score" if trace["cut_off"] else ""
    return f"\n== {scores}, {len(trace['confidences'])} tokens{cut_off}\n"


def _scores(event: dict[str, Any], confidence: float | None) -> str:
    score, positive = event["score"], "positive" if "probe_label" in event else "right"
    text = "no score" if score is None else f"P({positive}) {score:.2f}"
    return text if confidence is None else f"{text}, confidence {confidence:.1f}"
