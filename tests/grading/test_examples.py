"""Replies as models write them, from `examples.txt`."""

import re
import time
from pathlib import Path

import pytest

from probekit.data.grading.rules import RuleGrader
from probekit.data.traces import Trace

ALLOWED = {"right": {True}, "wrong": {False}, "right?": {True, None}, "wrong?": {False, None}}


def examples() -> dict[str, list[tuple[Trace, str]]]:
    """By question."""
    found, question, reference = {}, "", ""
    for line in Path(__file__).with_name("examples.txt").read_text(encoding="utf-8").splitlines():
        kind, _, text = re.sub(r"\\n(?!eq\b)", "\n", line).partition(" ")
        if kind == "question":
            question = text
        elif kind == "reference":
            reference = text
        elif kind not in ("", "#"):
            found.setdefault(question, []).append((Trace("t", "p", question, text, reference), kind))
    return found


EXAMPLES = examples()


@pytest.mark.parametrize("question", EXAMPLES)
def test_no_example_gets_a_wrong_label(question):
    traces, kinds = zip(*EXAMPLES[question], strict=True)
    graded = zip(traces, kinds, RuleGrader().verdicts(traces), strict=True)
    assert [(t.answer, t.response, v.correct) for t, kind, v in graded if v.correct not in ALLOWED[kind]] == []


def test_prose_before_an_equals_sign_costs_little():
    reference = r"The prior distribution of the mean height is $\theta \sim N(66, s)$ with $s=101.86$."
    start = time.process_time()
    RuleGrader().verdicts([Trace("t", "p", "Find it.", r"\boxed{(1, 5)}", reference)])
    assert time.process_time() - start < 5


@pytest.mark.parametrize(
    ("reference", "answer"),
    [
        (r"(2n)! \cdot 2^{n^2}", "2019^{-1/2019}"),
        ("20 a^2", r"\sum_{m=0}^{\infty}(-1)^m [\prod_{j=0}^{m-1} \frac{4j+1}{2j+1}] x^{2m}"),
    ],
)
def test_plainly_different_formulas_do_not_use_up_the_time_limit(reference, answer):
    assert RuleGrader().verdicts([Trace("t", "p", "Find it.", rf"\boxed{{{answer}}}", reference)])[0].correct is False
