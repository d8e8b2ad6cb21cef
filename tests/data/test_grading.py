import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import pytest

from probekit.core.errors import ProbekitError
from probekit.data.grading import verifier
from probekit.data.grading.grader import grade_traces
from probekit.data.grading.options import GraderOptions
from probekit.data.grading.rules import RuleGrader
from probekit.data.options import TraceOptions
from probekit.data.trace_files import read_traces
from probekit.data.traces import Trace


def grade(reference, response, grader="auto", **fields):
    return next(grade_traces([Trace("t", "p", "Q?", response, reference, **fields)], RuleGrader(grader)))


SAME = [
    (r"2\sqrt{3}", r"\sqrt{12}"),
    (r"\sqrt{2}", "2^{1/2}"),
    ("1e-5", "0.00001"),
    ("1e-5", "10^{-5}"),
    ("1<x<2", "(1,2)"),
    ("100,200", "100200"),
    ("100, 200", "200,100"),
    ("(100,200)", "(100, 200)"),
    ("2^{-99}", r"\frac{1}{2^{99}}"),
    ("025", "25"),
    ("025", "5^2"),
    ("27.0", "27"),
    ("1\u00a0250", "1.25E+03"),
    ("\u2212\uff13", "-3"),
    (r"\frac{1}{29,\!322,\!216}", "1/29322216"),
    (r"45^\circ, 135^\circ", "135, 45"),
    (r"\$32,\!348", "32348"),
    ("1{,}005", r"1005 \text{ dollars}"),
    ("5", r"5 \text{ m}"),
    ("5 meters", "5 m"),
    (r"15\mbox{ cm}^2", "15"),
    (r"3\sqrt{2}", r"\sqrt{18} \text{ cm}"),
    (r"48^\circ", "48"),
    (r"10\%", "10"),
    (r"10\%", "0.1"),
    ("1800000", "1.8 million"),
    ("0.6666666667", "2/3"),
    ("0.6666666667", r"\dfrac{2}{3}"),
    ("0.30000000000000004", "0.3"),
    (r"7 \frac{1}{3}", "22/3"),
    (r"-\frac{1}{2}", "-0.5"),
    ("-(1/3)", r"-\frac13"),
    ("5", "x = 5"),
    ("x^2+2x+1", "(x+1)^2"),
    (r"\left( 3, \frac{\pi}{2} \right)", r"(3, \pi/2)"),
    ("1,-2", "-2, 1"),
    (r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}"),
    ("Yes", r"\text{yes}"),
    ("Mrs. Hilt", r"\text{Mrs Hilt}"),
    ("8:15", "08:15"),
    ("3:30 p.m.", r"3:30 \text{ PM}"),
    ("3:4", r"\frac{3}{4}"),
    (r"\text{(C)}", "C"),
    ("18", "**18**"),
    ("18", r"18 \text{ T-shirts}"),
    ("18", "18 toys"),
    ("5", r"5 \text{ times a day}"),
    ("18", "18 sq ft"),
    ("18.5", r"18 \text{ and a half}"),
    (r"\frac{1}{3}", r"0.\overline{3}"),
    ("-7/6", r"-1.1\bar6"),
    ("2xy", "2 yx"),
    ("xyz", r"z \cdot y x"),  # bare letters in another order may be a string, and are null
    ("52_8", "52_{8}"),
    (r"2\pi", "2\u03c0"),
    (r"3\sqrt{2}", "3\u221a2"),
]
DIFFERENT = [
    (r"2\sqrt{3}", "2"),
    ("1e-5", "e - 5"),
    ("1e-9", "2e-9"),
    ("10^{-9}", "0.000000002"),
    ("2^{-99}", "2^{-98}"),
    ("2^{-99}", "0"),
    ("(1, 2^{-99})", "(1, 2^{-98})"),
    ("100, 200", "100200"),
    ("5m", "5"),
    ("5 m", "5 cm"),
    (r"5 \text{ cm}", r"5 \text{ inches}"),
    (r"10\%", r"0.1\%"),
    (r"10\%", "1000"),
    ("0.000001", "0.0000012"),
    ("10000000000000001", "10000000000000000"),
    ("(1,2)", "(2,1)"),
    ("(1,2]", "(1,2)"),
    ("3", "3 or 4"),
    ("2", r"2\pi"),
    ("2", "2 xy"),
    ("2", "2 abc"),
    ("2", "2 sin x"),
    ("2 ab", "2 xy"),
    ("xyz", "xyz + 1"),
    ("18", r"18 \text{ and a half}"),
    ("52_8", "52_9"),
    ("0.3", r"0.\overline{3}"),
    ("Yes", "No"),
    ("east", "seat"),
    ("8:15", "16:30"),
    ("3:30 p.m.", "3:30 a.m."),
]


