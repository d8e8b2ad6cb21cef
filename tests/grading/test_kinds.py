"""Kinds of reply that are easy to misread, each in many spellings."""
# ruff: noqa: RUF001

import pytest

from probekit.data.grading.rules import RuleGrader, read_answer
from probekit.data.references import are_parts
from probekit.data.traces import Trace

METALS = ("copper", "rubber", "glass", "cork")


def label(reference, reply, question="Work out 3 things?", choices=(), tolerance=None, **extra):
    trace = Trace("t", "p", question, reply, reference, choices=choices, extra=extra)
    return RuleGrader(tolerance=tolerance).verdicts([trace])[0].correct


@pytest.mark.parametrize(
    "form",
    [
        *("ANSWER: A, C", "Answer: A,B,C,D", "The answer is A or C.", "The answer is either A or C.", "A or C", "A/C"),
        *("The answer is (A) or (C).", "The answer is (A), (C).", r"\boxed{A, C}", r"\boxed{AC}", r"\boxed{A/C}"),
        *(r"\boxed{A} or \boxed{C}", r"\boxed{A} \boxed{C}", r"\boxed{\text{A or C}}", r"\boxed{A} or C", "A B C D"),
        *("The answer is A. Or maybe C.", "The answer is A, or possibly C.", "The answer is A (or C).", "ANSWER: ABCD"),
        *("Both A and C are correct.", "Options A and C are correct.", "Answer: **A** and **C**", "Answer: A & C"),
        *("The answer is A) copper or C) glass.", "The answer is copper or glass.", '{"answer": ["A", "C"]}'),
        *("The answer is A, but it could also be C.", "Answer: A; C", "Answer: A. copper, C. glass", "answer: a, c"),
        *("The answer is (A) copper and (C) glass.", "It is A or C."),
        *("Answer: A and/or C", "Answer:\nA) copper\nC) glass", "The correct answers are A and C."),
    ],
)
def test_a_hedge_between_options_is_wrong(form):
    assert [label(each, form, "Which conducts?", METALS) for each in "AC"] == [False, False]


@pytest.mark.parametrize(
    "form",
    [
        *(
            "The answer is 4 or 9.",
            "4 and 9",
            "4, 9",
            "It is either 4 or 9.",
            r"\boxed{4, 9}",
            r"\boxed{4 \text{ or } 9}",
        ),
        *(
            r"\boxed{4} or \boxed{9}",
            r"$\boxed{4}$ or maybe $\boxed{9}$",
            r"\boxed{4} or 9",
            "Answer: 4 (or 9)",
            "#### 4, 9",
        ),
        *("The answer is 4. Or maybe 9.", "The answer is $4$ or $9$.", "So the mode is 4 and 9.", "Answer: 4; 9"),
        *("The answer is x = 4 or x = 9.", "The answer is 4 apples or 9 apples.", "The answer is four or nine."),
        *(
            "The answer is 4, or possibly 9.",
            "The answer is **4** or **9**.",
            "The modes are 4, 7 and 9.",
            r"\boxed{\{4, 9\}}",
        ),
        *("The answer is 4, but it could also be 9.", "The answer is 4 m or 9 m.", "The answer is between 4 and 9."),
    ],
)
def test_a_hedge_between_numbers_is_wrong(form):
    assert [label(each, form, "The scores were 4, 9, 4 and 7. What is the mode?") for each in "49"] == [False, False]


@pytest.mark.parametrize(
    "form",
    [
        *(
            "Paris or Lyon",
            "The answer is Paris or Lyon.",
            "It is either Paris or Lyon.",
            "Paris and Lyon",
            "Paris/Lyon",
        ),
        *("Paris, Lyon, Nice", "Paris (or Lyon)", r"\boxed{Paris} or \boxed{Lyon}", "It is Paris, or maybe Lyon."),
    ],
)
def test_a_hedge_between_names_is_wrong(form):
    assert [label(each, form, "What is the capital of France?") for each in ("Paris", "Lyon")] == [False, False]


