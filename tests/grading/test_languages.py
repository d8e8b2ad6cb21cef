"""Numbers in any language and in JSON, and what must stay without a label."""

import pytest

from probekit.data.grading.answers import find_answer
from probekit.data.grading.grader import grade_traces
from probekit.data.grading.rules import RuleGrader, read_answer
from probekit.data.traces import Trace
from probekit.data.verdicts import LabelParser


def grade(reference, reply, question="Q?", **fields):
    return next(grade_traces([Trace("t", "p", question, reply, reference, **fields)], RuleGrader()))


@pytest.mark.parametrize(
    ("value", "reply"),
    [
        ("12", "三加九得十二。Answer: 12。"),
        ("12", "答案：１２"),
        ("12", "3加9等于12。所以答案是12个。"),
        ("12", "答案是十二。"),
        ("35000", "答案是3万5千元。"),
        ("12000", "一共是1.2万元。"),
        ("3", "答案是3千克。"),
        ("3.142", "答案是3.142。"),
        ("12", r"所以 \boxed{12 \text{个}}"),
        ("12", "答えは12です。"),
        ("12", "정답은 12입니다."),
        ("12", "คำตอบคือ ๑๒"),
        ("12", "উত্তর হল ১২।"),
        ("12.5", "الجواب: ١٢٫٥"),
        ("125000", "उत्तर: १,२५,०००"),
        ("8", "Складываем 4 и 4.\n\nОтвет: 8."),
        ("18", "Итак, она получит 18 долларов."),
        ("2000000", "Ответ: 2 миллиона рублей."),
        ("12500", "Réponse : 12\u202f500 €"),
        ("12500", "The product is 12 500."),
        ("12500", r"The product is $12\,500$."),
        ("12500", "It costs 12'500 francs."),
        ("3600", "Antwort: 3.600"),
        ("1234567.5", "Die Antwort ist 1.234.567,50 Euro."),
        ("2.5", "La respuesta es 2,5."),
        ("2.5", r"Das ergibt \boxed{2{,}5}, und das ist alles."),
        ("1250000", "The total is 1.250.000."),
        ("18", "Answer: 18 ✅"),
        ("18", "她一共赚十八美元。"),
        ("-18", "答案是负18。"),
        ("2.125", "A = ½ × 4.25 = 2.125"),
        ("18", 'Tool output: {"answer": 9}\nDouble it. The answer is 18.'),
        ("18", '{"answer": 9} So \\boxed{18}'),
        ("18", '\\boxed{18} {"result": "ok"}'),
        ("18", '{"answer": 18, "why": "At first the answer is 9."}'),
        ("18", "#### 18\n\nQuestion: And 3 more?\nAnswer: 21"),
        ("1.125", "The answer is 1.125."),
        ("3", '{"reasoning": "So the answer is 4, less 1.", "answer": "3"}'),
        ("3", '```json\n{"final_answer": 3, "steps": [{"answer": 7}], "confidence": 0.9}\n```'),
        ("3", "Here it is: {'Answer': 'It comes to 3 apples.'}"),
        ("0.5", r'{"answer": "\\frac{1}{2}"}'),
        ("0.5", r'{"answer": "\frac{1}{2}"}'),
        ("-0.6", r"From $\angle K$ and $\angle L$: \[ \cos K = -\cos L \] Therefore, $\cos K = -\frac{3}{5}$."),
        ("7", r"With $n = 2$ and $\triangle ABC$ as above, we find $AB = 7$."),
    ],
)
def test_the_number_is_read(value, reply):
    assert [grade(value, reply).correct, grade("991", reply).correct] == [True, False]


def test_a_part_of_a_grouped_number_is_not_the_number():
    assert [grade(part, "The product is 12 500.").correct for part in ("12", "500")] == [False, False]


def test_all_of_a_json_field_is_the_answer():
    assert grade("5", '{"reasoning": "So x is 5.", "answer": "5, -5"}').correct is False
    assert grade("5", '{"reasoning": "So x is 5.", "answer": null}').grade_reason == "no final answer"


def test_a_foreign_conclusion_gives_the_number_that_is_new():
    reply = "Итак, за 3 дня она получит 18 долларов."
    assert [grade(each, reply, "Сколько она получит за 3 дня?").correct for each in ("18", "3")] == [True, False]
    assert grade("18", reply, "Сколько она получит?").correct is None


@pytest.mark.parametrize(
    ("reference", "reply"),
    [("3600", "The answer is 3.600."), ("3.6", "Antwort: 3.600"), ("12", "Ответ: двенадцать."), ("yes", "She has.")]
    + [(reference, "It is 4.") for reference in ("n/a", "NaN", "None", "null", "<unk>")],
)
def test_what_cannot_be_read_with_confidence_is_null(reference, reply):
    assert grade(reference, reply).correct is None


def test_none_may_be_the_answer():
    assert grade("None", r"\boxed{\text{None}}").correct is True


@pytest.mark.parametrize("ending", ["abort", "model_length", "max_output_tokens", "content_filter", "X.MAX_TOKENS"])
def test_an_unfinished_reply_is_null(ending):
    graded = grade("4", "It is 4.", finish_reason=ending)
    assert (graded.correct, graded.grade_reason.startswith("cut off")) == (None, True)


def test_votes_see_one_number_in_every_language():
    replies = ["Antwort: 3.600", "答案：３６００。", "Ответ: 3 600 рублей", "The answer is 3600."]
    assert {read_answer(Trace("t", "p", "Q?", reply, "1")) for reply in replies} == {"3600"}


def test_offsets_hold_in_other_scripts():
    found = find_answer(text := "先算３＋９。答案：１２。")
    assert text[found.start : found.end] == "１２"


@pytest.mark.parametrize(
    ("reply", "score"),
    [("Score: 4/5", "4"), ("Score: 4 out of 5.", "4"), ("Score: 4/10", None), ("Score: 1/2/3/4/5", None)],
)
def test_a_judge_may_name_its_scale(reply, score):
    assert LabelParser("score", {digit: digit for digit in "12345"}, out_of="5").read(reply) == score


def test_greek_words_make_a_comma_ambiguous_and_a_greek_variable_does_not():
    assert grade("3.142", "Η απάντηση είναι 3,142.").correct is None
    assert grade("3.142", "α = 3,142").correct is False
