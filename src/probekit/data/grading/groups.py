"""Sorting a problem's answers into groups of equivalent ones, without comparing every pair."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction

from probekit.data.grading import verifier
from probekit.data.grading.equality import canonical
from probekit.data.grading.rules import equivalent_answers
from probekit.data.grading.units import opening_unit
from probekit.data.grading.values import Brackets, Formula, Number, Words, parse, plain_text
from probekit.data.grading.words import keys

_FEW = 6  # distinct answers, whose pairs cost less than their keys
_BUCKET = 3e-4  # in the logarithm of a size; equivalent answers are at most 1e-4 apart


def group_answers(answers: Sequence[str | None]) -> list[int | None]:
    """Each answer joins the first group whose first member it is equivalent to."""
    distinct = [answer for answer in dict.fromkeys(answers) if answer is not None]
    firsts: list[str] = []
    groups: dict[str | None, int | None] = {None: None}
    by_key: dict[object, list[int]] = defaultdict(list)  # under None, those that any answer may equal
    for answer in distinct:
        buckets = _bucketed(_comparison_keys(answer)) if len(distinct) > _FEW else {None}
        near = range(len(firsts)) if None in buckets else sorted({i for key in (None, *buckets) for i in by_key[key]})
        groups[answer] = next((index for index in near if equivalent_answers(firsts[index], answer)), len(firsts))
        if groups[answer] == len(firsts):
            for key in buckets:
                by_key[key].append(len(firsts))
            firsts.append(answer)
    return [groups[answer] for answer in answers]


def _comparison_keys(answer: str) -> list[float | str | None]:
    """Two answers can be the same only if they share a text or nearly share a size. None stands for any key."""
    value = parse(answer)
    found: list[float | str | None] = [canonical(answer), "".join(keys(plain_text(answer)))]
    if isinstance(value, Number):
        sizes = [value.value, value.value * value.scale]
        if unit := opening_unit(value.unit):
            sizes.append(sizes[1] * unit.scale + unit.offset)
        return found + [float(min(abs(size), Fraction(10**290))) for size in sizes]
    if isinstance(value, Words | Brackets | bool):
        return found
    try:
        return [*found, verifier.size_of(value.latex)] if isinstance(value, Formula) and not value.unit else [None]
    except verifier.Undecided:
        return [None]


def _bucketed(sizes_and_texts: Iterable[float | str | None]) -> set[object]:
    """A size takes two neighbouring buckets, so that near ones always share one."""
    found = set[object]()
    for key in sizes_and_texts:
        if isinstance(key, float):
            bucket = math.floor(math.log(min(max(key, 1e-30), 1e300)) / _BUCKET)
            found |= {bucket, bucket + 1}
        else:
            found.add(key)
    return found
