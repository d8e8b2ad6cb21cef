"""The sets of the training runs: `python -m experiments.arithmetic FOLDER`.

`sums` are the built-in problems of one step. In `counts`, the answer is one of the two numbers that the question gives.
No held-out problem has the numbers and the operation of a training problem, whatever its names and wording.
In `start`, every other count has no working, so that a model tuned on it can reply both with and without thinking.
"""

import json
import random
import re
import sys
from dataclasses import replace
from itertools import permutations
from pathlib import Path

from probekit.core.digests import digest
from probekit.data.builtin import NAMES, THINGS, builtin_problems
from probekit.data.problems import Problem, question_hash


def counts() -> list[Problem]:
    generator, problems = random.Random(0), []
    for a, b in permutations(range(2, 20), 2):
        name, (first, second) = generator.choice(NAMES[:10]), generator.sample(THINGS, 2)
        answer, asked = generator.choice([(a, first), (b, second)])
        question = f"{name} has {a} {first} and {b} {second}. How many {asked} does {name} have?"
        solution = f"The question says that {name} has {answer} {asked}."
        problems.append(Problem(question_hash(question), question, str(answer), solution=solution))
    return problems


def is_held_out(problem: Problem) -> bool:
    operation = re.search(r"\d (\S) \d", problem.solution or "")
    return int(digest(operation[1] if operation else "", *sorted(re.findall(r"\d+", problem.question))), 16) % 2 == 0


def write_set(path: Path, problems: list[Problem]) -> None:
    rows = ({"id": p.problem_id, "question": p.question, "answer": p.answer, "solution": p.solution} for p in problems)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_sets(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    training = {}
    for name, problems in (("sums", builtin_problems("easy")), ("counts", counts())):
        training[name] = [each for each in problems if not is_held_out(each)]
        write_set(folder / f"{name}-train.jsonl", training[name])
        write_set(folder / f"{name}-test.jsonl", list(filter(is_held_out, problems)))
    direct = [replace(each, solution=f"#### {each.answer}") for each in training["counts"][1::2]]
    write_set(folder / "start.jsonl", training["sums"] + training["counts"][::2] + direct)


if __name__ == "__main__":
    write_sets(Path(sys.argv[1]))
