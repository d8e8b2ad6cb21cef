"""The traces on which a probe did worst."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from probekit.probes.analysis.results import Example
from probekit.store.reader import Store

_EACH_WAY = 20


def worst_errors(predictions: pd.DataFrame, stores: Mapping[str, Store], classes: Sequence[str] = ()) -> list[Example]:
    """Each set's worst first, then each one's next. Of traces that are the same to the letter, one is listed."""
    facts = [store.traces[["id", "digest", "grade_reason"]].assign(store=name) for name, store in stores.items()]
    table = _errors(predictions.merge(pd.concat(facts), on=["store", "id"]), classes).dropna(subset="gap")
    table = table.sort_values("gap", ascending=False, kind="stable").drop_duplicates(["set", "error", "digest"])
    table = table.assign(place=table.groupby(["set", "error"]).cumcount()).sort_values("place", kind="stable")
    chosen = table.groupby("error").head(_EACH_WAY * (2 if classes else 1))
    wanted = set(zip(chosen["store"], chosen["id"], strict=True))
    texts = {
        (name, trace): text
        for name in set(chosen["store"])
        for trace, *text in stores[name].texts(ordered=False)
        if (name, trace) in wanted
    }
    keys = ["set", "store", "id", "error", "label", "score", "fold", "grade_reason", *["prediction"] * bool(classes)]
    rows: list[Any] = chosen.sort_values("gap", ascending=False, kind="stable")[keys].to_dict("records")
    for row in rows:
        row["question"], row["response"] = texts[row["store"], row["id"]]
        cells = stores[row["store"]].columns.get(row["id"], {})
        row |= {"reference": cells.get("answer"), "extracted_answer": cells.get("extracted_answer")}
        row["grade_reason"] = None if pd.isna(row["grade_reason"]) else row["grade_reason"]
    return rows


def _errors(table: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    """With each trace's `label` and `score`, the kind of its `error`, and the `gap` that ranks it."""
    if classes:
        table = table[
            table["prediction"].notna() & table["label"].isin(classes) & (table["prediction"] != table["label"])
        ]
        own = [each[classes.index(name)] for each, name in zip(table["probabilities"], table["label"], strict=True)]
        table = table.assign(score=pd.Series(own, table.index, float), error="other class")
        return table.assign(gap=1 - table["score"])
    table = table.rename(columns={"correct": "label", "prediction": "score"})
    gap = table["score"].astype(float) - table["label"].astype(float)
    too_high = ~table["label"] if table["label"].dtype == bool else gap > 0
    return table.assign(gap=gap.abs(), error=too_high.map({True: "too high", False: "too low"}))
