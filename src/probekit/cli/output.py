"""What commands print: the monitor's events as they come, and a summary when they end."""

import io
import json
import os
import sys
from collections.abc import Iterable
from typing import Any

from probekit.core.console import printable
from probekit.engines.doctor.results import Diagnosis
from probekit.reports.summary import Results
from probekit.reports.wording import number
from probekit.store.health import StoreHealth
from probekit.store.summary import StoreInfo, store_facts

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
    unit = token.get("probe_label", {}).get("unit")
    if unit:  # a step's score comes only at its end, and a token's is its colour
        steps = token.get("step_scores")
        scores = f"  [step {len(steps) - 1}: P(wrong) {number(steps[-1])}]" if steps else ""
    if coloured:
        share = 0.5 if token["score"] is None or _target(token) or unit == "step" else token["score"]
        share = 1 - share if unit else share
        colour = ";".join(str(round(low + share * (high - low))) for low, high in ((230, 40), (110, 150), (0, 255)))
        unsure = ";4" if token["confidence"] is not None and token["confidence"] < _UNSURE else ""
        line, rest = (text and f"\x1b[38;2;{colour}{unsure}m{text}\x1b[0m" for text in (line, rest))
        scores = scores and f"\x1b[2m{scores}\x1b[0m"
    return line + scores + newline + rest


def _ending(trace: dict[str, Any]) -> str:
    known = [value for value in trace["confidences"] if value is not None]
    scores = _scores(trace, sum(known) / len(known) if known else None)
    failure = "" if "unit" in trace.get("probe_label", {}) else ", which counts as a failure whatever the score"
    cut_off = f"; cut off{failure}" if trace["cut_off"] else ""
    stopped = f"; thinking stopped after {trace['thinking_closed_at']}" if trace.get("stopped_thinking") else ""
    if discarded := trace.get("discarded_tokens"):
        stopped += f"; {discarded} more went on answers that were discarded"
    return f"\n== {scores}, {len(trace['confidences'])} tokens{stopped}{cut_off}\n"


def _target(event: dict[str, Any]) -> str | None:
    """None for two classes, where the score is a probability."""
    return event.get("probe_label", {}).get("kind")


def _scores(event: dict[str, Any], confidence: float | None) -> str:
    score = event["score"]
    if isinstance(event.get("scores"), dict):
        text = ", ".join(f"P({printable(name)}) {chance:.2f}" for name, chance in event["scores"].items())
    elif event["event"] == "trace" and "first_error" in event:
        text = "no step flagged" if event["first_error"] is None else f"first error in step {event['first_error']}"
    elif event["event"] == "trace" and "span_texts" in event:
        text = f"flagged {', '.join(map(repr, event['span_texts'] or ())) or 'nothing'}"
    elif score is None:
        text = "no score"
    elif _target(event):
        text = f"predicted {score:.3g}"
    else:
        label = event.get("probe_label", {}).get("column")
        text = f"P({'settled' if label == 'settled' else 'positive' if label else 'right'}) {score:.2f}"
    return text if confidence is None else f"{text}, confidence {confidence:.1f}"


def summarise(command: str, result: Any) -> str:
    if command == "extract":
        lines = [str(result.path), *_store_lines(result.describe())]
    elif command == "info":
        lines = _store_lines(result)
    elif command == "verify":
        lines = _health_lines(result)
    elif command == "doctor":
        lines = _diagnosis_lines(result)
    elif isinstance(result, Results):
        lines = [result.summary()]
    else:
        lines = [str(result)]
    return printable("\n".join(lines))


def _store_lines(store: StoreInfo) -> list[str]:
    return [f"{name:<10} {text}" for name, text in store_facts(store)]


def _health_lines(health: StoreHealth) -> list[str]:
    lines = []
    for damage in health["damage"]:
        ids = damage["traces"]
        lines.append(
            f"{damage['path']} {damage['problem']}" + (f" ({len(ids)} traces, such as {ids[0]})" if ids else "")
        )
    if health["ok"]:
        lines.append(f"{health['store']} is sound: {health['traces']:,} traces in {health['parts']:,} part(s).")
        if health["pending_traces"]:
            lines.append(f"{health['pending_traces']:,} more traces are not extracted yet.")
    else:
        lines.append(f"{health['store']} is damaged. Run `probekit extract` again to mend it.")
    if health["unfinished_parts"]:
        lines.append(f"Unfinished, and safe to delete if no job is running: {' '.join(health['unfinished_parts'])}")
    return lines


def _diagnosis_lines(found: Diagnosis) -> list[str]:
    weights = "random weights" if found["random_weights"] else found["quantisation"]
    facts = (found["model_type"], f"{found['layers']} layers", weights, found["dtype"], f"on {found['device']}")
    lines = [
        f"{found['model']}: {', '.join(filter(None, facts))}",
        f"It uses the {found['runner']} runner.",
        *found["notes"],
    ]
    if tags := found["thinking"]:
        lines.append(f"It thinks between {tags[0]} and {tags[1]}.")
    lines.append(f"\nError against its own forward pass, at {found['checked_tokens']} tokens:")
    for check in found["checks"]:
        error = check["error"]
        if error is None:
            lines.append(f"  {check['name']:<10} not in this model")
            continue
        some = check["layers"] is not None and len(check["layers"]) < found["layers"]
        where = f"; only in layers {', '.join(map(str, check['layers'] or ()))}" if some else ""
        verdict = "agrees" if check["ok"] else f"WRONG, over {check['tolerance']:.0e}"
        lines.append(f"  {check['name']:<10} {error:.1e}  {verdict}{where}")
    lines.append(f"\n{'tokens':>8}{'extracted/s':>14}{'sampled/s':>12}{'peak memory':>14}")
    for row in found["timings"]:
        rates = (row["extract_tokens_per_second"], row["sample_tokens_per_second"])
        extracted, sampled = (f"{rate:,.0f}" if rate else "-" for rate in rates)
        memory = f"{row['peak_memory_bytes'] / 1e9:.2f} GB" if row["peak_memory_bytes"] else "ran out"
        lines.append(f"{row['tokens']:>8}{extracted:>14}{sampled:>12}{memory:>14}")
    advice = "Do not rely on this model here. Try --dtype float32: if it then agrees, rounding is the cause."
    return [*lines, "\nEverything agrees." if found["ok"] else f"\n{advice}"]
