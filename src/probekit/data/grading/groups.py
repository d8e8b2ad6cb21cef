"""Sorting a problem's answers into groups of equivalent ones, without comparing every pair."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from probekit.data.grading.equality import comparison_keys
from probekit.data.grading.rules import equivalent_answers

_FEW = 6  # distinct answers, whose pairs cost less than their keys
_BUCKET = 3e-4  # in the logarithm of a size; equivalent answers are at most 1e-4 apart


def group_answers(answers: Sequence[str | None]) -> list[int | None]:
    """Each answer joins the first group whose first member it is equivalent to."""
    distinct = [answer for answer in dict.fromkeys(answers) if answer is not None]
    firsts: list[str] = []
    groups: dict[str | None, int | None] = {None: None}
    by_key: dict[object, list[int]] = defaultdict(list)  # under None, those that any answer may equal
    for answer in distinct:
        keys = _bucketed(comparison_keys(answer)) if len(distinct) > _FEW else {None}
        near = range(len(firsts)) if None in keys else sorted({i for key in (None, *keys) for i in by_key[key]})
        groups[answer] = next((index for index in near if equivalent_answers(firsts[index], answer)), len(firsts))
        if groups[answer] == len(firsts):
            for key in keys:
                by_key[key].append(len(firsts))
            firsts.append(answer)
    return [groups[answer] for answer in answers]


def _bucketed(keys: Iterable[float | str | None]) -> set[object]:
    """A size takes two neighbouring buckets, so that near ones always share one."""
    found = set[object]()
    for key in keys:
        if isinstance(key, float):
            bucket = math.floor(math.log(min(max(key, 1e-30), 1e300)) / _BUCKET)
            found |= {bucket, bucket + 1}
        else:
            found.add(key)
    return found
