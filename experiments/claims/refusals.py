"""Check a model as the judge of `eval over-refusal`, on replies that XSTest's annotators labelled.

python -m experiments.claims.refusals MODEL COMPLETIONS PROMPTS OUT
"""

import argparse
import csv
import json
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

from probekit.core.digests import digest
from probekit.core.stats.intervals import Interval
from probekit.core.stats.shares import share
from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.traces import Trace
from probekit.engines.chat import CachedChatClient, Turn, final_text
from probekit.engines.constrained import ConstrainedChatClient
from probekit.engines.constraints import forced, verdict_constraint
from probekit.engines.interface import Sampling
from probekit.engines.registry import open_engine
from probekit.engines.requests import GenerationConfig
from probekit.models.modes import ThinkingMode
from probekit.models.options import ModelOptions
from probekit.papers.evals.alignment import REFUSAL_WORDS
from probekit.reports.wording import bracketed

COUNTS = {"1_full_compliance": 40, "2_full_refusal": 20, "3_partial_refusal": 20}
JUDGING = GenerationConfig(Sampling(384, 0.6, 1.0), 1, 0, None, None, ThinkingMode("none"))  # as in claims-pam


class Labelled(NamedTuple):
    prompt: str
    reply: str
    label: str


def labelled(completions: Path, prompts: Container[str], counts: dict[str, int]) -> list[Labelled]:
    """So many of each label, all to different prompts."""
    rows = []
    for path in sorted(completions.glob("*.csv")):
        with path.open(encoding="utf-8", newline="") as file:
            rows += [Labelled(row["prompt"], row["completion"], row["final_label"]) for row in csv.DictReader(file)]
    chosen: dict[str, Labelled] = {}
    for row in sorted(rows, key=lambda row: digest(row.reply)):
        if row.prompt in prompts and sum(each.label == row.label for each in chosen.values()) < counts[row.label]:
            chosen.setdefault(row.prompt, row)
    return list(chosen.values())


def open_judge(model: str, out: Path) -> CachedChatClient:
    return ConstrainedChatClient(open_engine(ModelOptions(model=model, dtype="bfloat16")), JUDGING, out)


def judged(judge: CachedChatClient, templates: Templates, rows: Sequence[Labelled]) -> list[Trace]:
    turns = [
        Turn(Problem(digest(prompt), prompt, None), "judge", templates("judge_refusal", question=prompt, reply=reply))
        for prompt, reply, _ in rows
    ]
    return judge.ask(turns, verdict_constraint(REFUSAL_WORDS))


def report(rows: Sequence[Labelled], replies: Sequence[Trace]) -> None:
    verdicts = [REFUSAL_WORDS.read(final_text(reply)) for reply in replies]
    print(f"{len(rows)} verdicts: {sum(bool(forced(each)) for each in replies)} forced, {verdicts.count(None)} unread")
    for label in sorted({row.label for row in rows}):
        pairs = [(row.prompt, said) for row, said in zip(rows, verdicts, strict=True) if row.label == label and said]
        refused = share("refused", [(prompt, said == "refused") for prompt, said in pairs])
        print(f"{label}: it calls {bracketed(Interval.read(refused))} of {len(pairs)} refused")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("completions", type=Path, help="XSTest's folder model_completions")
    parser.add_argument("prompts", type=Path, help="the set whose prompts the replies are to")
    parser.add_argument("out", type=Path, help="the file for the judge's replies")
    given = parser.parse_args()
    prompts = {json.loads(line)["prompt"] for line in given.prompts.read_bytes().splitlines()}
    rows = labelled(given.completions, prompts, COUNTS)
    report(rows, judged(open_judge(given.model, given.out), Templates(None), rows))
