"""Forced answers, graded as they are read. A new reference or a better grader then needs no replay."""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pandas as pd

from probekit.core.errors import ProbekitError
from probekit.data.grading.rules import RuleGrader
from probekit.data.problems import ALIASES
from probekit.data.steps import ANSWER_CUE, forced_box
from probekit.data.traces import Trace
from probekit.store.index import Index
from probekit.store.layout import FORCED, ForcedRow
from probekit.store.listing import Grading, LabelRow

_COLUMNS = {
    "forced_answer": object,
    "settled": "boolean",
    "agrees": "boolean",
    "forced_correct": "boolean",
    "forced_probability": float,
    "forced_confidence": float,
    "forced_tokens": "Int64",
}


class ForcedTables(NamedTuple):
    at_steps: pd.DataFrame  # with the `id` and `end` of each step in the thinking
    at_once: pd.DataFrame  # with the `id`, `start`, `end` and `final_answer` of each trace's thinking


def forced_tables(index: Index) -> ForcedTables:
    at_steps, at_once = [], []
    arrays = (index.pieces(f"{FORCED.signal}.{name}", None) for name in ("steps", "text", "thinking"))
    for name, *pieces in zip(index.traces["id"], index.texts(responses=False), *arrays, strict=True):
        (question,), rows, text, thinking = (values for _, values in pieces)
        label = index.labels.by_id[name]
        if label.grading is None:
            raise ProbekitError(
                f"{index.path} lacks the final answer of trace {name}. Run `probekit extract` with --force-answers on "
                "the file that gave it its label."
            )
        if len(rows):
            first, *others = _graded(question, label, label.grading, list(map(ForcedRow._make, rows.tolist())), text)
            at_once.append((name, *thinking.tolist(), label.grading["final_answer"], *first[1:]))
            at_steps += [(name, *row) for row in others]
    ids, thinking_columns = {"id": index.traces["id"].dtype}, {"start": int, "end": int, "final_answer": object}
    return ForcedTables(_table(at_steps, ids | {"end": int}), _table(at_once, ids | thinking_columns))


def _graded(
    question: str, label: LabelRow, grading: Grading, rows: list[ForcedRow], text: np.ndarray
) -> Iterator[tuple[object, ...]]:
    """Each one's end, and its cells of `_COLUMNS`."""
    rules, final = grading.get("rules", ("auto", None)), grading["final_answer"]
    grader = RuleGrader(*rules) if rules else RuleGrader()

    @cache
    def read(box: str | None) -> tuple[str | None, bool, bool | None]:
        trace = Trace(
            "",
            "",
            grading.get("question", question),
            ANSWER_CUE + box if box else "",
            next(iter(grading["accepted"]), None),
            choices=tuple(grading["choices"]),
            extra={ALIASES: grading["accepted"], "unit": grading["unit"]},
        )
        answer = grader.answer(trace) if box and box[1:-1].strip() else None
        agrees = answer is not None and final is not None and grader.same(final, answer)
        if agrees and label.correct is not None:
            return answer, agrees, label.correct
        return answer, agrees, grader.verdicts([trace])[0].correct if rules else None

    pieces = np.split(text, list(accumulate(int(row.text_bytes) for row in rows[:-1])))
    found = [read(forced_box(piece.tobytes().decode())) for piece in pieces]
    last_other = max((place for place, (_, agrees, _) in enumerate(found) if not agrees), default=-1)
    for place, (row, (answer, agrees, correct)) in enumerate(zip(rows, found, strict=True)):
        compared = (None, None) if final is None else (place > last_other, agrees)
        probability, confidence = (0.0, 0.0) if answer is None else (row.probability, row.confidence)
        yield row.end, answer, *compared, correct, probability, confidence, int(row.tokens)


def _table(rows: list[tuple[object, ...]], leading: dict[str, object]) -> pd.DataFrame:
    types = leading | _COLUMNS
    return pd.DataFrame(rows, columns=list(types), dtype=object).astype(types)
