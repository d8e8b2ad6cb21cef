"""The colours and titles of the trace viewer."""

from collections.abc import Iterator, Sequence

import matplotlib as mpl
import numpy as np

from probekit.reporting.wording import number
from probekit.solving.results import TraceView

_LOW_TO_HIGH = mpl.colors.LinearSegmentedColormap.from_list("viewer", ["#f0a04b", "#ffffff", "#6db3e8"])


def coloured_tokens(trace: TraceView) -> Iterator[tuple[str, str, str]]:
    """Each token's text, its three colours as CSS variables, and its values."""
    length, prompt = len(trace["texts"]), trace["prompt_tokens"]

    def spread(values: Sequence[float | None], start: int) -> np.ndarray:
        found = np.full(length, np.nan)
        found[start : start + len(values)] = np.array(values, dtype=float)
        return found

    score, confidence = spread(trace["scores"], prompt), spread(trace["confidences"], prompt)
    ig = spread(trace["ig"]["attributions"], 0)
    low, high = np.nanquantile(confidence, [0.02, 0.98])
    largest = np.quantile(np.abs(trace["ig"]["attributions"] or [0]), 0.98) or 1
    shares = {"s": score, "c": (confidence - low) / (high - low or 1), "g": 0.5 + ig / largest / 2}
    colours = {name: _LOW_TO_HIGH(share, bytes=True) for name, share in shares.items()}  # NaN is transparent
    for place, text in enumerate(trace["texts"]):
        style = ";".join(f"--{name}:#{colour[place].tobytes().hex()}" for name, colour in colours.items())
        values = {"score": score[place], "confidence": confidence[place], "IG": ig[place]}
        yield text, style, ", ".join(f"{name} {value:.3g}" for name, value in values.items() if not np.isnan(value))


def view_title(trace: TraceView) -> str:
    outcome = {True: "Right", False: "Wrong", None: "Not graded"}[trace["right"]]
    facts = {"answer": trace["answer"] or "none", "reference": trace["reference"]}
    facts["score"] = None if trace["score"] is None else number(trace["score"])
    listed = ", ".join(f"{name} {value[:80]}" for name, value in facts.items() if value)
    return f"{'Cut off' if trace['cut_off'] else outcome}: {listed}"
