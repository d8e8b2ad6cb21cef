"""Traces for a page to show token by token. However long they are, together they take a few megabytes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probekit.inference.solving.results import TraceView
from probekit.probes.analysis.results import Example, Lens
from probekit.reports.wording import Rows, number

_TOKENS, _CHARACTERS = 100_000, 500_000  # on a page
_TITLE, _LONGEST_QUESTION, _CURVE_POINTS, _MOST_TRACES = 80, 2000, 300, 200
# A browser drops or merges control characters, which would shift the tokens.
_VISIBLE = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"}
_Values = Sequence[float | None]


@dataclass(frozen=True)
class Channel:
    """One value for each token. Its colours run from `middle - reach` to `middle + reach`."""

    values: _Values
    middle: float
    reach: float

    @classmethod
    def signed(cls, values: _Values) -> "Channel":
        return cls(values, 0, float(np.quantile(np.abs(_known(values)), 0.95)) or 1)

    @classmethod
    def relative(cls, values: _Values) -> "Channel":
        low, high = np.quantile(_known(values), [0.02, 0.98]).tolist()
        return cls(values, (low + high) / 2, (high - low) / 2 or 1)


def _known(values: _Values) -> list[float]:
    return [each for each in values if each is not None] or [0]


@dataclass(frozen=True)
class TracePanel:
    """`data` is JSON for the page's script, or empty if the text is not split into tokens."""

    title: str
    question: str
    text: str
    data: str
    remark: str = ""
    order: Mapping[str, object] = field(default_factory=dict)  # to filter and sort by


def _shortened(text: str, most: int) -> str:
    if len(text) > most:
        text = f"{text[: most // 2]}\n[{len(text) - most // 2 * 2:,} characters left out]\n{text[-(most // 2) :]}"
    return text.translate(_VISIBLE)


def _tokens(texts: Sequence[str], channels: Mapping[str, Channel], among: int) -> tuple[str, str]:
    """The text and its data. A long trace keeps its start and its end, and its curve stays whole."""
    lengths, places = np.array([len(text) for text in texts], dtype=int), list(range(len(texts)))
    if len(texts) > _TOKENS // among or lengths.sum() > _CHARACTERS // among:
        head, tail = (
            min(_TOKENS // among // 2, int(np.searchsorted(each.cumsum(), _CHARACTERS // among // 2)))
            for each in (lengths, lengths[::-1])
        )
        places = [*places[:head], -1, *places[len(places) - tail :]]
    pieces = [
        texts[place] if place >= 0 else f"\n[{len(texts) - len(places) + 1:,} tokens left out]\n" for place in places
    ]

    def at(values: _Values, where: Sequence[int]) -> list[float | None]:
        found = (values[place] if 0 <= place < len(values) else None for place in where)
        return [None if each is None else float(f"{each:.3g}") for each in found]

    points = np.unique(np.linspace(0, len(texts) - 1, _CURVE_POINTS).round().astype(int)).tolist()
    has_curve = "score" in channels and any(each is not None for each in channels["score"].values)
    data = {
        "count": len(texts),
        "gap": places.index(-1) if -1 in places else None,
        "lengths": list(map(len, pieces)),
        "channels": {name: [at(each.values, places), each.middle, each.reach] for name, each in channels.items()},
        "curve": [points, at(channels["score"].values, points)] if has_curve else None,
    }
    return "".join(pieces).translate(_VISIBLE), json.dumps(data, separators=(",", ":"))


def _example_title(results: Mapping[str, Any], example: Example) -> str:
    label, score = example["label"], example["score"]
    if "prediction" in example:
        return f"{label}, taken for {example['prediction']}"
    if isinstance(label, bool):
        names = ("Negative", "Positive") if results.get("label") else ("Wrong", "Right")
        return f"{names[label]}, scored {number(score)}"
    return f"{label:g}, predicted {score:.3g}"


def error_panels(results: Mapping[str, Any], examples: Sequence[Example]) -> list[TracePanel]:
    shown = []
    for place, each in enumerate(examples):
        whole = not each["response"] or each["response"] == each["question"]
        text, data = _shortened(each["response"] or each["question"], _CHARACTERS // len(examples)), ""
        if tokens := each.get("tokens"):
            channels = {"margin": Channel.signed(tokens["margins"]), "score": Channel(tokens["scores"], 0.5, 0.5)}
            text, data = _tokens(tokens["texts"], channels, len(examples))
        start = " ".join(each["question"][:400].split())
        title = f"{_example_title(results, each)}: {start if len(start) <= _TITLE else start[:_TITLE] + '…'}"
        keys = {"error": each["error"], "place": place, "score": each["score"], "set": each["set"]}
        question = "" if whole else _shortened(each["question"], _LONGEST_QUESTION)
        remark = f"{each['set']}, trace {each['id'][:200]}"
        shown.append(TracePanel(title, question, text, data, remark, keys | {"length": len(each["response"])}))
    return shown


def sample_panels(views: Sequence[TraceView]) -> list[TracePanel]:
    shown, views = [], views[:_MOST_TRACES]
    for view in views:
        before, ig = [None] * view["prompt_tokens"], view["ig"]
        channels = {"score": Channel([*before, *view["scores"]], 0.5, 0.5)} if view["scores"] else {}
        channels["confidence"] = Channel.relative([*before, *view["confidences"]])
        channels["IG"] = Channel.signed(ig["attributions"])
        remark = f"No attribution: {ig['reason']}."
        if not ig["reason"]:
            target = "final answer" if ig["target"] == "answer" else "first tokens"
            remark = f"IG explains the {target}, with a completeness error of {ig['error']:.0%}."
        shown.append(TracePanel(_sample_title(view), "", *_tokens(view["texts"], channels, len(views)), remark))
    return shown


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