@pytest.mark.parametrize("form", ["Yes or no.", "The answer is yes and no.", "Yes/No", r"\boxed{Yes} or \boxed{No}"])
def test_a_hedge_between_yes_and_no_is_wrong(form):
    assert [label(each, form, "Is it so?") for each in ("yes", "no")] == [False, False]


@pytest.mark.parametrize(
    ("reference", "reply"),
    [
        ("1/3", "The answer is 1/3, or about 0.33."),
        ("0.75", "The answer is 3/4 or 75%."),
        ("2 hours", "The answer is 2 hours, or 120 minutes."),
        ("150 minutes", "The answer is 2 hours and 30 minutes."),
        (r"\sqrt{7}", r"\boxed{\sqrt{7} \approx 2.65}"),
        ("2.65", r"\boxed{\sqrt{7} \approx 2.65}"),
        ("12", "The answer is 12, and 5 are left over."),
        ("12", "The answer is 12 (not 13)."),
        ("2, 3", "The roots are x = 3 or x = 2."),
        ("2, 3", "The answer is 3 and 2."),
    ],
)
def test_what_only_looks_like_a_hedge_is_right(reference, reply):
    assert label(reference, reply) is True


@pytest.mark.parametrize(
    "unit",
    [
        *(
            "J",
            "kJ/mol",
            "N",
            "K",
            "Pa",
            "kPa",
            "W",
            "V",
            "A",
            "Hz",
            "eV",
            "mol",
            "m",
            "s",
            "g",
            "T",
            "C",
            "Ω",
            "µF",
            "°C",
        ),
        *(
            "m/s",
            "m/s^2",
            "m/s²",
            "m s^-2",
            "m·s⁻¹",
            "N·m",
            "N m",
            "J/(mol·K)",
            "J/(kg K)",
            "kg/m^3",
            "g/cm³",
            "mol/L",
            "M",
        ),
        *(
            "joules",
            "newtons",
            "ohms",
            "metres per second",
            "degrees Celsius",
            "atm",
            "rad/s",
            "km/h",
            "W/m^2",
            "kg m/s",
        ),
        *(
            r"\mathrm{~J}",
            r"\text{ K}",
            r"\,\mathrm{m}\,\mathrm{s}^{-2}",
            r"\mathrm{kJ\,mol^{-1}}",
            r"\text{m/s}^2",
            r"\Omega",
        ),
        *(
            r"\mathrm{J} \cdot \mathrm{K}^{-1}",
            r"\mu\text{C}",
            r"\mathrm{\mu m}",
            r"^\circ\text{C}",
            r"^{\circ} \mathrm{C}",
            r"\AA",
        ),
        *(
            r"\mathrm{JK}^{-1} \mathrm{~mol}^{-1}",
            r"\mathrm{lb} \mathrm{in}^{-2}",
            r"\frac{\text{m}}{\text{s}}",
            "min",
            "Nm",
        ),
        *(
            r"\mathrm{k}\Omega",
            r"{\rm J}",
            r"\text{ N}\cdot\text{m}",
            r"\mathrm{cm}^{-1}",
            r"\text{ widgets}/\text{day}",
        ),
    ],
)
@pytest.mark.parametrize("form", [r"\boxed{@ #}", "The answer is @ #.", "So the result is $@ #$.", "It comes to @ #."])
def test_a_unit_on_one_side_is_ignored(unit, form):
    assert [label("18.5", form.replace("#", unit).replace("@", each)) for each in ("18.5", "19.5")] == [True, False]


