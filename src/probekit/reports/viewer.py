"""Traces for a page to show token by token. However long they are, together they take a few megabytes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from probekit.inference.solving.results import TraceView
from probekit.probes.analysis.results import Example, Lens
from probekit.reports.study.metrics import SINGLE, STACKED, relabelled
from probekit.reports.wording import Rows, number

_TOKENS, _CHARACTERS = 100_000, 500_000  # on a page
_TITLE, _LONGEST_QUESTION, _CURVE_POINTS, _MOST_TRACES = 80, 2000, 300, 200
# A browser drops or merges control characters, which would shift the tokens.
_VISIBLE = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"}
_Values = Sequence[float | None]


class Scale(NamedTuple):
    """The colours of one kind of value, on every trace of a page: orange at `middle - reach`, blue at the other end."""

    title: str
    orange: str  # what that colour means
    blue: str
    middle: float = 0
    reach: float = 4
    in_log_odds: bool = True  # as are the colours of `score`, which is a probability

    def ticks(self) -> list[tuple[str, str]]:
        values = self.middle + self.reach * np.linspace(-1, 1, 5)
        spec = "z.3g" if self.middle else "+z.2g"
        return [(format(x, spec) if x else "0", f"{expit(x):.2f}" if self.in_log_odds else "") for x in values]


@dataclass(frozen=True)
class TracePanel:
    title: str
    question: str
    texts: Sequence[str]  # its tokens or steps. With no `values`, any pieces
    facts: Mapping[str, object]
    values: Mapping[str, _Values] = field(default_factory=dict)  # by scale, for each piece; `label` underlines it
    keys: Mapping[str, object] = field(default_factory=dict)  # to filter and sort by
    unit: str = "token"


class TraceViewer(NamedTuple):
    traces: Sequence[TracePanel]
    scales: Mapping[str, Scale]
    filters: Mapping[str, Mapping[str, str]] = {}  # by key, each value's name
    left_out: int = 0

    def contents(self) -> list[tuple[str, str]]:
        """Each trace's text, and its JSON for the page's script."""
        tokens = _shares([len(each.texts) if each.values else 0 for each in self.traces], _TOKENS)
        characters = _shares([sum(map(len, each.texts)) for each in self.traces], _CHARACTERS)
        return list(map(_content, self.traces, tokens, characters))


def _shares(needs: Sequence[int], total: int) -> list[int]:
    """Half is shared out evenly, and the rest goes to the first, so that those at least are whole."""
    even = np.minimum(needs, total // 2 // max(len(needs), 1))
    return (even + np.diff((needs - even).cumsum().clip(max=total - even.sum()), prepend=0)).tolist()


def _shortened(text: str, most: int) -> str:
    if len(text) > most:
        text = f"{text[: most // 2]}\n[{len(text) - most // 2 * 2:,} characters left out]\n{text[-(most // 2) :]}"
    return text.translate(_VISIBLE)


def _content(trace: TracePanel, tokens: int, characters: int) -> tuple[str, str]:
    """A long trace keeps its start and its end, and its curve stays whole."""
    texts, scores = trace.texts, trace.values.get("score", ())
    if not (trace.values and texts):
        return _shortened("".join(texts), characters), ""
    lengths, places = np.array([len(text) for text in texts], dtype=int), list(range(len(texts)))
    if len(texts) > tokens or lengths.sum() > characters:
        head, tail = (
            min(tokens // 2, int(each.cumsum().searchsorted(characters // 2))) for each in (lengths, lengths[::-1])
        )
        places = [*places[:head], -1, *places[len(places) - tail :]]
    gap = f"\n[{len(texts) - len(places) + 1:,} {trace.unit}s left out]\n"
    pieces = [texts[place] if place >= 0 else gap for place in places]

    def at(values: _Values, where: Sequence[int]) -> list[float | None]:
        found = (values[place] if 0 <= place < len(values) else None for place in where)
        return [None if each is None else float(f"{each:.3g}") for each in found]

    points = np.unique(np.linspace(0, len(texts) - 1, _CURVE_POINTS).round().astype(int)).tolist()
    data = {
        "count": len(texts),
        "unit": trace.unit.capitalize(),
        "gap": places.index(-1) if -1 in places else None,
        "lengths": list(map(len, pieces)),
        "values": {name: at(each, places) for name, each in trace.values.items()},
        "curve": [points, at(scores, points)] if any(each is not None for each in scores) else None,
    }
    return "".join(pieces).translate(_VISIBLE), json.dumps(data, separators=(",", ":"))


def _example_title(results: Mapping[str, Any], example: Example) -> str:
    label, score = example["label"], example["score"]
    if "prediction" in example:
        return f"{label}, taken for {example['prediction']}"
    if "unit" in results:
        what = "wrong step" if results["unit"] == "step" else "span"
        return f"{'Has a' if label else 'No'} {what}, highest score {number(score)}"
    if isinstance(label, bool):
        names = ("Negative", "Positive") if results.get("label") else ("Wrong", "Right")
        return f"{names[label]}, scored {number(score)}"
    return f"{label:g}, predicted {score:.3g}"


def _error_panel(results: Mapping[str, Any], each: Example, coloured: bool, **keys: object) -> TracePanel:
    whole = not each["response"] or each["response"] == each["question"]
    tokens: Mapping[str, Any] = each.get("tokens", {})
    names = ("score", "margin", "label") if coloured or "labels" in tokens else ()
    values = {name: tokens[f"{name}s"] for name in names if f"{name}s" in tokens}
    start = " ".join(each["question"][:400].split())
    facts = {"Reference": each.get("reference"), "Extracted answer": each.get("extracted_answer")}
    facts |= {"Grader's reason": each.get("grade_reason"), "Set": each["set"], "Id": each["id"]}
    return TracePanel(
        f"{_example_title(results, each)}: {start if len(start) <= _TITLE else start[:_TITLE] + '…'}",
        "" if whole else _shortened(each["question"], _LONGEST_QUESTION),
        tokens["texts"] if values else [each["response"] or each["question"]],
        facts,
        values,
        keys | {"error": each["error"], "score": each["score"], "set": each["set"], "length": len(each["response"])},
        tokens.get("unit", "token"),
    )


def error_viewer(results: Mapping[str, Any], stored: Mapping[str, Any]) -> TraceViewer:
    """Of a study's `viewer.json`. Tokens are coloured only by a probe that did not train on them."""
    by_probe = {STACKED: stored.get("stacked_examples", []), SINGLE: stored.get("examples", [])}
    coloured = bool((stored.get("explanation") or {}).get("held_out"))
    listed = [(probe, each) for probe, examples in by_probe.items() for each in examples]
    traces = [_error_panel(results, each, coloured, probe=probe, place=at) for at, (probe, each) in enumerate(listed)]
    wrong, right = relabelled(results, "wrong"), relabelled(results, "right")
    errors = {"": "all errors", "too high": f"{wrong}, scored high", "too low": f"{right}, scored low"}
    scales = {"score": Scale("the score so far", wrong, right), "margin": Scale("each token alone", wrong, right)}
    if "unit" in results:
        ends = ("wrong", "right") if results["unit"] == "step" else ("in a span", "outside")
        scales = {"score": Scale("the score", *ends, float(logit(results["threshold"]).clip(-12, 12)), reach=-4)}
        errors |= {"too high": "scored too high", "too low": "scored too low"}
    elif "target" in results:
        errors |= {"too high": "predicted too high", "too low": "predicted too low"}
    filters = {"probe": {name: name for name in by_probe}} if by_probe[STACKED] else {}
    filters |= {} if results.get("classes") else {"error": errors}
    return TraceViewer(traces, scales if any(each.values for each in traces) else {}, filters)


