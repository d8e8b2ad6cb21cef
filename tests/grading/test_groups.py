import random

import pytest

from probekit.data.grading import groups
from probekit.data.grading.rules import equivalent_answers

FORMS = [
    "0.5", "1/2", "\\frac{1}{2}", "\\dfrac12", "50\\%", "50", "x = 50", "50 apples", "\\$50", "50.00", "fifty", "1,000",
    "1000", "10^3", "1 thousand", "1, 0", "0", "-0.0", "-50", "\\sqrt{8}", "2\\sqrt{2}", "2.8284", "2.828427", "\\pi",
    "3.14159", "x+1", "1+x", "(x+1)^2", "x^2+2x+1", "(1, 2)", "(1,2)", "[1, 2)", "\\{1, 2\\}", "2, 1", "B", "(B)",
    "\\text{B}", "Paris", "the paris", "\\text{Paris}", "3:00", "3:00 pm", "101_2", "y = 2x", "x > 1", "\\infty", "1/3",
    "0.3333", "0.333333", "1\\frac{1}{2}", "1.5", "90^\\circ", "90", "2i", "yes", "Yes.", None,
    "abc", "cba", "5 December", "December 5",
]  # fmt: skip


def by_every_pair(answers):
    firsts, found = [], []
    for answer in answers:
        same = [] if answer is None else [i for i, first in enumerate(firsts) if equivalent_answers(first, answer)]
        if answer is not None and not same:
            same, firsts = [len(firsts)], [*firsts, answer]
        found.append(same[0] if same else None)
    return found


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(2))
def test_groups_are_those_from_comparing_every_pair(seed):
    answers = random.Random(seed).sample(FORMS, len(FORMS))
    assert list(zip(answers, groups.group_answers(answers), strict=True)) == list(
        zip(answers, by_every_pair(answers), strict=True)
    )


@pytest.mark.parametrize("form", ["{}", "\\frac{{{}}}{{1009}}", pytest.param("\\sqrt{{{}}}", marks=pytest.mark.heavy)])
def test_comparisons_grow_with_the_answers_and_not_with_their_pairs(monkeypatch, form):
    pairs = []
    monkeypatch.setattr(groups, "equivalent_answers", lambda *pair: pairs.append(pair) or equivalent_answers(*pair))
    assert groups.group_answers([form.format(n) for n in range(2, 202)]) == list(range(200))
    assert len(pairs) < 200
