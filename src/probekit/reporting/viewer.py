"""The colours of the trace viewer."""

from collections.abc import Iterator, Sequence

import matplotlib as mpl
import numpy as np

from probekit.reporting.wording import Figures

_LOW_TO_HIGH = mpl.colors.LinearSegmentedColormap.from_list("viewer", ["#f0a04b", "#ffffff", "#6db3e8"])


def coloured_tokens(trace: Figures) -> Iterator[tuple[str, str, str]]:
    """Each token's text, its three colours as CSS variables, and its figures."""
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
        figures = {"score": score[place], "confidence": confidence[place], "IG": ig[place]}
        yield text, style, ", ".join(f"{name} {value:.3g}" for name, value in figures.items() if not np.isnan(value))
