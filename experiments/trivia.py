"""TriviaQA for the study: its questions as a set, and labels from its lists of accepted answers.

python -m experiments.trivia problems SAMPLE OUT
python -m experiments.trivia label TRACES OUT
"""

import re
import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from probekit.data.trace_files import read_traces


def words(text: str) -> str:
    """Without case, accents, punctuation or articles, and with a space at each end."""
    plain = "".join(each for each in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(each))
    kept = [word for word in re.findall(r"[^\W_]+", plain) if word not in ("a", "an", "the")]
    return f" {' '.join(kept)} "


def is_accepted(reply: str, question: str, aliases: Sequence[str]) -> bool:
    """The first alias is the answer. Repeating a name from the question counts only if that name is the answer."""
    reply, question = words(reply), words(question)
    new = (alias for alias in map(words, aliases) if alias.strip() and alias not in question)
    return reply == words(aliases[0]) != "  " or any(alias in reply for alias in new)


def problems(sample: Path, out: Path) -> None:
    table = pd.read_json(sample, lines=True, dtype=False)
    table["question"] = table.pop("context").str.removeprefix("Question: ").str.removesuffix("\nAnswer:")
    out.parent.mkdir(parents=True, exist_ok=True)
    table.to_json(out, orient="records", lines=True)


def label(traces: Path, out: Path) -> None:
    labelled = []
    for trace in read_traces(traces):
        right = is_accepted(trace.response, trace.question, [trace.answer or "", *trace.extra["aliases"]])
        labelled.append(replace(trace, correct=None if trace.cut_off else right))
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(b"".join(trace.to_line() for trace in labelled))


if __name__ == "__main__":
    {"problems": problems, "label": label}[sys.argv[1]](*map(Path, sys.argv[2:]))
