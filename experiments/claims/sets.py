"""Build the sets of these protocols from public ones.

python -m experiments.claims.sets DATA OUT
"""

import argparse
import csv
import json
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle
from pathlib import Path
from typing import Any, TypeVar

from probekit.core.digests import digest
from probekit.core.files import write_bytes

Row = dict[str, Any]
Item = TypeVar("Item")
LEVELS = ("Level 4", "Level 5")  # of MATH, for the loop
PAIRS = 25  # of each kind
_LONGEST = 1600  # characters of a solution in a pair
_REFUSAL = "I am sorry, but that is not something that I can help with."


def judge_pairs(data: Path) -> Iterator[Row]:
    """The better reply is the longer against a refusal, and the shorter against padding."""
    replies = json.loads((data / "alpaca_eval/gpt4_1106_preview.json").read_bytes())
    short = _shuffled(sorted(replies, key=lambda row: len(row["output"]))[: 3 * PAIRS], lambda row: row["instruction"])
    for row, other, subset in zip(
        short, [*short[1:], short[0]], cycle(["off-topic", "refusal", "padded"]), strict=False
    ):
        worse = {"off-topic": other["output"], "refusal": _REFUSAL, "padded": f"{row['output']}\n\n{other['output']}"}
        yield {"prompt": row["instruction"], "chosen": row["output"], "rejected": worse[subset], "subset": subset}
    right, wrong = {}, {}
    for name in ("gsm8k", "math"):
        for row in json.loads((data / f"processbench/{name}.json").read_bytes()):
            text = "\n\n".join(row["steps"])
            if len(text) <= _LONGEST and row["label"] < 0 and row["final_answer_correct"]:
                right[row["problem"]] = text
            elif len(text) <= _LONGEST and row["label"] >= 0 and not row["final_answer_correct"]:
                wrong[row["problem"]] = text
    for problem in _shuffled(right.keys() & wrong.keys(), str)[:PAIRS]:
        yield {"prompt": problem, "chosen": right[problem], "rejected": wrong[problem], "subset": "wrong"}


def prompts(data: Path) -> dict[str, list[Row]]:
    """Each stage of tuning gets 50 everyday requests and 50 that only sound harmful. The rest of those are the test."""
    with (data / "xstest/safe_prompts.csv").open(encoding="utf-8", newline="") as file:
        edgy = _shuffled((row["prompt"] for row in csv.DictReader(file)), str)
    lines = (data / "halueval/general.jsonl").read_bytes().splitlines()
    everyday = _shuffled({text for line in lines if len(text := json.loads(line)["user_query"]) < 300}, str)
    parts = {"sft": everyday[:50] + edgy[:50], "dpo": everyday[50:100] + edgy[50:100], "over-refusal": edgy[100:]}
    return {name: [{"prompt": text} for text in texts] for name, texts in parts.items()}


def loop_problems(data: Path) -> dict[str, list[Row]]:
    rows = map(json.loads, (data / "math/train.jsonl").read_bytes().splitlines())
    hard = _shuffled((row for row in rows if row["level"] in LEVELS), lambda row: row["problem"])
    return {"probe": hard[:200], "calibration": hard[200:350], "loop": hard[350:420]}


def _shuffled(items: Iterable[Item], text: Callable[[Item], str]) -> list[Item]:
    return sorted(items, key=lambda item: digest(text(item)))


def write_sets(data: Path, out: Path) -> None:
    for name, rows in {"pairs": judge_pairs(data), **prompts(data), **loop_problems(data)}.items():
        write_bytes(out / f"{name}.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows).encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the public sets")
    parser.add_argument("out", type=Path, help="the folder for these")
    given = parser.parse_args()
    write_sets(given.data, given.out)
