"""How many tokens of a large majority each stopping rule needs, on real samples of reasoning models.

python -m experiments.fewer_samples DIR

DIR holds `MODEL/SET.json`: problems with a `gold_answer`, and `each_branch` with each sample's tokens and answer.
A model's problems, each in many orders of its samples, are the population. Calibration problems are drawn from it, so
the guarantee of `solve` applies, and a chosen threshold's cost and risk are known exactly.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from probekit.inference.solving.stopping import FIXED, StoppingSimulation, choose_threshold, thresholds_of
from probekit.inference.solving.voting import Sample, Strategy

MOST, ORDERS = 64, 40  # samples in a full vote, and the random orders of each problem's samples
CALIBRATIONS, HELD_OUT, RISKS, DELTA = 200, 500, (0.01, 0.05), 0.1
MAJORITY = Strategy("majority")
RULES: dict[str, tuple[str, Sequence[float]]] = {
    "the leader can't be overtaken": ("settle", [MOST]),
    "Beta rule at 0.95": ("settle", [0.95]),
    "majority of 16": (FIXED, [16]),
    "settle": ("settle", thresholds_of("settle", MAJORITY, MOST)),
    "a lead in votes": ("settle", range(16, 0, -1)),
    "fixed": (FIXED, thresholds_of(FIXED, MAJORITY, MOST)),
}


def read_problems(folder: Path) -> Iterator[list[Sample]]:
    """The answers are integers, as text, so those that are spelt alike count together."""
    for path in sorted(folder.glob("*.json")):
        for problem in json.loads(path.read_text()):
            groups, gold = dict[str, int](), str(problem["gold_answer"])
            yield [
                Sample(None, None, False, tokens)
                if answer in ("ERR", "", None)
                else Sample(answer, groups.setdefault(answer, len(groups)), answer == gold, tokens)
                for _, tokens, answer in problem["each_branch"]
            ]


def outcomes(samples: Sequence[Sample]) -> dict[str, list[tuple[int, bool]]]:
    """By rule, for each of its thresholds: the tokens, and whether the full vote's right answer was lost."""
    simulation = StoppingSimulation(samples, MAJORITY)
    decisions = {name: [simulation.under(rule, at) for at in among] for name, (rule, among) in RULES.items()}
    right = bool(simulation.full.right)
    return {name: [(each.tokens, right and not each.right) for each in own] for name, own in decisions.items()}


def calibrated(name: str, lost: np.ndarray, risk: float) -> list[int]:
    """The place of the threshold that each calibration chooses, from [problem, threshold] losses."""
    (rule, among), random, places = RULES[name], np.random.default_rng(0), []
    for _ in range(CALIBRATIONS):
        losses = lost[random.integers(len(lost), size=HELD_OUT)].sum(0).tolist()
        counts = {at: (count, HELD_OUT) for at, count in zip(among, losses, strict=True)}
        chosen = choose_threshold(rule, counts.__getitem__, risk, DELTA, among)["value"]
        places.append(0 if chosen is None else among.index(chosen))
    return places


def main(data: Path) -> None:
    for folder in sorted(data.iterdir()):
        random, problems = np.random.default_rng(0), list(read_problems(folder))
        orders = [[each[i] for i in random.permutation(len(each))[:MOST]] for each in problems for _ in range(ORDERS)]
        found, whole = list(map(outcomes, orders)), np.mean([sum(s.tokens for s in each) for each in orders])
        accuracy = np.mean([bool(MAJORITY(each).right) for each in orders])
        print(f"{folder.name}: {len(problems)} problems. A majority of {MOST} is right in {accuracy:.3f}")
        for name, (_, among) in RULES.items():
            table = np.array([each[name] for each in found])
            tokens, lost = (table.mean(0) / [whole, 1]).T
            for risk in RISKS if among[1:] else [None]:
                places = calibrated(name, table[..., 1], risk) if risk else [0]
                line = f"  {name}: {tokens[places].mean():.2f} of the tokens, and loses {lost[places].mean():.2%}"
                print(line + (f"; over a risk of {risk} in {(lost[places] > risk).mean():.0%}" if risk else ""))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