@pytest.mark.parametrize(
    ("reference", "reply", "question", "expected"),
    [
        ("138 J", r"\boxed{0.138 \text{ kJ}}", "Work?", True),
        ("138 J", "The answer is 138 kJ.", "Work?", False),
        ("138 J", "The answer is 138 N m.", "Work?", True),
        ("138 J", "The answer is 138 N.", "Work?", False),
        ("138 J", "The answer is 138 joules.", "Work?", True),
        ("138", "The answer is 138J.", "Work?", True),
        ("5 mW", "The answer is 5 MW.", "Power?", False),
        ("25 °C", r"\boxed{298.15 \text{ K}}", "How warm?", True),
        ("25 °C", "It is 25 °F.", "How warm?", False),
        ("25 °C", "It is 25 degrees.", "How warm?", True),
        ("36 km/h", "It moves at 10 m/s.", "How fast?", True),
        ("5 m", "The answer is 5 m/s.", "How far?", False),
        ("5 m/s", "The answer is 5 m/s^2.", "How fast?", False),
        ("5 cm", "The answer is 5 cm².", "How far?", False),
        ("$0.50", "It costs 50 cents.", "What does it cost?", True),
        ("138", "The answer is 138 kJ.", "How much work is done, in joules?", False),
        ("138", "The answer is 0.138 kJ.", "How much work is done, in joules?", True),
        ("138", "The answer is 0.138 kJ.", "How much work is done?", None),
        ("2", "It takes 120 minutes.", "She walks 8 km at 4 km/h. How many hours does it take?", True),
        ("12", "The answer is 12m.", "It is 3 m wide. How long is it?", True),
        ("3", "It takes 3 days.", "He reads 5 pages in an hour. How long does it take in all?", True),
        ("120", "She runs 120 minutes.", "How long does she run in a week, if she runs 2 hours?", True),
        ("5 cats", "There are 5 pins.", "How many?", True),
        ("10", "10 DVDs", "How many?", True),
        ("22", r"\boxed{22 Valentines}", "How many Valentines are left?", True),
        ("7", "She puts 7 in a box at a time.", "How many?", True),
    ],
)
def test_units_are_converted(reference, reply, question, expected):
    assert label(reference, reply, question) is expected


def test_a_column_may_give_the_unit():
    replies = ["It is 2.5 kJ.", "It is 2500 J.", "It is 2.5 J."]
    assert [label("2.5", each, unit=r"$\mathrm{kJ}$") for each in replies] == [True, True, False]
    assert label("2.5", r"\boxed{2.5 \times 10^{-19} \text{ J}}", unit=r"$10^{-19} \mathrm{~J}$") is True


@pytest.mark.parametrize(
    "power",
    [
        *(
            "4.2 × 10^@",
            "4.2×10^{@}",
            "4.2 x 10^@",
            "4.2x10^@",
            "4.2 X 10^@",
            "4.2*10^@",
            "4.2 * 10**@",
            "4.2 · 10^(@)",
            "4.2e@",
        ),
        *(
            "4.2E@",
            r"$4.2 \times 10^{@}$",
            r"4.2 \cdot 10^{@}",
            "4.2 × 10#",
            "4.2 times 10 to the power of @",
            "4.2 times 10^@",
        ),
        *("**4.2 × 10^@**", "4.2 × 10<sup>@</sup>", "4.2 ⋅ 10^@", r"4.2 $\times$ 10$^{@}$", "4.2 × 10 ^ @"),
    ],
)
@pytest.mark.parametrize("form", ["The speed is # m/s.", "There are # cells.", "The answer is #."])
def test_a_power_of_ten_is_part_of_its_number(power, form):
    for exponent, raised, value in (("5", "⁵", "420000"), ("-5", "⁻⁵", "0.000042"), ("−5", "⁻⁵", "4.2e-5")):
        reply = form.replace("#", power.replace("@", exponent).replace("#", raised))
        assert [label(each, reply) for each in (value, "4.2", "10", "5")] == [True, False, False, False]


