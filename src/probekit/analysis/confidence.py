"""Token confidence along a trace: its segments, its four patterns, and how often they mislead."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from probekit.core.errors import ProbekitError
from probekit.probing.dataset import TraceSet
from probekit.stats.auc import FEWEST_PROBLEMS, Estimate, Outcomes, resample
from probekit.store.layout import Feature

SEGMENTS = ("mean", "start", "middle", "end")
PATTERNS = ("high", "low", "increasing", "decreasing", "other")
_TOPK = Feature("topk", None, "tokens")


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
    return [float(part.mean()) if len(part) else np.nan for part in (confidence, *parts)]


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


def analyse_confidence(sets: Sequence[TraceSet], window: int | None, given: Thresholds, seed: int) -> dict[str, Any]:
    """`sets` starts with the training set, whose quantiles fill in the thresholds that are not given."""
    if sets[0].why_missing(_TOPK):
        return {"reason": "the topk signal is not stored", "sets": []}
    values = [None if traces.why_missing(_TOPK) else _segments(traces, window) for traces in sets]
    assert values[0] is not None
    whole = values[0][~np.isnan(values[0]).any(1), 1:]
    if not len(whole):
        return {"reason": "every training trace is shorter than three tokens", "sets": []}
    thresholds = fill_thresholds(whole, given)
    return {
        "reason": None,
        "window": window,
        "thresholds": asdict(thresholds),
        "sets": [
            summarise(traces.name, traces.labels, traces.problems, segments, thresholds, seed)
            for traces, segments in zip(sets, values, strict=True)
            if segments is not None and len(traces)
        ],
    }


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
) -> dict[str, Any]:
    """`values` is [trace, segment], as `segment` gives it."""
    outcomes = Outcomes(labels, problems)
    counts = resample(outcomes.count, seed)
    patterns = classify(values[:, 1:], thresholds)

    def mean(column: np.ndarray, rows: np.ndarray) -> dict[str, Any]:
        rows = rows & ~np.isnan(column)
        sizes = np.bincount(outcomes.problems[rows], minlength=outcomes.count)
        sums = np.bincount(outcomes.problems[rows], column[rows], minlength=outcomes.count)
        with np.errstate(invalid="ignore"):
            draws = sums @ counts / (sizes @ counts) if np.count_nonzero(sizes) >= FEWEST_PROBLEMS else None
        estimate = Estimate(float(column[rows].mean()) if rows.any() else None, draws)
        return {"value": estimate.value, "ci": estimate.interval}

    return {
        "name": name,
        "misalignment_rate": mean(misaligned(patterns, labels).astype(float), np.ones(len(labels), bool)),
        **{
            outcome: {
                "traces": int(rows.sum()),
                "segments": {name: mean(values[:, column], rows) for column, name in enumerate(SEGMENTS)},
                "patterns": {name: int((patterns[rows] == name).sum()) for name in PATTERNS},
            }
            for outcome, rows in (("right", labels), ("wrong", ~labels))
        },
    }
