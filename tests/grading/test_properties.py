"""What holds for any reply: no crash, linear time, and one span for the label, the vote and the pool."""

import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.tiny import make_tokenizer

from probekit.data.grading import verifier
from probekit.data.grading.groups import group_answers
from probekit.data.grading.options import GRADERS
from probekit.data.grading.rules import RuleGrader, answer_key, read_answer
from probekit.data.traces import Trace
from probekit.models.signals.spans import Spans

PIECES = [
    *(
        "\\boxed{",
        "}",
        "{",
        "$",
        "\\(",
        "\\)",
        "(",
        ")",
        "The answer is ",
        "Answer:",
        "#### ",
        "### ",
        "\n",
        "\n\n",
        ". ",
        ", ",
    ),
    *(
        "A",
        "B",
        "(C)",
        "I",
        " or ",
        " and ",
        "not ",
        "but ",
        "to ",
        "which ",
        "1",
        "0",
        "2.50",
        "1,000",
        "9" * 400,
        "1e999",
        "/",
    ),
    *(
        "=",
        "≈",
        "-",
        "^",
        "_",
        ":",
        ";",
        "%",
        "**",
        " ",
        "\\text{",
        "\\frac",
        "x",
        " m",
        " kJ",
        "°C",
        " per ",
        "Paris",
        "yes",
        "No",
    ),
    *(
        "\u0301",
        "\ud800",
        "\x00",
        "²",
        "½",
        "十",
        "万",
        "答案是",
        "٣",
        "ß",
        "İ",
        '{"answer": "',
        '"',
        "Q:",
        "</s>",
        "May ",
        "one ",
    ),
    *("Confidence: ", "Step 1", "?", "&", "Antwort: ", "million", "'", "["),
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.characters(exclude_categories=()), max_size=12).map("".join)
QUESTIONS = [
    "How many, in m?",
    "Who was it?",
    "When did it end?",
    "Which is big, Paris or Rome?",
    "Sort these: b a",
    "2 + 2",
]


@pytest.fixture(scope="module")
def no_algebra():
    """sympy has its own process, where a failure is a null label, and it would take most of the time."""

    def undecided(*asked):
        raise verifier.Undecided("not asked")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verifier, "_ask", undecided)
        patch.setattr(
            "probekit.data.grading.groups.equivalent_answers",
            sys.modules[RuleGrader.__module__].equivalent_answers.__wrapped__,
        )
        yield


@settings(derandomize=True, database=None, deadline=None, max_examples=250)
@given(
    reply=TEXTS,
    reference=st.sampled_from(["1", "Paris", "B", "yes", "2 m"]) | TEXTS,
    question=st.sampled_from(QUESTIONS) | TEXTS,
    choices=st.just(()) | st.lists(TEXTS, min_size=2, max_size=3).map(tuple),
    grader=st.sampled_from(GRADERS),
)
@example("\u0301", "Paris", "Who was it?", (), "auto")
@example("It is \u0301 5.", "5", "How many legs has it?", (), "auto")
def test_no_text_makes_the_grader_raise(no_algebra, reply, reference, question, choices, grader):
    trace = Trace("t", "p", question, reply, reference, choices=choices)
    (verdict,) = RuleGrader(grader).verdicts([trace])
    assert verdict.correct in (True, False, None) and verdict.reason
    assert bool(answer_key(trace)) == (read_answer(trace) is not None) == (verdict.answer is not None)
    assert len(group_answers([verdict.answer, reply, reference, question, *"1234"])) == 8


@pytest.mark.heavy
def test_a_model_stuck_in_a_loop_costs_little(no_algebra):
    question = "How many is it?\nA) 1\nB) Paris"
    RuleGrader().verdicts([Trace("t", "p", question, "5 kg", "1")])  # loads pint
    for piece in [
        "{",
        "9",
        "\u0301",
        "1 = ",
        "\\boxed{1}, ",
        "A or ",
        "1 m ",
        "\nQ: 1",
        "to be 1 ",
        "confidence ",
        "1. ",
    ]:
        start = time.process_time()
        RuleGrader().verdicts([Trace("t", "p", question, "It is " + piece * (64_000 // len(piece)) + ".", "1")])
        assert time.process_time() - start < 1, piece


def test_plain_numbers_load_no_units_and_no_algebra():
    script = (
        "import sys\n"
        "from probekit.data.grading.rules import RuleGrader, Trace\n"
        "replies = ['18', 'The answer is 18.', r'\\boxed{18.0}', 'So 9 * 2 = 18\\n#### 18', 'It is 19.']\n"
        "traces = [Trace('t', 'p', 'How many hours are 2 times 9?', each, '18') for each in replies]\n"
        "print([each.correct for each in RuleGrader().verdicts(traces)], {'pint', 'sympy'} & set(sys.modules))\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout == "[True, True, True, True, False] set()\n"


TOKENIZER = make_tokenizer()
_ANSWERS = {
    "What is the capital of France?": ["Paris", "New York", "Zoë Saldaña", "Paris or Lyon"],
    "What is 6 times 7?": ["42", "4.2e1", "138 kJ", "2x + 1", "4 or 9"],
    "Which is a gas?\nA) iron\nB) neon": ["B", "A or B", "neon"],
    "Is it so?": ["yes", "No"],
}
_FORMS = [
    "@",
    "It is @.",
    "The answer is @.",
    "So we get \\boxed{@}.",
    '{"answer": "@"}',
    "Answer: @\n\nConfidence: \\boxed{9}",
]


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    data=st.data(),
    question=st.sampled_from(list(_ANSWERS)),
    thinking=st.sampled_from(
        ["", "<think>Is it \\boxed{7}?</think>\n\n", "<meta_cognition>\\boxed{7}</meta_cognition>"]
    ),
    form=st.sampled_from(_FORMS),
    ending=st.sampled_from(["", "\n\nQ: What is 11 plus 12?\nA: 23", "\nI hope this helps!"]),
)
def test_the_answer_pool_covers_the_text_that_was_graded(data, question, thinking, form, ending):
    answer = data.draw(st.sampled_from(_ANSWERS[question]))
    response = thinking + form.replace("@", answer) + ending
    (verdict,) = RuleGrader().verdicts([Trace("t", "p", question, response, "1")])
    prompt, ids = (np.array(TOKENIZER.encode(each, add_special_tokens=False)) for each in (question, response))
    pooled = ids[Spans(TOKENIZER, prompt, ids, 4, question=question).positions("answer") - len(prompt)]
    assert verdict.answer == answer
    assert answer in TOKENIZER.decode(pooled)
    assert answer not in TOKENIZER.decode(pooled[1:]) and answer not in TOKENIZER.decode(pooled[:-1])


def test_samples_that_vote_together_get_one_label():
    replies = [
        "138 J",
        "It is 0.138 kJ.",
        "138 kJ",
        "138 joules",
        "1.38e2 J",
        "138 J or 139 J",
        "139 J",
        "137.96 J",
        "138 N",
    ]
    for reference in ("138 J", "138 kJ", "139 J", "138.00 J"):
        traces = [Trace("t", "p", "What is the work, 2 F?", each, reference) for each in replies]
        groups = group_answers([read_answer(each) for each in traces])
        assert groups == [0, 0, 1, 0, 0, 2, 3, 4, 5]
        assert len(set(zip(groups, (each.correct for each in RuleGrader().verdicts(traces)), strict=True))) == 6