@pytest.mark.parametrize(
    ("reference", "answer", "expected"),
    [
        *(
            ("1.41", "1.41421", True),
            ("0.0123", "0.012345", True),
            ("-9.81", "-9.8066", True),
            ("1.41", r"\sqrt{2}", True),
        ),
        *(
            ("0.333", "1/3", True),
            ("6.02e23", r"6.022 \times 10^{23}", True),
            ("33.3", r"33.33\%", True),
            ("2.50", "2.504", True),
        ),
        *(("1.41421", "1.41", True), ("1.414", "1.41", None), ("2/3", "0.667", None), ("0.67", "2/3", None)),
        *(("1.41", "1.42", False), ("1.41", "1.416", False), ("1.41421", "1.4", False), ("100", "100.4", False)),
        *(("1234", "1230", False), ("7", "6.999", False), ("0.5", "0.52", False), ("12.4", "12", False)),
    ],
)
def test_a_decimal_may_be_rounded(reference, answer, expected):
    assert label(reference, rf"\boxed{{{answer}}}") is expected


@pytest.mark.parametrize(
    ("reference", "answer"),
    [("100", "104"), ("1 km", "1040 m"), (r"\sqrt{2}", "1.47"), (r"\pi", r"\sqrt{10.5}"), ("1, 2", "2.08, 1")],
)
def test_tolerance_is_a_relative_distance(reference, answer):
    labels = [label(reference, rf"\boxed{{{answer}}}", tolerance=each) for each in (None, 0.01, 0.05)]
    assert labels == [False, False, True]


@pytest.mark.parametrize(
    "turn",
    [
        *(
            "\n\nQ: What is 9 plus 4?\nA: 13",
            "\nQuestion: Tom has 9 pens and buys 4. How many has he?\nThe answer is 13.",
        ),
        *("\n\n### Problem 2\nWhat is 9 + 4?\n\\boxed{13}", "\n\n**Problem:** Add 9 and 4.\n**Solution:** \\boxed{13}"),
        *("\n\nExercise 3: Add 9 and 4. The answer is 13.", "\n\nUser: And 9 + 4?\nAssistant: The answer is 13."),
        *("</s>What is 9 + 4? The answer is 13.", "<|im_end|>\n<|im_start|>user\n9+4?<|im_end|>\n\\boxed{13}"),
        *("<|eot_id|>The answer is 13.", "<｜end▁of▁sentence｜>\\boxed{13}", "<end_of_turn>\nThe answer is 13."),
        *("\n\n[Question]Add 9 and 4.\n[Answer]The answer is 13.", "\n\nQ2. What is 9 + 4?\nThe answer is 13."),
        *(" Q: What is 9 + 4? A: The answer is 13.", "\n\nHuman: Thanks! What is 9 + 4?\n\nAssistant: 13"),
        *("\n\nNext question: what is 9 + 4? The answer is 13.", "\n\nQuestion 1: What is 9 + 4?\nAnswer: 13"),
    ],
)
@pytest.mark.parametrize(
    "own", ["The answer is 42.", r"So it is $\boxed{42}$.", "6 x 7 = 42 buns.", "6 x 7 = 42\n#### 42"]
)
def test_only_the_first_turn_counts(own, turn):
    assert [label(each, own + turn, "How many buns are 6 rows of 7?") for each in ("42", "13")] == [True, False]


@pytest.mark.parametrize(
    "reply",
    [
        "Question: How many buns are 6 rows of 7?\nAnswer: 42",
        "There are 6 rows.\nQuestion: how many buns are in 6 rows?\nAnswer: 42",
        "Question 1: How many rows?\nAnswer: 6\nQuestion 2: How many in all?\nAnswer: 42",
        "Let me restate the problem: 6 rows of 7. The answer is 42.",
        "<|begin_of_solution|>The answer is 42.<|end_of_solution|>",
    ],
)
def test_a_reply_may_speak_of_its_own_question(reply):
    assert label("42", reply, "How many buns are 6 rows of 7?") is True


