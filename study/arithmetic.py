"""The sets of docs/training-results.md: `python -m study.arithmetic FOLDER`.

They are the built-in problems of one step and of two. No held-out problem begins with the sum that a training problem
begins with, whatever its names and wording.
"""

import json
import re
import sys
from pathlib import Path

from probekit.core.digests import digest
from probekit.data.builtin import builtin_problems
from probekit.data.problems import Problem


def is_held_out(problem: Problem) -> bool:
    a, operation, b = re.findall(r"(\d+) (\S) (\d+) =", problem.solution or "")[0]
    return int(digest(operation, *sorted((a, b))), 16) % 2 == 0


def write_sets(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    longer = [each for each in builtin_problems("train") + builtin_problems("test") if each.extra["level"] == 2]
    for name, problems in (("one-step", builtin_problems("easy")), ("two-step", longer)):
        for split, held_out in (("train", False), ("test", True)):
            rows = [
                {"id": each.problem_id, "question": each.question, "answer": each.answer, "solution": each.solution}
                for each in problems
                if is_held_out(each) == held_out
            ]
            (folder / f"{name}-{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write_sets(Path(sys.argv[1]))
