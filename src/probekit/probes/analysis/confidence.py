"""Token confidence along a trace: its segments, its four patterns, and how often they mislead."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from probekit.core.errors import ProbekitError
from probekit.core.stats.intervals import Mean, bootstrap_mean, resample
from probekit.probes.analysis.results import ConfidenceResults, OutcomeConfidence, SetConfidence
from probekit.probes.dataset import TraceSet

SEGMENTS = ("mean", "start", "middle", "end")
PATTERNS = ("high", "low", "increasing", "decreasing", "other")


@dataclass(frozen=True)
class Thresholds:
    high: float | None = None
    low: float | None = None
    change: float | None = None


def segment(confidence: np.ndarray, window: int | None) -> list[float]:
    """The mean of the whole trace, and of its start, middle and end. Windows overlap in a short trace."""
    if window is None:
        parts = np.array_split(confidence, 3)
    else:
        middle = max(0, (len(confidence) - window) // 2)
        parts = [confidence[:window], confidence[middle : middle + window], confidence[-window:]]
    return [_known_mean(part) for part in (confidence, *parts)]


def is_enough(known: int, tokens: int) -> bool:
    """A server may leave a token's confidence unknown. A mean skips one such token, or up to a tenth of them."""
    return known > 0 and tokens - known <= max(1, tokens / 10)


def _known_mean(confidence: np.ndarray) -> float:
    known = confidence[np.isfinite(confidence)]
    return float(known.mean()) if is_enough(len(known), len(confidence)) else np.nan


def classify(segments: np.ndarray, thresholds: Thresholds) -> np.ndarray:
    """The pattern of each row of [trace, start middle end]. A level that holds throughout comes before a trend."""
    rise = segments[:, 2] - segments[:, 0]
    rules = [
        (segments > thresholds.high).all(1),
        (segments < thresholds.low).all(1),
        rise > thresholds.change,
        -rise > thresholds.change,
    ]
    return np.select(rules, PATTERNS[:4], "other")


def misaligned(patterns: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Sure or growing surer, yet wrong; or unsure or growing less sure, yet right."""
    return np.where(labels, np.isin(patterns, ["low", "decreasing"]), np.isin(patterns, ["high", "increasing"]))


def analyse_confidence(sets: Sequence[TraceSet], window: int | None, given: Thresholds, seed: int) -> ConfidenceResults:
    """`sets` starts with the training set, whose quantiles fill in the thresholds that are not given."""
    if sets[0].why_no_tokens:
        return {"reason": sets[0].why_no_tokens, "sets": []}
    values = {traces: _segments(traces, window) for traces in sets if not traces.why_no_tokens}
    whole = values[sets[0]][~np.isnan(values[sets[0]]).any(1), 1:]
    if not len(whole):
        return {"reason": "every training trace is shorter than three tokens", "sets": []}
    thresholds = fill_thresholds(whole, given)
    summaries = [
        summarise(traces.name, traces.labels, traces.problems, segments, thresholds, seed)
        for traces, segments in values.items()
        if len(traces)
    ]
    return {"reason": None, "window": window, "thresholds": asdict(thresholds), "sets": summaries}


def fill_thresholds(segments: np.ndarray, given: Thresholds) -> Thresholds:
    """Those that are not given come from the quantiles of [trace, start middle end]."""
    low, high = np.quantile(segments, [1 / 3, 2 / 3]).tolist()
    defaults = {"high": high, "low": low, "change": float(np.median(np.abs(segments[:, 2] - segments[:, 0])))}
    chosen = defaults | {name: value for name, value in asdict(given).items() if value is not None}
    if chosen["low"] > chosen["high"]:
        raise ProbekitError(
            f"The threshold for low confidence ({chosen['low']:.3g}) is above that for high confidence "
            f"({chosen['high']:.3g}). Set --confidence-low below --confidence-high."
        )
    return Thresholds(**chosen)


def _segments(traces: TraceSet, window: int | None) -> np.ndarray:
    values = np.empty((len(traces), len(SEGMENTS)))
    for row, confidence in traces.each("confidence"):
        values[row] = segment(confidence, window)
    return values


def summarise(
    name: str, labels: np.ndarray, problems: np.ndarray, values: np.ndarray, thresholds: Thresholds, seed: int
) -> SetConfidence:
    """`values` is [trace, segment], as `segment` gives it."""
    names, problems = np.unique(problems, return_inverse=True)
    counts, patterns = resample(len(names), seed), classify(values[:, 1:], thresholds)

    def mean(column: np.ndarray, rows: np.ndarray) -> Mean:
        rows = rows & ~np.isnan(column)
        found = bootstrap_mean(column[rows], counts, problems[rows])
        return {"value": found.value, "ci": found.ci}

    def outcome(rows: np.ndarray) -> OutcomeConfidence:
        return {
            "traces": int(rows.sum()),
            "segments": {name: mean(values[:, column], rows) for column, name in enumerate(SEGMENTS)},
            "patterns": {name: int((patterns[rows] == name).sum()) for name in PATTERNS},
        }

    rate = mean(misaligned(patterns, labels).astype(float), ~np.isnan(values).any(1))
    return {"name": name, "misalignment_rate": rate, "right": outcome(labels), "wrong": outcome(~labels)}
