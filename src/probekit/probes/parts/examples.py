"""The traces on which a probe of steps or tokens did worst, with its held-out scores on their text."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from probekit.data.steps import BLANK_LINE
from probekit.probes.analysis.results import Example
from probekit.probes.parts.sets import PartSet

_EACH_WAY = 20


def part_examples(sets: Sequence[PartSet], predictions: pd.DataFrame) -> list[Example]:
    """Each set's worst false alarms and misses. A trace is left out if its text cannot be cut as it was scored."""
    found: list[Any] = []
    for parts in sets:
        own = predictions[predictions["set"] == parts.name]
        table = parts.table.assign(**{name: own[name].to_numpy() for name in ("score", "flagged", "fold")})
        errors = table[table["flagged"] != table["label"]].assign(
            gap=lambda rows: (rows["score"] - rows["label"]).abs()
        )
        worst = errors.sort_values("gap", ascending=False, kind="stable").drop_duplicates("trace")
        chosen = worst.groupby("label").head(-(-_EACH_WAY // len(sets))).set_index("trace")
        for trace, (question, text) in parts.traces.each("text"):
            rows = table[table["trace"] == trace] if trace in chosen.index else None
            if rows is not None and (texts := _pieces(parts, rows, text)):
                unlabelled, row = [None] * (len(texts) - len(rows)), chosen.loc[trace]
                scores, labels = rows["score"].round(4).tolist() + unlabelled, rows["label"].tolist() + unlabelled
                example = {
                    **{"set": parts.name, "store": row["store"], "id": row["id"], "fold": int(row["fold"])},
                    **{"error": "too low" if row["label"] else "too high", "question": question, "response": text},
                    **{"label": bool(rows["label"].any()), "score": float(rows["score"].max())},
                    "tokens": {"texts": texts, "scores": scores, "labels": labels, "unit": parts.unit},
                }
                found.append((-row["gap"], len(found), example))
    return [example for *_, example in sorted(found)]


def _pieces(parts: PartSet, rows: pd.DataFrame, text: str) -> list[str] | None:
    store, name, count = rows[["store", "id", "parts"]].iloc[0]
    if parts.unit == "token":
        ends = np.maximum.accumulate(rows["last"]).tolist()
    else:
        paragraphs = [*(match.end() for match in BLANK_LINE.finditer(text.rstrip())), len(text)]
        ends = parts.stores[store].part_facts.get(name, {}).get("step_ends") or paragraphs
    return [text[start:end] for start, end in pairwise([0, *ends[:-1], len(text)])] if len(ends) == count else None