@pytest.mark.parametrize(("a", "b", "same"), [(*p, True) for p in SAME] + [(*p, False) for p in DIFFERENT])
def test_equality_holds_in_both_directions(a, b, same):
    assert grade(a, rf"\boxed{{{b}}}").correct is same
    assert grade(b, rf"\boxed{{{a}}}").correct is same


@pytest.mark.parametrize(
    ("reference", "response", "correct"),
    [
        ("4", r"\boxed{3} no wait \boxed{4}", True),
        ("3", r"\boxed{3} no wait \boxed{4}", False),
        ("3", r"The final answer is $3$. I hope it is. \boxed{4}", False),
        ("4", "try x = 4 and then", False),
        ("2", "So the side is 2\u03c0 cm.", False),
        (r"2\pi", "So the side is 2\u03c0 cm.", True),
        ("-2, 3", r"The solutions are $\boxed{-2}$ and $\boxed{3}$", True),
        ("3", r"It is $\boxed{-2}$ or $\boxed{3}$", False),
        ("0.5", r"It is $\boxed{\frac{1}{2}}$, or $\boxed{50\%}$", True),
        ("Ann", r"\boxed{Ann} or \boxed{Ben}", False),
        (r"It is $\boxed{1\frac{1}{2}}$, or $\boxed{\frac{3}{2}}$ cups.", r"\boxed{1.5}", True),
        ("18", "#### 18</s>", True),
        ("Ben", "Ben<|im_end|>", True),
        ("18", r"\boxed{18 \text{ or more}}", None),
        ("18", "Answer: She makes $18. She sells 9 eggs.", None),
        ("9", "Answer: She makes $18. She sells 9 eggs.", None),
        ("4", "Answer: She makes $18. She sells 9 eggs.", False),
        ("Work it out.\n#### 18", "She makes $18 a day.", True),
        ("Yes", "Yes, she has 3 more than she needs.", True),
        ("Mrs. Hilt", "5 is more than 3. Mrs. Hilt read 2 more books.", None),  # nothing asks for a name
        ("2/3", r"\boxed{0.67}", False),
        ("Ben", "Bryan has more than Ben.", None),
        ("Ben", "Bryan has more.", False),
        ("4", r"<think>\boxed{4}</think>I give up.", False),
        ("4", r"<think>\boxed{3}</think>It is 4.", True),
    ],
)
def test_whole_replies(reference, response, correct):
    assert grade(reference, response).correct is correct


@pytest.mark.parametrize(
    ("reference", "response", "fields", "correct", "reason"),
    [
        ("4", r"\boxed{4}", {"finish_reason": "length"}, None, "cut off at the token limit"),
        ("4", r"\boxed{4}", {"prompt": "Q?<think>\n"}, None, "cut off while thinking"),
        (None, r"\boxed{4}", {}, None, "no reference answer"),
        (r"\frac{1}{", r"\boxed{4}", {}, None, "unparsable reference"),
        (
            "Add the two numbers up and you will then see that it is 4",
            "4",
            {},
            None,
            "the answer's words match only in part",
        ),
        ("2,5", "2.5", {}, None, "unparsable reference: its comma may be a decimal point"),
        ("4", "", {}, False, "no final answer"),
        ("4", r"\boxed{\frac{}}", {}, False, "differs from the reference"),
    ],
)
def test_reasons(reference, response, fields, correct, reason):
    trace = grade(reference, response, **fields)
    assert (trace.correct, trace.grade_reason) == (correct, reason)


