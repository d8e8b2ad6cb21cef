"""A problem, its identity, and the seeded sample that `--limit` takes."""

import heapq
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from probekit.core.digests import digest

ALIASES = "aliases"  # the key in `extra` of the other accepted answers
# NFKC alone would turn 2³ into 23.
_RAISED = re.compile("[\u00b2\u00b3\u00b9\u2070\u2074-\u207b]+")
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---")
_PUNCTUATION = re.compile(r"(?<=\d),(?=\d{3}(?!\d))|[.,;:?](?!\d)|(?<=[a-zA-Z ])!")
# Some copies of a set end each problem with this instruction, and others do not.
_INSTRUCTION = re.compile(r"(?<=.)pleasereasonstepbystep,?andputyourfinalanswerwithin\\boxed\{\}\.?$")


@dataclass(frozen=True)
class Problem:
    """`question` is the whole text for the model. With `choices`, `answer` is a letter."""

    problem_id: str
    question: str
    answer: str | None
    choices: tuple[str, ...] = ()
    extra: dict[str, Any] = field(default_factory=dict)
    solution: str | None = None  # the set's own worked solution


def question_hash(question: str) -> str:
    """16 hex digits that ignore letter case and spacing, except between digits: 1 1/2 is not 11/2."""
    return digest(_INSTRUCTION.sub("", _spaceless(_normalised(question).casefold())))


def exact_question(question: str) -> str:
    """What a repeat of it has too. Letter case counts, since mW is not MW."""
    return re.sub(_INSTRUCTION.pattern, "", _spaceless(_normalised(question)), flags=re.IGNORECASE)


def _normalised(question: str) -> str:
    return unicodedata.normalize("NFKC", _RAISED.sub(r"^\g<0>", question)).translate(_TYPOGRAPHY)


def _spaceless(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(text.split()))


def question_key(question: str) -> str:
    """As `question_hash`, but blind to punctuation too. For keeping copies of a problem on one side of a split."""
    return question_hash(_PUNCTUATION.sub("", question))


def sample_ids(problem_ids: Iterable[str], limit: int, seed: int) -> set[str]:
    """The ids of lowest hash, so that a larger limit holds a smaller one whatever the file's order."""
    return set(heapq.nsmallest(limit, set(problem_ids), key=lambda name: digest("limit", seed, name)))