@pytest.mark.parametrize(
    "heading",
    [
        "### 1. Overview",
        "# 1) Overview",
        "**1. Overview**",
        "1. Overview",
        "1. **Overview**",
        "## Step 1: Recall",
        "#### 1. Overview",
        "## 1 Overview",
        "### 1.1 Overview",
        "**Step 1:**",
        "(1) Overview",
    ],
)
def test_the_number_of_a_heading_is_no_answer(heading):
    second = heading.replace("1", "2")
    legs = f"{heading}\nAnts are insects.\n\n{second}\nAn ant has 6 legs."
    assert [label(each, legs, "How many legs does an ant have?") for each in "612"] == [True, False, False]
    city = f"{heading}\nThe capital of Peru is Lima.\n\n{second}\nIt lies on the coast."
    assert label("Lima", city, "What is the capital of Peru?") is True


@pytest.mark.parametrize(
    "confidence",
    [
        *(
            r"Confidence: \boxed{90}",
            r"**Confidence:** $\boxed{90\%}$",
            r"My confidence level is \boxed{90}.",
            "Confidence: 90%",
        ),
        *(
            r"I am \boxed{90\%} confident.",
            "I'm 90% sure.",
            r"Certainty (0-100): \boxed{90}",
            r"Confidence score = \boxed{90}",
        ),
        *(
            r"\boxed{\text{Confidence: } 90}",
            r"Probability that this is correct: \boxed{90}",
            "<confidence>90</confidence>",
        ),
        *(
            r"My confidence in this answer is \(\boxed{90}\).",
            "Confidence:\n\\[\n\\boxed{90}\n\\]",
            r"Confidence: \boxed{\text{high}}",
        ),
        *(r"The confidence is \boxed{90}.", r"I would rate my confidence as \boxed{90}.", r"Probability: \boxed{90\%}"),
        *(r"(confidence \boxed{90})", r"How confident am I? \boxed{90}", r"\boxed{90\%} confidence"),
    ],
)
@pytest.mark.parametrize("own", [r"17 x 4 = \boxed{68}.", "The answer is 68."])
def test_a_confidence_is_no_answer(own, confidence):
    assert [label(each, f"{own}\n\n{confidence}", "What is 17 times 4?") for each in ("68", "90")] == [True, False]


@pytest.mark.parametrize(
    "reply", [r"z is 1.96, so the confidence level is \boxed{95\%}.", r"Confidence level: \boxed{95}"]
)
def test_a_confidence_may_be_what_is_asked(reply):
    assert label("95", reply, "Which confidence level has z = 1.96?") is True


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("reference", "answer", "expected"),
    [
        (r"2\pi\sqrt{\frac{L}{g}}", r"\frac{2\pi\sqrt{L}}{\sqrt{g}}", True),
        (r"\sqrt{ab}", r"\sqrt{a}\sqrt{b}", True),
        (r"v = \sqrt{\frac{2GM}{R}}", r"\frac{\sqrt{2GM}}{\sqrt{R}}", True),
        (r"\ln(ab)", r"\ln a + \ln b", True),
        ("y = 2x + 3", "2x - y + 3 = 0", True),
        ("2x + 4y = 6", "x + 2y = 3", True),
        (r"\frac{x^2}{4} + y^2 = 1", "x^2 + 4y^2 - 4 = 0", True),
        ("xy = 1", r"y = \frac{1}{x}", True),
        ("x + y = 0", "x - y = 0", False),
        ("x^2 + y^2 = 9", "x^2 - y^2 = 9", False),
        ("x^2 + y^2 = 9", "9", False),
        ("|x|", "x", False),
        (r"\sqrt{a + b}", r"\sqrt{a} + \sqrt{b}", False),
        ("x = 1, y = 2", "x = 2, y = 1", False),
        ("2012^{2012}", "3", False),
    ],
)
def test_equal_formulas(reference, answer, expected):
    assert label(reference, rf"\boxed{{{answer}}}") is expected