@pytest.mark.parametrize(
    ("response", "correct"),
    [
        (r"\boxed{\text{(B)}}", True),
        ("So it is $12.", True),
        ("The answer is C.", False),
        (r"\boxed{6}", False),
    ],
)
def test_choices_by_letter_or_content(response, correct):
    assert grade("B", response, choices=("$6", "$12", "None of these")).correct is correct


def test_exact_grader_does_no_arithmetic():
    assert grade("1/2", r"\boxed{0.5}", "exact").correct is False
    assert grade("New York", "new  york.", "exact").correct is True
    with pytest.raises(ProbekitError, match="auto, math, choice, exact"):
        GraderOptions(grader="fuzzy")


def test_streams_in_order_and_keeps_other_fields():
    endless = (Trace(str(n), "p", "Q?", str(n), "1", extra={"n": n}) for n in count())
    graded = list(islice(grade_traces(endless, RuleGrader()), 3))
    assert [trace.correct for trace in graded] == [False, True, False]
    assert graded[2].extra == {"n": 2, "extracted_answer": "2"}


def test_works_off_the_main_thread():
    with ThreadPoolExecutor(3) as pool:
        traces = pool.map(lambda n: grade("3", rf"\boxed{{\sqrt{{{n}}}}}"), [4, 9, 16])
    assert [trace.correct for trace in traces] == [False, True, False]


def test_a_pathological_answer_times_out_and_grading_goes_on(monkeypatch):
    monkeypatch.setattr(verifier, "TIMEOUT", 1)
    trace = grade("4", r"\boxed{9^{9^{9^9}}}")
    assert (trace.correct, trace.grade_reason) == (None, "grading timed out")
    monkeypatch.undo()
    assert grade("4", r"\boxed{2^2}").correct is True


def test_a_script_without_a_main_guard_runs_once(save):
    script = save(
        "script.py",
        "import sys\n"
        "from probekit.data.grading.grader import Trace, grade_traces\n"
        "from probekit.data.grading.rules import RuleGrader\n"
        "print(next(grade_traces([Trace('t', 'p', 'Q', '2^2', '4')], RuleGrader())).correct)\n"
        "print({'sympy', 'pandas', 'pyarrow', 'torch'} & set(sys.modules))\n",
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("True\nset()\n", "")


def disagreements(path, total, **options):
    traces = list(read_traces(TraceOptions.of({"traces": path, **options})))
    assert len(traces) == total
    return [
        new
        for old, new in zip(traces, grade_traces(traces, RuleGrader()), strict=True)
        if new.correct is not old.correct
    ]


@pytest.mark.heavy
def test_agrees_with_the_gsm8k_labels(public):
    assert len(disagreements(public / "gsm8k/example_model_solutions.jsonl", 2640)) <= 0.005 * 2640


@pytest.mark.heavy
def test_agrees_with_the_math_labels_given_the_reference_they_were_made_from(public):
    assert len(disagreements(public / "graded/math_cot_100.jsonl", 400, answer_column="gt")) <= 0.005 * 400


@pytest.mark.heavy
def test_departs_from_the_math_labels_only_where_their_reference_is_damaged(public):
    """`gt` has "4:30p.." for "4:30 p.m.", so eight right answers are labelled wrong."""
    traces = disagreements(public / "graded/math_cot_100.jsonl", 400)
    verdicts = [(trace.extra["gt"], trace.extra["extracted_answer"], trace.correct) for trace in traces]
    assert verdicts == [("4:30p..", r"4:30 \text{ p.m.}", True)] * 8