def sample_viewer(views: Sequence[TraceView]) -> TraceViewer:
    traces = []
    for view in views[:_MOST_TRACES]:
        before, ig = [None] * view["prompt_tokens"], view["ig"]
        values: dict[str, _Values] = {"score": [*before, *view["scores"]]} if view["scores"] else {}
        values |= {"confidence": [*before, *view["confidences"]], "IG": ig["attributions"]}
        remark = f"none, since {ig['reason']}"
        if not ig["reason"]:
            target = "final answer" if ig["target"] == "answer" else "first tokens"
            remark = f"of the {target}, with a completeness error of {ig['error']:.0%}"
        traces.append(TracePanel(_sample_title(view), "", view["texts"], {"IG": remark, "Id": view["id"]}, values))
    known = {
        name: [value for each in traces for value in each.values.get(name, ()) if value is not None]
        for name in ("score", "confidence", "IG")
    }
    low, high = np.quantile(known["confidence"] or [0], [0.02, 0.98]).tolist()
    reach = float(np.quantile(np.abs(known["IG"] or [0]), 0.95)) or 1
    scales = {
        "score": Scale("the score so far", "wrong", "right"),
        "confidence": Scale("token confidence", "unsure", "sure", (low + high) / 2, (high - low) / 2 or 1, False),
        "IG": Scale("IG attribution", "against", "for", 0, reach, False),
    }
    shown = {name: scale for name, scale in scales.items() if known[name]}
    return TraceViewer(traces, shown, left_out=len(views) - len(traces))


def _sample_title(trace: TraceView) -> str:
    outcome = {True: "Right", False: "Wrong", None: "Not graded"}[trace["right"]]
    facts = {"answer": trace["answer"] or "none", "reference": trace["reference"]}
    facts["score"] = None if trace["score"] is None else number(trace["score"])
    listed = ", ".join(f"{name} {value[:80]}" for name, value in facts.items() if value)
    return f"{'Cut off' if trace['cut_off'] else outcome}: {listed}"


def lens_rows(lens: Lens) -> Rows:
    """Tokens are quoted, so that their spaces show."""
    rows = [
        [
            cell
            for token in pair
            for cell in (json.dumps(token["text"], ensure_ascii=False), number(token["logit"], "+.2f"))
        ]
        for pair in zip(lens["promoted"], lens["suppressed"], strict=True)
    ]
    return [["Promoted token", "Promoted by", "Suppressed token", "Suppressed by"], *rows]