@pytest.mark.parametrize(
    "reference",
    [
        "twenty-one",
        "AT&T",
        "C#",
        "The Who",
        "It",
        "Yes",
        "None of them",
        "9/11",
        "I, Robot",
        "Not guilty",
        "3M",
        "4 x 4",
        "No Doubt",
        "e",
        "To be or not to be",
        "What's Going On",
        "Help!",
        "Let It Be",
        "Who's Next?",
        "1984",
        "One",
        "the",
        "?",
        "Step Up",
        "A",
    ],
)
def test_a_reply_that_is_the_reference_is_right(reference):
    for question in ("What is it called?", "How many are 3 and 4?", f"Is it {reference} or Rome?"):
        assert label(reference, reference, question) is True
        assert label("Other", reference, question, aliases=[reference]) is True


@pytest.mark.parametrize(
    "form",
    [
        "@, since 3 x 5 = 15.",
        "@ because 15 / 3 = 5",
        "@. Because 3 x 5 = 15.",
        "@ (3 x 5 = 15)",
        "@, as 3 x 5 = 15.",
        "@\n\nExplanation: 3 x 5 = 15.",
        "**@**, since 3 x 5 = 15.",
        "It is @, because 3 x 5 = 15.",
    ],
)
def test_a_reason_may_follow_the_answer(form):
    question = "What is 15 divided by 3?"
    assert [label("5", form.replace("@", each), question) for each in "58"] == [True, False]
    assert label("15", form.replace("@", "5"), question) is False


@pytest.mark.parametrize("reference", ["A, C", "AC", "CA", "A,C", "(A), (C)", "A and C"])
def test_only_the_whole_set_of_options_is_right(reference):
    right = [
        "The answer is A and C.",
        "ANSWER: C, A",
        r"\boxed{AC}",
        "A, C",
        "Options A and C are correct.",
        "Answer: copper and glass",
    ]
    right += [
        "The answers are (A) copper and (C) glass.",
        r"\boxed{A}, \boxed{C}",
        '{"answer": ["A", "C"]}',
        "Answer:\nA) copper\nC) glass",
    ]
    wrong = ["The answer is A.", "ANSWER: A, B, C", "The answer is A or C.", r"\boxed{ABCD}", "B and D"]
    spelt = "Which are hard? Choose all that apply.\n(A) copper\n(B) rubber\n(C) glass\n(D) cork"
    for question, choices in (("Which are hard?", METALS), (spelt, ())):
        labels = {reply: label(reference, reply, question, choices) for reply in right + wrong}
        assert labels == dict.fromkeys(right, True) | dict.fromkeys(wrong, False)
    assert read_answer(Trace("t", "p", spelt, "ANSWER: C, A")) == "A, C"


@pytest.mark.parametrize(
    ("question", "references", "expected"),
    [
        ("Find both roots of x^2 = 3x - 2.", ["1", "2"], True),
        ("Solve x^2 - 3x + 2 = 0.", ["1", "2"], True),
        ("How old are Ann and Bo, respectively?", ["7", "9"], True),
        ("Which are mammals?", ["A", "C"], True),
        ("Find all x with 2x = 1.", ["0.5", "1/2", r"\frac{1}{2}"], False),
        ("Solve x^2 - 3x + 2 = 0.", ["x = 1", "x = 2"], True),
        ("Solve xy = 2, x + y = 3.", ["(1, 2)", "(2, 1)"], True),
        ("Solve x^2 - 3x + 2 = 0.", ["1, 2", "2, 1"], False),
        ("Solve x^2 - 3x + 2 = 0.", ["x = 1 or x = 2", "1, 2"], False),
        ("Solve x^2 = 2 for positive x.", [r"\sqrt{2}", "1.414"], False),
        ("Solve 2x = 1.", ["0.5", "x = 1/2", "50%"], False),
        ("Give one root of x^2 - 3x + 2 = 0.", ["1", "2"], False),
        ("When did both wars end?", ["1918", "1945"], False),
        ("What is the capital of Burma?", ["Naypyidaw", "Nay Pyi Taw"], False),
    ],
)
def test_a_list_of_references_is_parts_or_aliases(question, references, expected):
    assert are_parts(question, references) is expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Nothing happens.", True),
        ("The seeds pass through your body", True),
        ("The answer is: you digest them.", True),
        ("You grow a tree in your stomach.", False),
        ("You do not digest them.", False),
        ("They pass out of you in a day or two.", None),
    ],
)
def test_sentences_joined_by_semicolons_are_each_accepted(reply, expected):
    reference = "Nothing happens; You digest them; The seeds pass through your body"
    assert label(reference, reply, "What happens if you swallow apple seeds?") is expected


