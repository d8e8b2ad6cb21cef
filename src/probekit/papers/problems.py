"""What the tests and recipes read from a problem, beyond its question and answer."""

import json
from collections.abc import Iterable
from typing import Any

from probekit.core.digests import digest
from probekit.data.problems import Problem
from probekit.data.records import fold


def cell(problem: Problem, *names: str) -> Any:
    """The first of these columns that the problem has a value in."""
    cells = {fold(name): value for name, value in problem.extra.items() if value not in (None, "", [])}
    return next((cells[fold(name)] for name in names if fold(name) in cells), None)


def content_digest(problems: Iterable[Problem]) -> str:
    """Of all that the problems hold, in any order."""
    return digest(*sorted(json.dumps(vars(problem), default=str) for problem in problems))