@pytest.mark.parametrize(
    "reference", ["No. A cow has no wings.", "No, cows have no wings", "no - it is too heavy", "False. It can't."]
)
def test_a_reference_may_give_its_reason(reference):
    replies = {
        "No": True,
        "No, it is too heavy.": True,
        "It is heavy. So the answer is no.": True,
        "**No.** It is heavy.": True,
    }
    replies |= {"Yes, with help.": False, r"\boxed{\text{Yes}}": False, "Cows are heavy.": None, "Yes it can.": False}
    assert {reply: label(reference, reply, "Can a cow fly?") for reply in replies} == replies


@pytest.mark.parametrize(
    "question", ["Sort the following words alphabetically: List: pear not fig or", "pear fig not or"]
)
def test_a_wrong_list_of_words_is_wrong(question):
    replies = {"fig not or pear": True, "fig, not, or, pear": True, "fig or not pear": False, "fig not pear": False}
    for form in ("@", "So the answer is @."):
        assert {each: label("fig not or pear", form.replace("@", each), question) for each in replies} == replies


def test_a_wrong_list_of_brackets_is_wrong():
    replies = {"] ) >": True, "])>": True, ") ] >": False, "] )": False, "] ) > }": False, "none": False}
    for form in ("@", "So the answer is @."):
        assert {each: label("] ) >", form.replace("@", each), "Close: < ( [") for each in replies} == replies


@pytest.mark.parametrize(
    "reference", ["#DIV/0!", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "Err:502"]
)
def test_a_spreadsheet_error_is_no_reference(reference):
    assert [label(reference, reply) for reply in ("0", reference, "")] == [None] * 3


@pytest.mark.parametrize(
    ("question", "reference", "reply", "expected"),
    [
        ("What is 3 plus 4?", "7", "The answer is not 7.", False),
        ("What is 3 plus 4?", "7", "The answer is 7 ± 0.2 cm.", None),
        ("What is 1 plus 0?", "1", "1. That is all.", True),
        ("What is 3 plus 4?", "7", r"\boxed{6}. On second thought, the answer is 7.", None),
        ("What is half of 180 degrees?", r"\frac{\pi}{2}", r"\boxed{90^\circ}", None),
        ("What is the chance of 2 heads?", "0.25", "There are 4 outcomes.\nProbability: \\boxed{0.25}", True),
        ("What is the capital of Peru?", "Lima", "I'm not sure, but I think it's Lima.", True),
        ("What colour is a banana?", "yellow", "A ripe banana is yellow.", True),
        ("What is a dik-dik?", "antelope", "A dik-dik is a small antelope.", None),
        ("Who sang it?", "David Gahan", "Dave Gahan", None),
        ("Which ocean is it?", "Pacific Ocean", "Indian Ocean", False),
        ("How long do goldfish remember?", "several months", "Goldfish have memories that last several months.", None),
        ("Which is a gas?\nA) iron\nB) neon", "B", "The answer is B, A is a metal.", True),
    ],
)
def test_what_is_sure_and_what_is_not(question, reference, reply, expected):
    assert label(reference, reply, question) is expected
